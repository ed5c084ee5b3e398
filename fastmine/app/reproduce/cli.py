"""`fastmine reproduce`. Torch is imported only once a command runs."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(help="Run a published study again.", no_args_is_help=True)


def _count(text: str, full: int | str, short: int) -> typer.models.OptionInfo:
    return typer.Option(min=1, help=f"{text} Default: {full}, or {short} with --short.")


@app.command()
def siamese(
    mnist_dir: Annotated[Path, typer.Argument(help="The folder with MNIST's four idx files.")],
    out: Annotated[
        Path | None,
        typer.Option(help="Default: runs/siamese, or runs/siamese-short. A stopped study goes on."),
    ] = None,
    short: Annotated[bool, typer.Option("--short", help="A small study, to try it out.")] = False,
    seeds: Annotated[int | None, _count("How many times to repeat the study.", 3, 1)] = None,
    epochs: Annotated[int | None, _count("Epochs of the siamese network.", 80, 3)] = None,
    cnn_epochs: Annotated[int | None, _count("Epochs of the CNN.", 10, 4)] = None,
    fine_tune_epochs: Annotated[int | None, _count("Epochs of fine-tuning.", 5, 1)] = None,
    images: Annotated[int | None, _count("The most images to use of a split.", "all", 3000)] = None,
    device: Annotated[str, typer.Option(help="cpu, cuda, cuda:1, …")] = "cpu",
) -> None:
    """Shrestha and Mahmood (2019): does fine-tuning on important samples help a siamese network?"""
    from fastmine.app.reproduce.report import write_report
    from fastmine.app.reproduce.siamese import Schedule, run_study

    schedule = Schedule(
        epochs=epochs or (3 if short else 80),
        cnn_epochs=cnn_epochs or (4 if short else 10),
        fine_tune_epochs=fine_tune_epochs or (1 if short else 5),
        images=images or (3000 if short else None),
    )
    out = out or Path("runs/siamese-short" if short else "runs/siamese")
    results = run_study(mnist_dir, out, schedule, seeds or (1 if short else 3), device)
    print(write_report(out, schedule, results))
    print(f"The table, the curves and the sampled indices are in {out}")
