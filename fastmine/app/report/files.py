"""Writes a finished run's picture, its suspect labels and its report page."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastmine.app import outputs
from fastmine.app.data.dataset import LabelledImages
from fastmine.app.inference.suspects import Suspect, suspect_labels
from fastmine.app.report import page, plots
from fastmine.app.report.hard_examples import hardest_triplets
from fastmine.app.runs.embedder import Embedder
from fastmine.app.runs.history import History
from fastmine.app.spreadsheet import write_csv
from fastmine.backends.protocol import Batch
from fastmine.metrics.pair_counts import count_pairs


def write_report(
    out: Path,
    model: Embedder,
    history: History,
    figures: dict[str, Any],
    data: LabelledImages,
    validation: LabelledImages,
    embeddings: Tensor,
) -> None:
    """`data` is all of the images, and `embeddings` are those of `validation`."""
    counts = count_pairs(Batch(embeddings, labels=torch.from_numpy(validation.labels)))
    groups = plots.mapped_groups(validation)
    pictures = {
        "overview": plots.overview(history, embeddings, groups),
        "curves": plots.curves(history),
        "verification": plots.verification(counts, figures),
    }
    outputs.write_atomically(out / "training.png", pictures["overview"])
    everything = model.embed(data)
    suspects = suspect_labels(everything, data.identities, data.names)
    write_csv(out / "suspect_labels.csv", Suspect._fields, suspects.values())
    found = hardest_triplets(everything, torch.from_numpy(data.labels), 8), suspects
    html = page.render(out.resolve().name, figures, pictures, groups, data, model.recipe, *found)
    outputs.write_atomically(out / "report.html", html.encode(errors="replace"))
