"""The commands `train` and `evaluate`. Each loads its libraries only when it runs."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option, Typer

from fastmine.app.commands.options import (
    DATA_HELP,
    BitDepth,
    Data,
    Device,
    FloatMax,
    Run,
    SkipBroken,
    Split,
    load,
    open_run,
)
from fastmine.app.evaluation import summary

app = Typer()

MODEL_HELP = (
    "small-cnn, small-resnet, or a Hugging Face name or folder such as facebook/dinov2-small. "
    "nn1 to nn4 bring FaceNet's recipe in place of the defaults below, and need a GPU's speed."
)
LOSSES = "triplet, contrastive, info_nce, ntxent, supcon, multi_similarity, circle, arcface"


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
        f.name: options.pop(f.name) for f in fields(load("runs.recipe").Recipe) if f.name in options
    }
    if result := load("training.run").train(**options | {"data": data, "out": out}, given=given):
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
    model, pair_files = open_run(run, device, bit_depth, float_max), load("evaluation.pairs")
    listed = pair_files.read_pairs(pairs) if pairs else None
    images = load("data.sources").read_data(data, split).checked(model.preprocess, skip_broken)
    if not gallery:
        images.check_pairs()
    located = pair_files.locate_pairs(listed, images) if listed else None
    scoring, embeddings = load("evaluation.metrics"), model.embed(images)
    if gallery:
        known = load("data.sources").read_data(gallery, gallery_split)
        known = known.checked(model.preprocess, skip_broken)
        figures = scoring.score_in_gallery(embeddings, images, model.embed(known), known)
    else:
        figures = scoring.score(embeddings, images.labels, located, far)
    figures |= load("evaluation.overlap").training_overlap(run, images)
    print(json.dumps(figures, indent=2) if as_json else summary.evaluation(figures))
