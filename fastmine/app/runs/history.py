"""What a run records as it goes, and what its numbers mean."""

from fastmine.app.runs.recipe import Recipe

# Series by name. Those under "train/" have a value a step; "validation/" has its own steps.
History = dict[str, list[float]]

# On the unit sphere, rows this close are about 0.005 apart when squared: a fortieth of the margin.
COLLAPSED_SPREAD = 0.05
COLLAPSED_STEPS = 20


def collapse(history: History, recipe: Recipe, steps: int = COLLAPSED_STEPS) -> str | None:
    """Words for a collapse, if that many of the latest steps show one. The loss cannot tell."""
    recent = history["train/spread"][-steps:]
    if len(recent) < steps or max(recent) >= COLLAPSED_SPREAD:
        return None
    remedies = ["--mining semihard"] if recipe.mining != "semihard" else []
    remedies += [f"--learning-rate {recipe.learning_rate / 10:g}"]
    remedies += [] if recipe.batch_norm or recipe.backbone else ["--batch-norm"]
    return (
        "The embedding has collapsed: all images land on almost the same point (spread "
        f"{recent[-1]:.1e}, where a healthy one is above 0.3), so the loss stays "
        f"level. Try {', or '.join(remedies)}, and check that the images and labels differ."
    )
