"""What a run records as it goes, and what its numbers mean."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from fastmine.stats import Stats
from fastmine.train.recipe import Recipe

# On the unit sphere, rows this close are about 0.005 apart when squared: a fortieth of the margin.
COLLAPSED_SPREAD = 0.05
COLLAPSED_STEPS = 20


@dataclass
class History:
    """Series by name. Those under "train/" have a value a step; "validation/" has its own steps."""

    series: dict[str, list[float]] = field(default_factory=dict)

    def __getitem__(self, name: str) -> list[float]:
        return self.series.get(name, [])

    @property
    def steps(self) -> int:
        return len(self["train/loss"])

    def add(self, values: dict[str, float]) -> None:
        for name, value in values.items():
            self.series.setdefault(name, []).append(value)

    def tensors(self) -> dict[str, Tensor]:
        return {name: torch.tensor(self[name], dtype=torch.float64) for name in self.series}

    def collapse(self, recipe: Recipe, *, finished: bool = False) -> str | None:
        """Words for a collapse, if the latest steps show one. The loss alone cannot tell."""
        recent = self["train/spread"][-1 if finished else -COLLAPSED_STEPS :]
        if (len(recent) < COLLAPSED_STEPS and not finished) or max(recent) >= COLLAPSED_SPREAD:
            return None
        remedies = ["--mining semihard"] if recipe.mining != "semihard" else []
        remedies += [f"--learning-rate {recipe.learning_rate / 10:g}"]
        remedies += [] if recipe.batch_norm else ["--batch-norm"]
        return (
            "The embedding has collapsed: all images land on almost the same point (spread "
            f"{recent[-1]:.1e}, where a healthy one is above 0.3), so the loss stays at the "
            f"margin. Try {', or '.join(remedies)}, and check that the images and labels differ."
        )


def step_values(loss: float, stats: Stats, learning_rate: float) -> dict[str, float]:
    return {
        "train/loss": loss,
        "train/spread": stats.spread,
        "train/active_share": stats.active / max(stats.mined, 1),
        "train/positive_distance": stats.positive_distance,
        "train/negative_distance": stats.negative_distance,
        "train/learning_rate": learning_rate,
    }
