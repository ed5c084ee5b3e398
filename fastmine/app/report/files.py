"""Writes a finished run's picture, its suspect labels and its report page."""

import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastmine.app import outputs
from fastmine.app.data.dataset import LabelledImages
from fastmine.app.evaluation.threshold import choose_threshold
from fastmine.app.inference.suspects import Suspect, cannot_judge, suspect_labels
from fastmine.app.report import page, plots
from fastmine.app.report.hard_examples import hardest_triplets
from fastmine.app.runs.embedder import Embedder
from fastmine.app.runs.history import History
from fastmine.app.spreadsheet import write_csv
from fastmine.backends.protocol import Batch
from fastmine.metrics.pair_counts import count_pairs

log = logging.getLogger(__name__)

TRIPLETS = 8


def write_report(
    out: Path,
    model: Embedder,
    history: History,
    figures: dict[str, Any],
    data: LabelledImages,
    validation: LabelledImages,
    embeddings: Tensor,
) -> None:
    """`data` is all of the images, and `embeddings` are those of `validation`.

    The run's metrics and validation must be in `out` already.
    """
    counts = count_pairs(Batch(embeddings, labels=torch.from_numpy(validation.labels)))
    groups = plots.mapped_groups(validation)
    charts = {
        "overview": plots.overview(history, embeddings, groups),
        "verification": plots.verification(counts, figures, _threshold_of_verify(out)),
    }
    if history.get("train/loss"):
        charts["curves"] = plots.curves(history)
    outputs.write_atomically(out / "training.png", charts["overview"])

    everything = embeddings if len(validation) == len(data) else model.embed(data)
    suspects = suspect_labels(everything, data.identities, data.names)
    remark = cannot_judge(len(suspects), data.labels)
    _write_suspects(out / "suspect_labels.csv", list(suspects.values()), remark)
    triplets = hardest_triplets(everything, torch.from_numpy(data.labels), TRIPLETS)
    examples = page.Examples(data, model.preprocess, triplets, suspects, remark)
    html = page.render(out.resolve().name, figures, charts, groups, examples)
    outputs.write_atomically(out / "report.html", html.encode(errors="replace"))


def _threshold_of_verify(run: Path) -> float | None:
    try:
        return choose_threshold(run, far=None, threshold=None).distance
    except ValueError:  # the run has no default
        return None


def _write_suspects(path: Path, suspects: list[Suspect], remark: str | None) -> None:
    if remark is None:
        write_csv(path, Suspect._fields, suspects)
        return
    log.warning(f"{path.name}: {remark}")
    write_csv(path, (*Suspect._fields, "remark"), ((*suspect, remark) for suspect in suspects))
