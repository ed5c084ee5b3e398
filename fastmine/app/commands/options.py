"""What several commands share: their options, and opening a run."""

from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

from typer import Argument, Option

from fastmine.extras import require

DATA_HELP = "A folder with a subfolder an identity, a CSV of paths and labels, an .npz, or MNIST's."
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


def load(name: str) -> ModuleType:
    return require(f"fastmine.app.{name}", "train")


def open_run(run: Path, device: str | None, bit_depth: int | None, float_max: float | None) -> Any:
    place = load("ranks").pick_device(device)
    return load("runs.embedder").load_run(run, place, bit_depth=bit_depth, float_max=float_max)
