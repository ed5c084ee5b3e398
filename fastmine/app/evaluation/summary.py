"""The figures in words, for the commands and the report."""

from typing import Any

NAMES = {
    "accuracy": "Verification accuracy",
    "val_at_far": "VAL at FAR {far:g}",
    "recall_at_1": "Recall@1",
    "recall_at_5": "Recall@5",
    "recall_at_10": "Recall@10",
    "map_at_r": "MAP@R",
    "map": "mAP",
}


def rows(figures: dict[str, Any]) -> dict[str, str]:
    return {
        name.format(**figures): "too few pairs" if figures[key] is None else f"{figures[key]:.4f}"
        for key, name in NAMES.items()
        if key in figures
    }


def table(columns: dict[str, dict[str, Any]]) -> str:
    cells = [rows(figures) for figures in columns.values()]
    lines = [("", *columns), *((name, *(column[name] for column in cells)) for name in cells[0])]
    return "\n".join(f"{name:22}" + "".join(f"{x:>15}" for x in line) for name, *line in lines)


def evaluation(figures: dict[str, Any]) -> str:
    words = (
        "{images:,} images of {identities:,} identities, with {impostor_pairs:,} impostor pairs."
    )
    if "gallery_images" in figures:
        words = "{queries:,} of {images:,} images have a match among {gallery_images:,}."
    if figures.get("accuracy") is not None:
        words += (
            "\nAccuracy is over {pairs:,} pairs, with a standard error of "
            "{accuracy_standard_error:.4f}. It is best at --threshold {threshold}."
        )
    if figures.get("far_threshold") is not None:
        words += "\nFor FAR {far:g}, pass --threshold {far_threshold} to `fastmine verify`."
    return f"{table({'model': figures})}\n\n{words.format(**figures)}"
