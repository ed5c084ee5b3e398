"""The report's charts, as PNG bytes."""

import io
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib import colors, font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

import fastmine
from fastmine.app.data.dataset import LabelledImages
from fastmine.app.runs.history import COLLAPSED_SPREAD, History
from fastmine.metrics.pair_counts import PairCounts, as_distance

SAME, DIFFERENT = "#1f77b4", "#d9730d"
# Under its panel, a legend can cover no curve.
BELOW: dict[str, Any] = {
    "loc": "upper center",
    "bbox_to_anchor": (0.5, -0.17),
    "ncols": 3,
    "frameon": False,
    "columnspacing": 1,
    "handlelength": 1.2,
    "handletextpad": 0.4,
}
POINTS_A_GROUP = 50
LONGEST_NAME = 20
MOST_BARS = 80
DOTTED_BELOW = 30  # steps


class Group(NamedTuple):
    """An identity on the map."""

    name: str
    colour: str
    rows: np.ndarray


def mapped_groups(data: LabelledImages) -> list[Group]:
    """The ten identities with most images."""
    counts = np.bincount(data.labels)
    shown = np.argsort(-counts, kind="stable")[: (counts > 1).sum()]
    groups = []
    for label, colour in zip(shown, colors.TABLEAU_COLORS.values(), strict=False):
        rows = np.flatnonzero(data.labels == label)[:POINTS_A_GROUP]
        groups.append(Group(str(data.identities[rows[0]]), str(colour), rows))
    return groups


def overview(history: History, embeddings: Tensor, groups: list[Group]) -> bytes:
    """A map of some validation identities, beside the loss if the run took any steps."""
    if history.get("train/loss"):
        figure, (loss, scatter) = _panels(2, 4.2)
        _per_step(loss, history, "Training loss", loss="loss")
    else:
        figure, (scatter,) = _panels(1, 4.2)
    points = _mds(torch.cat([embeddings[group.rows] for group in groups]))
    for group, part in zip(groups, points.split([len(g.rows) for g in groups]), strict=True):
        scatter.scatter(part[:, 0].numpy(), part[:, 1].numpy(), s=12, color=group.colour)
    scatter.set(title=f"Validation embedding, {len(groups)} identities (MDS)", xticks=[], yticks=[])
    if font_has(groups):
        names = [group.name[:LONGEST_NAME] for group in groups]
        legend = scatter.legend(names, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
        for text in legend.get_texts():
            text.set_parse_math(False)
    else:
        scatter.set(xlabel="The identities are named in report.html")
    return _png(figure)


def _mds(rows: Tensor, rounds: int = 60) -> Tensor:
    """Points in the plane whose distances are like the rows': Guttman's iteration, from a PCA."""
    wanted, centred = fastmine.pairwise_distances(rows, squared=False), rows - rows.mean(0)
    points = centred @ torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -2:]
    for _ in range(rounds):
        found = fastmine.pairwise_distances(points, squared=False)
        ratios = (wanted / found).nan_to_num_(0, 0)
        points = (ratios.sum(1, keepdim=True) * points - ratios @ points) / len(rows)
    return points


def font_has(groups: list[Group]) -> bool:
    """Whether a chart can show their names. If not, the report leaves them to the browser."""
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    return {ord(letter) for group in groups for letter in group.name} <= font.get_charmap().keys()


def curves(history: History) -> bytes:
    figure, (validation, distances, health) = _panels(3, 3.6)
    for name, label in (("recall_at_1", "recall@1"), ("map_at_r", "MAP@R")):
        values = history[f"validation/{name}"]
        validation.plot(history["validation/step"], values, ".-", label=label)
    validation.set(title="Validation", xlabel="step", xlim=(0, None), ylim=(0, 1.03))
    validation.legend(**BELOW)
    mined = {"positive_distance": "to the positive", "negative_distance": "to the negative"}
    _per_step(distances, history, "Mined distances", **mined)
    health.axhline(COLLAPSED_SPREAD, color="grey", linestyle=":", label="collapse below")
    _per_step(health, history, "Health", spread="spread", active_share="active terms")
    return _png(figure)


def verification(counts: PairCounts, figures: dict[str, Any], threshold: float | None) -> bytes:
    """The ROC and the distance histograms, over all pairs. `threshold` is that of `verify`."""
    figure, (roc, histogram) = _panels(2, 3.9)
    used = np.flatnonzero(counts.same + counts.different)
    same, different = (part[used] / part.sum() for part in (counts.same, counts.different))
    least = 1 / counts.different.sum()  # the pairs cannot show a lower rate
    roc.semilogx(np.maximum(different.cumsum(), least / 2), same.cumsum(), color=SAME)
    if figures["val_at_far"] is not None:
        label = f"VAL {figures['val_at_far']:.1%} at FAR {figures['far']:g}"
        roc.plot(figures["far"], figures["val_at_far"], "ko", label=label)
        roc.legend(**BELOW)
    roc.set(title="ROC", xlabel="FAR: different pairs accepted", ylabel="VAL: same pairs accepted")
    roc.set(xlim=(least, 1), ylim=(0, 1.03))
    roc.minorticks_off()
    roc.xaxis.set_major_formatter("{x:g}")

    # Bars a power of two wide hold whole bins of `counts`, so they show no false ripple.
    distances = as_distance(counts.start(used))
    width = 2.0 ** math.ceil(math.log2(max(distances[-1], 1e-12) / MOST_BARS))
    edges = np.arange(distances[-1] // width + 2) * width
    for shares, colour, label in ((same, SAME, "same"), (different, DIFFERENT, "different")):
        bars = np.histogram(distances, edges, weights=shares)[0]
        histogram.stairs(bars, edges, fill=True, color=colour, alpha=0.65, label=label)
    if threshold is not None:
        label = f"verify's threshold, {threshold:.3g}"
        histogram.axvline(threshold, color="black", linestyle="--", label=label)
    histogram.set(title="Pairs by distance", xlabel="squared distance", ylabel="share of pairs")
    histogram.legend(**BELOW)
    return _png(figure)


def _panels(count: int, height: float) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(11, height), dpi=110, layout="constrained")
    panels = list(figure.subplots(1, count, squeeze=False).flat)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _per_step(axes: Axes, history: History, title: str, **labels: str) -> None:
    style = ".-" if len(history["train/loss"]) < DOTTED_BELOW else "-"
    for name, label in labels.items():
        values = history[f"train/{name}"]
        axes.plot(range(1, len(values) + 1), values, style, lw=1, label=label)
    axes.set(title=title, xlabel="step", xlim=(0, None), ylim=(0, None))
    if len(labels) > 1:
        axes.legend(**BELOW)


def _png(figure: Figure) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="png")
    return buffer.getvalue()
