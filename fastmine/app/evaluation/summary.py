"""The figures in words, for the commands and the report."""

from typing import Any

RANKS = {
    "recall_at_1": "Recall@1",
    "recall_at_5": "Recall@5",
    "recall_at_10": "Recall@10",
    "map_at_r": "MAP@R",
    "map": "mAP",
    "minp": "mINP",
}


def rows(figures: dict[str, Any]) -> dict[str, str]:
    found = {name: f"{figures[key]:.4f}" for key, name in RANKS.items() if key in figures}
    if "gallery_images" in figures:
        for rate in _loosest_first(figures, "fpir"):
            found[f"TPIR at FPIR {rate['fpir']:g}"] = _shown(rate["tpir"], "too few strangers")
        return found
    verified = {"Verification accuracy": _shown(figures["accuracy"], "too few pairs")}
    for rate in _loosest_first(figures, "far"):
        verified[f"VAL at FAR {rate['far']:g}"] = _shown(rate["val_at_far"], "too few pairs")
    return verified | found


def table(columns: dict[str, dict[str, Any]]) -> str:
    cells = [rows(figures) for figures in columns.values()]
    lines = [("", *columns), *((name, *(column[name] for column in cells)) for name in cells[0])]
    return "\n".join(f"{name:22}" + "".join(f"{x:>18}" for x in line) for name, *line in lines)


def evaluation(figures: dict[str, Any]) -> str:
    lines = _about_gallery(figures) if "gallery_images" in figures else _about_pairs(figures)
    if figures["cameras"]:
        lines.append("In searches, a match from the query's own camera is ignored.")
    return "\n".join([table({"model": figures}), "", *lines])


def _about_gallery(figures: dict[str, Any]) -> list[str]:
    counts = (
        "{queries:,} of {images:,} images have a match among {gallery_images:,}, and "
        "{strangers:,} are of strangers, whom the gallery lacks."
    )
    advice = "For FPIR {fpir:g}, pass --threshold {fpir_threshold} to `fastmine search`."
    return [counts.format(**figures), *_thresholds(figures, "fpir", advice)]


def _about_pairs(figures: dict[str, Any]) -> list[str]:
    counts = (
        "{images:,} images of {identities:,} identities, with {impostor_pairs:,} impostor pairs."
    )
    if figures["accuracy"] is not None:
        counts += (
            "\nAccuracy is over {pairs:,} pairs, with a standard error of "
            "{accuracy_standard_error:.4f}. It is best at --threshold {threshold}."
        )
    advice = "For FAR {far:g}, pass --threshold {far_threshold} to `fastmine verify`."
    return [counts.format(**figures), *_thresholds(figures, "far", advice)]


def _thresholds(figures: dict[str, Any], kind: str, advice: str) -> list[str]:
    """The advice for each rate that has a threshold. One below 0 means that none would do."""
    return [
        advice.format(**rate)
        for rate in _loosest_first(figures, kind)
        if (threshold := rate[f"{kind}_threshold"]) is not None and threshold >= 0
    ]


def _loosest_first(figures: dict[str, Any], kind: str) -> list[dict[str, Any]]:
    return sorted(figures["rates"], key=lambda rate: rate[kind], reverse=True)


def _shown(share: float | None, reason: str) -> str:
    return reason if share is None else f"{share:.4f}"
