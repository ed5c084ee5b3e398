"""The commands and their options. Each loads its libraries only when it runs."""

import gc
import json
from dataclasses import fields
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import typer

from fastmine.extras import require
from fastmine.train.summary import table

app = typer.Typer()

DATA_HELP = "A folder with a subfolder an identity, a CSV of paths and labels, an .npz, or MNIST's."
Run = Annotated[Path, typer.Argument(metavar="RUN", help="The folder that `train` wrote.")]
Data = Annotated[Path, typer.Argument(metavar="DATA", help=DATA_HELP)]
Split = Annotated[str, typer.Option(help="train or test, of an .npz or idx files that have both.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda, cuda:1…", show_default="a GPU if any")]
SkipBroken = Annotated[bool, typer.Option("--skip-broken", help="Leave out unreadable images.")]


def _load(name: str) -> ModuleType:
    """Imports a command's work. Searching the libraries for garbage would take 0.3 s."""
    gc.disable()
    try:
        return require(f"fastmine.train.{name}", "train")
    finally:
        gc.freeze()
        gc.enable()


def _recipe(help: str, default: str | bool = False, *names: str) -> Any:
    """An option of the recipe. It is None unless given, so that a resumed run keeps its own."""
    return typer.Option(*names, help=help, show_default=default, rich_help_panel="Recipe")


@app.command()
def train(
    context: typer.Context,
    out: Annotated[Path, typer.Option(help="The folder for this run.")],
    data: Annotated[Path | None, typer.Argument(metavar="[DATA]", help=DATA_HELP)] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in --out.")] = False,
    numbered: Annotated[
        bool, typer.Option("--numbered", help="If --out is taken, use OUT-2, OUT-3 and so on.")
    ] = False,
    skip_broken: SkipBroken = False,
    device: Device = None,
    workers: Annotated[
        int | None, typer.Option(min=0, help="Loading processes.", show_default="4 for a GPU")
    ] = None,
    checkpoint_seconds: Annotated[float, typer.Option(min=0, help="Time between saves.")] = 120,
    model: Annotated[
        str | None, _recipe("nn1, nn2, nn3, nn4 or small-cnn.", "nn2; small-cnn up to 64 pixels")
    ] = None,
    steps: Annotated[int | None, _recipe("Training steps.", "1000")] = None,
    seed: Annotated[int | None, _recipe("For the weights, batches and hold-out.", "0")] = None,
    image_size: Annotated[int | None, _recipe("Side of the input.", "the model's")] = None,
    batch_size: Annotated[int | None, _recipe("Images a step, over all ranks.", "1800")] = None,
    per_identity: Annotated[int | None, _recipe("Images an identity in a batch.", "40")] = None,
    chunk_size: Annotated[
        int | None, _recipe("Images in the network at once; sets memory.", "32 at 224 pixels")
    ] = None,
    optimizer: Annotated[str | None, _recipe("adagrad or adam.", "adagrad")] = None,
    learning_rate: Annotated[
        float | None, _recipe("Lowered over the last 30% of the steps.", "0.05; 0.001 for adam")
    ] = None,
    mining: Annotated[str | None, _recipe("semihard, hard, window or all.", "semihard")] = None,
    margin: Annotated[float | None, _recipe("In squared distance.", "0.2")] = None,
    soft: Annotated[
        bool | None, _recipe("Softplus in place of the hinge.", False, "--soft")
    ] = None,
    batch_norm: Annotated[
        bool | None, _recipe("Batch normalisation.", False, "--batch-norm")
    ] = None,
    mixed_precision: Annotated[
        bool | None, _recipe("Run the network in bfloat16.", False, "--mixed-precision")
    ] = None,
    augment: Annotated[
        bool | None, _recipe("Small turns, zooms and shifts.", False, "--augment")
    ] = None,
    flip: Annotated[bool | None, _recipe("Mirror half the images.", False, "--flip")] = None,
    keep: Annotated[
        float | None, _recipe("Backpropagate this share of the rows, by importance.", "1")
    ] = None,
    offline_every: Annotated[
        int | None, _recipe("Mine on a subset every n steps, not in each batch.")
    ] = None,
    offline_subset: Annotated[int | None, _recipe("Images in that subset.", "10000")] = None,
    holdout: Annotated[
        int | None, _recipe("Identities kept for validation; 0 for none.", "a tenth")
    ] = None,
    bit_depth: Annotated[
        int | None, _recipe("Bits used in 16-bit images: 8, 10, 12, 14 or 16.", "the data's")
    ] = None,
) -> None:
    """Train an embedding. Faces must already be cropped. With no DATA, runs the digits demo."""
    run = _load("run")
    chosen = {name: value for name, value in context.params.items() if value is not None}
    given, settings = (
        {field.name: chosen[field.name] for field in fields(kind) if field.name in chosen}
        for kind in (run.Recipe, run.Settings)
    )
    if outcome := run.train(data, out, given, run.Settings(**settings)):
        folder, figures = outcome
        print(f"\n{table({'model': figures, 'raw pixels': figures['raw_pixels']})}\n")
        if figures["collapse"]:
            print(figures["collapse"])
        print(f"Wrote {folder / 'report.html'}, with metrics.json and training.png beside it.")


@app.command()
def evaluate(
    run: Run,
    data: Data,
    pairs: Annotated[
        Path | None, typer.Option(help="Pairs in LFW's format.", show_default="drawn from DATA")
    ] = None,
    split: Split = "test",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    skip_broken: SkipBroken = False,
    device: Device = None,
) -> None:
    """Ten-fold verification accuracy, VAL at FAR 0.001 over all pairs, recall@k and MAP@R."""
    use = _load("use")
    figures = use.evaluate(run, data, pairs, split, skip_broken, device)
    words = (
        "{images:,} images of {identities:,} identities. Accuracy is over {pairs:,} pairs, with "
        "a standard error of {accuracy_standard_error:.4f}.\nThresholds: {threshold:.4g} for the "
        "best accuracy, {far_threshold:.4g} for FAR {far:g}."
    ).format(**figures)
    print(json.dumps(figures, indent=2) if as_json else f"{table({'model': figures})}\n\n{words}")


@app.command()
def embed(
    run: Run,
    data: Data,
    out: Annotated[Path, typer.Option(help="The .npz to write: embeddings, labels, names.")],
    as_bytes: Annotated[bool, typer.Option("--bytes", help="int8: 128 bytes an image.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace --out.")] = False,
    split: Split = "test",
    skip_broken: SkipBroken = False,
    device: Device = None,
) -> None:
    """Embed every image in DATA, which need not be labelled."""
    count = _load("use").embed(
        run,
        data,
        out,
        as_bytes=as_bytes,
        overwrite=overwrite,
        split=split,
        skip_broken=skip_broken,
        device=device,
    )
    print(f"Wrote {count:,} embeddings to {out}.")


@app.command()
def verify(
    run: Run,
    first: Annotated[Path, typer.Argument(metavar="A", help="An image.")],
    second: Annotated[Path, typer.Argument(metavar="B", help="Another.")],
    threshold: Annotated[
        float | None, typer.Option(min=0, help="Squared distance.", show_default="the run's")
    ] = None,
) -> None:
    """Say whether two images show the same identity."""
    use = _load("use")
    threshold = use.validated_threshold(run) if threshold is None else threshold
    distance = use.distance(run, first, second)
    verdict = "same" if distance <= threshold else "different"
    print(f"{verdict} (squared distance {distance:.4g}, threshold {threshold:.4g})")
