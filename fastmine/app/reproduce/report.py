"""The study's table, beside the paper's figures, and its curves."""

import io
from pathlib import Path
from typing import Any

import numpy as np

from fastmine.app import outputs
from fastmine.app.reproduce.siamese import DRAWS, Curves, Schedule
from fastmine.extras import require

_PAIRING_TITLES = {"regular": "regular pairs", "balanced": "50% similar pairs"}
_COLOURS = {"importance": "tab:orange", "uniform": "tab:blue"}
# Without importance sampling, and with it.
_PAPER = {
    "training accuracy": ("0.9848", "0.9969"),
    "test accuracy": ("0.976", "0.9895"),
    "regular": ("0.12", "0.11"),
    "balanced": ("0.31", "0.29"),
}


def write_report(out: Path, schedule: Schedule, results: list[Curves]) -> str:
    """Writes table.md, curves.png and results.json, and returns the table."""
    text = table(schedule, results)
    outputs.write_atomically(out / "table.md", text.encode())
    outputs.write_atomically(out / "curves.png", _picture(results))
    outputs.write_json(out / "results.json", {"schedule": schedule._asdict(), "seeds": results})
    return text


def table(schedule: Schedule, results: list[Curves]) -> str:
    def final(stage: str, measure: str) -> np.ndarray:
        return _values(results, stage, measure)[:, -1]

    rows = [("Measure", "Training", "Paper", "Here"), ("---",) * 4]
    for measure in ("training accuracy", "test accuracy"):
        without, with_importance = _PAPER[measure]
        uniform, importance = final("cnn-uniform", measure), final("cnn-importance", measure)
        rows += [
            (f"CNN {measure}", "uniform", without, _spread(uniform, ".4f")),
            ("", "importance", with_importance, _spread(importance, ".4f")),
        ]
    for pairing, title in _PAIRING_TITLES.items():
        without, with_importance = _PAPER[pairing]
        plain, importance, uniform = (
            final(pairing + suffix, "test loss") for suffix in ("", "-importance", "-uniform")
        )
        rows += [
            (f"Siamese test loss, {title}", "no fine-tuning", without, _spread(plain, ".5f")),
            ("", "fine-tuned on importance indices", with_importance, _spread(importance, ".5f")),
            ("", "fine-tuned on uniform indices", "", _spread(uniform, ".5f")),
            ("", "importance minus uniform", "", _spread(importance - uniform, "+.5f")),
        ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows]
    seeds = f"Mean ± standard deviation of {len(results)} seeds" if results[1:] else "One seed"
    data = "all images" if schedule.images is None else f"up to {schedule.images:,} images"
    share = final("cnn-importance", "share drawn by importance").mean()
    return "\n".join(lines) + (
        f"\n\n{seeds}, on {data}. Epochs: CNN {schedule.cnn_epochs}, siamese {schedule.epochs}, "
        f"fine-tuning {schedule.fine_tune_epochs}.\n"
        f"The sampler drew {share:.0%} of its batches by importance.\n"
    )


def _values(results: list[Curves], stage: str, measure: str) -> np.ndarray:
    """seeds×epochs."""
    return np.array([[epoch[measure] for epoch in curves[stage]] for curves in results])


def _spread(values: np.ndarray, layout: str) -> str:
    mean = format(values.mean(), layout)
    return f"{mean} ± {values.std(ddof=1):{layout.lstrip('+')}}" if len(values) > 1 else mean


def _picture(results: list[Curves]) -> bytes:
    figure = require("matplotlib.figure", "train").Figure((12, 3.8), layout="constrained")
    cnn, *siamese = panels = figure.subplots(1, 3)
    for draw in DRAWS:
        for split, line in (("training", "--"), ("test", "-")):
            values = _values(results, f"cnn-{draw}", f"{split} accuracy")
            _plot(cnn, 1, values, f"{draw}, {split}", _COLOURS[draw], line)
    cnn.set(title="CNN", ylabel="accuracy")
    for panel, (pairing, title) in zip(siamese, _PAIRING_TITLES.items(), strict=True):
        before = _values(results, pairing, "test loss")
        _plot(panel, 1, before, "before fine-tuning", "tab:gray")
        for draw in DRAWS:
            after = np.hstack([before[:, -1:], _values(results, f"{pairing}-{draw}", "test loss")])
            _plot(panel, before.shape[1], after, f"on {draw} indices", _COLOURS[draw])
        panel.set(title=f"Siamese network, {title}", ylabel="test loss")
    for panel in panels:
        panel.set_xlabel("epoch")
        panel.locator_params("x", integer=True)
        panel.legend(frameon=False)
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=100)
    return content.getvalue()


def _plot(
    panel: Any, first: int, values: np.ndarray, label: str, colour: str, line: str = "-"
) -> None:
    """The mean over seeds, in a band from the least to the most."""
    epochs = first + np.arange(values.shape[1])
    panel.plot(epochs, values.mean(0), line, marker=".", color=colour, label=label)
    panel.fill_between(epochs, values.min(0), values.max(0), color=colour, alpha=0.15, linewidth=0)
