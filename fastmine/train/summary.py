"""The figures' names, and the table that the commands print."""

from typing import Any

ROWS = {
    "accuracy": "Verification accuracy",
    "val_at_far": "VAL at FAR 0.001",
    "recall_at_1": "Recall@1",
    "recall_at_5": "Recall@5",
    "recall_at_10": "Recall@10",
    "map_at_r": "MAP@R",
}


def table(columns: dict[str, dict[str, Any]]) -> str:
    lines = [f"{'':22}" + "".join(f"{heading:>12}" for heading in columns)]
    for key, name in ROWS.items():
        lines.append(f"{name:22}" + "".join(f"{column[key]:12.4f}" for column in columns.values()))
    return "\n".join(lines)
