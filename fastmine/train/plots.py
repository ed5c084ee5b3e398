"""The report's charts, as PNG bytes."""

import io
import math
import warnings
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.manifold import TSNE
from torch import Tensor

from fastmine.train.dataset import LabelledImages
from fastmine.train.history import COLLAPSED_SPREAD, History
from fastmine.train.metrics import PairCounts

SAME, DIFFERENT = "#1f77b4", "#d9730d"


def overview(history: History, embeddings: Tensor, data: LabelledImages) -> bytes:
    """The loss, beside a map of the first ten validation identities."""
    figure, (loss, scatter) = _panels(2, 4.2)
    _per_step(loss, history, "Training loss", loss="loss")
    shown = np.flatnonzero(np.bincount(data.labels) > 1)[:10]
    groups = [np.flatnonzero(data.labels == label)[:50] for label in shown]
    rows = np.concatenate(groups)
    # A random start, since the default (PCA) divides by zero on a collapsed embedding.
    tsne = TSNE(perplexity=min(30, len(rows) / 4), init="random", max_iter=500, random_state=0)
    points = tsne.fit_transform(embeddings[rows].numpy())
    for i, group in enumerate(groups):
        x, y = points[np.isin(rows, group)].T
        scatter.scatter(x, y, s=12, color=colormaps["tab10"](i))
    # A folder's name need not be valid Unicode, and matplotlib draws nothing else.
    names = [str(data.identities[g[0]])[:20].encode(errors="replace").decode() for g in groups]
    legend = scatter.legend(
        scatter.collections, names, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    scatter.set(
        title=f"Validation embedding, {len(groups)} identities (t-SNE)", xticks=[], yticks=[]
    )
    return _png(figure)


def curves(history: History) -> bytes:
    figure, (validation, distances, health) = _panels(3, 3.3)
    for name, label in (("recall_at_1", "recall@1"), ("map_at_r", "MAP@R")):
        validation.plot(
            history["validation/step"], history[f"validation/{name}"], ".-", label=label
        )
    validation.set(title="Validation", xlabel="step", xlim=(0, None), ylim=(0, 1.03))
    validation.legend(frameon=False)
    mined = {"positive_distance": "to the positive", "negative_distance": "to the negative"}
    _per_step(distances, history, "Mined distances", **mined)
    health.axhline(COLLAPSED_SPREAD, color="grey", linestyle=":", label="collapse below")
    _per_step(health, history, "Health", spread="spread", active_share="active triplets")
    return _png(figure)


def verification(counts: PairCounts, figures: dict[str, Any]) -> bytes:
    """The ROC and the distance histograms, over all pairs."""
    figure, (roc, histogram) = _panels(2, 3.6)
    used = np.flatnonzero(counts.same + counts.different)
    same, different = (part[used] / part.sum() for part in counts)
    least = min(1 / counts.different.sum(), figures["far"] / 2)
    roc.semilogx(np.maximum(different.cumsum(), least / 2), same.cumsum(), color=SAME)
    label = f"VAL {figures['val_at_far']:.1%} at FAR {figures['far']:g}"
    roc.plot(figures["far"], figures["val_at_far"], "ko", label=label)
    roc.set(title="ROC", xlabel="FAR: different pairs accepted", ylabel="VAL: same pairs accepted")
    roc.set(xlim=(least, 1), ylim=(0, 1.03))
    roc.legend(frameon=False)

    # Bars a power of two wide hold whole bins of `counts`, so they show no false ripple.
    distances = counts.lower_edges[used]
    width = 2.0 ** math.ceil(math.log2(max(distances[-1], 1e-12) / 80))
    edges = (np.arange(distances[-1] // width + 2) * width).tolist()
    for shares, colour, label in ((same, SAME, "same"), (different, DIFFERENT, "different")):
        histogram.hist(distances, edges, weights=shares, color=colour, alpha=0.65, label=label)
    label = f"threshold {figures['threshold']:.3g}"
    histogram.axvline(figures["threshold"], color="black", linestyle="--", label=label)
    histogram.set(title="Pairs by distance", xlabel="squared distance", ylabel="share of pairs")
    histogram.legend(frameon=False)
    return _png(figure)


def _panels(count: int, height: float) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(11, height), dpi=110, layout="constrained")
    panels = [figure.add_subplot(1, count, place + 1) for place in range(count)]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _per_step(axes: Axes, history: History, title: str, **labels: str) -> None:
    style = ".-" if history.steps < 30 else "-"
    for name, label in labels.items():
        axes.plot(range(1, history.steps + 1), history[f"train/{name}"], style, lw=1, label=label)
    axes.set(title=title, xlabel="step", xlim=(0, None), ylim=(0, None))
    if len(labels) > 1:
        axes.legend(frameon=False)


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # names in scripts the font lacks
        figure.savefig(buffer, format="png")
    return buffer.getvalue()
