"""The commands and their options. Each loads its libraries only when it runs."""

import io
import json
from dataclasses import fields
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

from typer import Argument, Context, Option, Typer

from fastmine.app import outputs
from fastmine.app.evaluation import summary
from fastmine.extras import require

app = Typer()

DATA_HELP = "A folder with a subfolder an identity, a CSV of paths and labels, an .npz, or MNIST's."
MODEL_HELP = (
    "small-cnn, small-resnet, or a Hugging Face name or folder such as facebook/dinov2-small. "
    "nn1 to nn4 bring FaceNet's recipe in place of the defaults below, and need a GPU's speed."
)
LOSSES = "triplet, contrastive, info_nce, ntxent, supcon, multi_similarity, circle, arcface"
Run = Annotated[Path, Argument(metavar="RUN", help="The folder that `train` wrote.")]
Data = Annotated[Path, Argument(metavar="DATA", help=DATA_HELP)]
Split = Annotated[str, Option(help="train or test, of an .npz or idx files that have both.")]
Device = Annotated[str | None, Option(help="cpu, cuda:1, mps, xpu…", show_default="a GPU if any")]
SkipBroken = Annotated[bool, Option("--skip-broken", help="Leave out unreadable images.")]
BitDepth = Annotated[int | None, Option(help="Bits used of 16.", show_default="the run's")]
FloatMax = Annotated[float | None, Option(help="White in float images.", show_default="the run's")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace --out.")]
Far = Annotated[float | None, Option(help="The share of impostors let in.", show_default="0.001")]
Threshold = Annotated[float | None, Option(min=0, help="A squared distance, in place of --far.")]


def _load(name: str) -> ModuleType:
    return require(f"fastmine.app.{name}", "train")


def open_run(run: Path, device: str | None, bit_depth: int | None, float_max: float | None) -> Any:
    place = _load("ranks").pick_device(device)
    return _load("runs.embedder").load_run(run, place, bit_depth=bit_depth, float_max=float_max)


def _recipe(help: str, default: str | bool = False, *names: str) -> Any:
    """An option of the recipe. It is None unless given, so that a resumed run keeps its own."""
    return Option(None, *names, help=help, show_default=default, rich_help_panel="Recipe")


@app.command()
def train(
    context: Context,
    out: Annotated[Path, Option(help="The folder for this run.")],
    data: Annotated[Path | None, Argument(metavar="[DATA]", help=DATA_HELP)] = None,
    resume: bool = Option(False, "--resume", help="Continue the run in --out."),
    numbered: bool = Option(False, "--numbered", help="If --out is taken, use OUT-2, OUT-3…"),
    skip_broken: SkipBroken = False,
    device: Device = None,
    workers: int | None = Option(None, min=0, help="Loader processes.", show_default="4 for a GPU"),
    checkpoint_seconds: float = Option(120, min=0, help="Time between saves."),
    model: str | None = _recipe(MODEL_HELP, "by the image size"),
    steps: int | None = _recipe("Training steps.", "by the data's size; 1000 for nn1 to nn4"),
    seed: int | None = _recipe("For the weights, batches and hold-out.", "0"),
    image_size: str | None = _recipe("A side, or height by width as in 128x64.", "the model's"),
    fit: str | None = _recipe("pad, crop or stretch a picture of another shape.", "pad"),
    batch_size: int | None = _recipe("Images a step, over all ranks.", "64; 32 if pretrained"),
    per_identity: int | None = _recipe("Images an identity in a batch.", "4"),
    chunk_size: int | None = _recipe("Images in the network at once.", "32 at 224 pixels"),
    optimizer: str | None = _recipe("adam or adagrad.", "adam"),
    learning_rate: float | None = _recipe("Falls over the last 30%.", "0.001, less if pretrained"),
    loss: str | None = _recipe(f"{LOSSES} or cosface.", "triplet; supcon if pretrained"),
    mining: str | None = _recipe("Of triplets: semihard, hard, window or all.", "semihard"),
    margin: float | None = _recipe("Of a loss that has one.", "the loss's; 0.2 for triplet"),
    soft: bool | None = _recipe("Softplus in place of the triplets' hinge.", False, "--soft"),
    batch_norm: bool | None = _recipe("Batch statistics, per chunk.", "on, unless pretrained"),
    mixed_precision: bool | None = _recipe("A bfloat16 network.", False, "--mixed-precision"),
    augment: bool | None = _recipe("Small turns, zooms and shifts.", "on"),
    flip: bool | None = _recipe("Mirror half the images.", "on above 32 pixels"),
    jitter: bool | None = _recipe("Vary the light.", "on above 32 pixels, unless pretrained"),
    keep: float | None = _recipe("Backpropagate this share of the rows, by importance.", "1"),
    offline_every: int | None = _recipe("Mine on a subset every n steps, not in each batch."),
    offline_subset: int | None = _recipe("Images in that subset.", "10000"),
    holdout: int | None = _recipe("Identities kept for validation; 0 for none.", "a tenth"),
    bit_depth: int | None = _recipe("Bits used in 16-bit images.", "the data's"),
    float_max: float | None = _recipe("The value of white in float images.", "1"),
) -> None:
    """Train an embedding. Faces must already be cropped. With no DATA, runs the digits demo."""
    options = {name: value for name, value in context.params.items() if value is not None}
    given = {
        f.name: options.pop(f.name)
        for f in fields(_load("runs.recipe").Recipe)
        if f.name in options
    }
    if result := _load("training.run").train(**options | {"data": data, "out": out}, given=given):
        folder, figures = result
        print(f"\n{summary.table({'model': figures, 'raw pixels': figures['raw_pixels']})}\n")
        if figures["collapse"]:
            print(figures["collapse"])
        print(f"Wrote {folder / 'report.html'}, with metrics.json and suspect_labels.csv.")


@app.command()
def evaluate(
    run: Run,
    data: Data,
    pairs: Annotated[Path | None, Option(help="In LFW's format.", show_default="drawn")] = None,
    gallery: Annotated[Path | None, Option(help="What DATA searches.", show_default="DATA")] = None,
    far: float = Option(0.001, min=0, max=1, help="The false accept rate at which to measure VAL."),
    split: Split = "test",
    gallery_split: Split = "train",
    as_json: bool = Option(False, "--json", help="Print JSON."),
    skip_broken: SkipBroken = False,
    device: Device = None,
    bit_depth: BitDepth = None,
    float_max: FloatMax = None,
) -> None:
    """Ten-fold verification accuracy, VAL at a FAR over all pairs, recall@k and MAP@R.

    With --gallery, each image of DATA searches it, for recall@k, MAP@R and mAP.
    """
    if gallery and pairs:
        raise ValueError("--gallery measures retrieval and --pairs verification; pass only one")
    model, pair_files = open_run(run, device, bit_depth, float_max), _load("evaluation.pairs")
    listed = pair_files.read_pairs(pairs) if pairs else None
    images = _load("data.sources").read_data(data, split).checked(model.preprocess, skip_broken)
    if not gallery:
        images.check_pairs()
    located = pair_files.locate_pairs(listed, images) if listed else None
    scoring, embeddings = _load("evaluation.metrics"), model.embed(images)
    if gallery:
        known = _load("data.sources").read_data(gallery, gallery_split)
        known = known.checked(model.preprocess, skip_broken)
        figures = scoring.score_in_gallery(embeddings, images, model.embed(known), known)
    else:
        figures = scoring.score(embeddings, images.labels, located, far)
    figures |= _load("evaluation.overlap").training_overlap(run, images)
    print(json.dumps(figures, indent=2) if as_json else summary.evaluation(figures))


@app.command()
def embed(
    run: Run,
    data: Data,
    out: Annotated[Path, Option(help="The .npz to write: embeddings, labels, names.")],
    as_bytes: bool = Option(False, "--bytes", help="int8: 128 bytes an image."),
    overwrite: Overwrite = False,
    split: Split = "test",
    skip_broken: SkipBroken = False,
    device: Device = None,
    bit_depth: BitDepth = None,
    float_max: FloatMax = None,
) -> None:
    """Embed every image in DATA, which need not be labelled."""
    import numpy as np

    outputs.check_free(out, ".npz", overwrite, data)
    model, file = open_run(run, device, bit_depth, float_max), io.BytesIO()
    images = _load("data.sources").read_data(data, split, need_labels=False)
    images = images.checked(model.preprocess, skip_broken)
    vectors = (
        _load("runs.embedder").to_bytes(model.embed(images)) if as_bytes else model.embed(images)
    )
    names, weights = images.names.astype(str), _load("runs.storage").weights_hash(run)
    np.savez(file, embeddings=vectors.numpy(), labels=images.identities, names=names, model=weights)
    outputs.write_atomically(out, file.getbuffer(), overwrite=overwrite)
    print(f"Wrote {len(images):,} embeddings to {out}.")


@app.command()
def verify(
    run: Run,
    first: Annotated[Path, Argument(metavar="A", help="An image.")],
    second: Annotated[Path, Argument(metavar="B", help="Another.")],
    far: Far = None,
    threshold: Threshold = None,
    bit_depth: BitDepth = None,
    float_max: FloatMax = None,
) -> None:
    """Say whether two images show the same identity, and what error rates to expect."""
    model = open_run(run, "cpu", bit_depth, float_max)
    threshold, rates = _load("evaluation.threshold").choose_threshold(run, far, threshold)
    one, other = model.embed([first, second])
    distance = float((one - other).square().sum())
    verdict = "same" if distance <= threshold else "different"
    print(f"{verdict} (squared distance {distance:.6g}, threshold {threshold})\n{rates}")
