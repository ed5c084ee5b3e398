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
    "small-cnn, small-resnet, an earlier run's folder, or a Hugging Face name or folder such as "
    "facebook/dinov2-small. "
    "nn1 to nn4 bring FaceNet's recipe in place of the defaults below, and need a GPU's speed."
)
FOR_PHOTOS = "on above 32 pixels, unless pretrained"
LOSS_HELP = (
    "triplet, contrastive, info_nce, sigmoid, ntxent, supcon, multi_similarity, circle, arcface, "
    "cosface or proxy_anchor."
)


def _recipe(help: str, default: str | bool = False, *names: str) -> Any:
    """An option of the recipe. It is None unless given, so that a resumed run keeps its own."""
    return Option(None, *names, help=help, show_default=default, rich_help_panel="Recipe")


def _rates(kind: str, default: str) -> Any:
    return Option(min=0, max=1, help=f"A {kind} rate; repeat it for more.", show_default=default)


@app.command()
def train(
    context: Context,
    out: Annotated[Path, Option(help="The folder for this run.")],
    data: Annotated[Path | None, Argument(metavar="[DATA]", help=DATA_HELP)] = None,
    resume: bool = Option(False, "--resume", help="Continue the run in --out."),
    numbered: bool = Option(False, "--numbered", help="If --out is taken, use OUT-2, OUT-3…"),
    skip_broken: SkipBroken = False,
    device: Device = None,
    workers: int | None = Option(None, min=0, help="Loader processes.", show_default="GPU: 0 to 4"),
    checkpoint_seconds: float = Option(120, min=0, help="Time between saves."),
    model: str | None = _recipe(MODEL_HELP, "by the image size"),
    steps: int | None = _recipe("0 takes --model as it is.", "by the data; 1000 for nn1 to nn4"),
    dim: int | None = _recipe("Numbers in an embedding.", "128"),
    seed: int | None = _recipe("For the weights, batches and hold-out.", "0"),
    image_size: str | None = _recipe("A side, or height by width as in 128x64.", "the model's"),
    fit: str | None = _recipe("pad, crop or stretch a picture of another shape.", "pad"),
    batch_size: int | None = _recipe("Images a step, over all ranks.", "64; 32 if pretrained"),
    per_identity: int | None = _recipe("Images an identity in a batch.", "4"),
    chunk_size: int | None = _recipe("Images in the network at once.", "32 at 224 pixels"),
    optimizer: str | None = _recipe("adam or adagrad.", "adam"),
    learning_rate: float | None = _recipe("At its peak.", "0.003, less if pretrained"),
    loss: str | None = _recipe(LOSS_HELP, "supcon; triplet with its options"),
    mining: str | None = _recipe("Of triplets: semihard, hard, window or all.", "semihard"),
    margin: float | None = _recipe("Of a loss that has one.", "the loss's; 0.2 for triplet"),
    soft: bool | None = _recipe("Softplus in place of the triplets' hinge.", False, "--soft"),
    batch_norm: bool | None = _recipe("Batch statistics, per chunk.", "on, unless pretrained"),
    local_contrast: bool | None = _recipe("Add an input that light hardly changes.", FOR_PHOTOS),
    mirror: bool | None = _recipe("Embed each image with its mirror image.", FOR_PHOTOS),
    mixed_precision: bool | None = _recipe("A bfloat16 network.", False, "--mixed-precision"),
    augment: bool | None = _recipe("Small turns, zooms and shifts.", "on"),
    rigid: bool | None = _recipe("Augment without stretching or shearing.", FOR_PHOTOS),
    flip: bool | None = _recipe("Mirror half the images.", "on above 32 pixels"),
    jitter: bool | None = _recipe("Vary the light.", FOR_PHOTOS),
    keep: float | None = _recipe("Backpropagate this share of the rows, by importance.", "1"),
    offline_every: int | None = _recipe("Mine on a subset every n steps, not in each batch."),
    offline_subset: int | None = _recipe("Images in that subset.", "10000"),
    holdout: int | None = _recipe("Identities kept for validation; 0 for none.", "a tenth"),
    bit_depth: int | None = _recipe("Bits used in 16-bit images.", "the data's"),
    float_max: float | None = _recipe("The value of white in float images.", "1"),
) -> None:
    """Train an embedding. Faces must already be cropped. With no DATA, runs the digits demo."""
    options = {name: value for name, value in context.params.items() if value is not None}
    in_recipe = {field.name for field in fields(load("runs.recipe").Recipe)}
    given = {name: value for name, value in options.items() if name in in_recipe}
    result = load("training.run").train(
        data,
        out,
        given,
        resume=resume,
        numbered=numbered,
        skip_broken=skip_broken,
        device=device,
        workers=workers,
        checkpoint_seconds=checkpoint_seconds,
    )
    if result:  # only rank 0 has one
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
    far: Annotated[list[float] | None, _rates("false accept", "0.001, 0.01, 0.0001")] = None,
    fpir: Annotated[list[float] | None, _rates("false identification", "0.01, 0.1")] = None,
    split: Split = "test",
    gallery_split: Split = "train",
    as_json: bool = Option(False, "--json", help="Print JSON."),
    skip_broken: SkipBroken = False,
    device: Device = None,
    bit_depth: BitDepth = None,
    float_max: FloatMax = None,
) -> None:
    """Ten-fold verification accuracy, VAL at each --far, recall@k and MAP@R.

    With --gallery, each image of DATA searches it, for recall@k, mAP, mINP and TPIR at each --fpir.
    """
    if gallery and (pairs or far):
        raise ValueError("--pairs and --far are for verification, so they cannot go with --gallery")
    if fpir and not gallery:
        raise ValueError("--fpir is the share of strangers whom a search names; it needs --gallery")
    scoring, cameras = load("evaluation.metrics"), load("evaluation.cameras")
    pair_files = load("evaluation.pairs")
    model = open_run(run, device, bit_depth, float_max)

    def read(path: Path, split: str, name: str) -> Any:
        found = cameras.without_junk(load("data.sources").read_data(path, split), name)
        return found.checked(model.preprocess, skip_broken)

    listed = pair_files.read_pairs(pairs) if pairs else None
    images = read(data, split, "DATA")
    if gallery:
        known = read(gallery, gallery_split, "the gallery")
        figures = scoring.score_in_gallery(model.embed, images, known, fpir or scoring.FPIRS)
    else:
        images.check_pairs()
        located = pair_files.locate_pairs(listed, images) if listed else None
        groups = cameras.camera_numbers(images)
        figures = scoring.score(
            model.embed(images), images.labels, located, far or scoring.FARS, groups
        )
    figures["cameras"] = images.cameras is not None
    figures |= load("evaluation.overlap").training_overlap(run, images)
    print(json.dumps(figures, indent=2) if as_json else summary.evaluation(figures))
