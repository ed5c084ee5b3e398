"""Which images validate a run."""

import numpy as np

ENOUGH_IDENTITIES = 20
FEWEST_HELD, MOST_HELD = 4, 500  # identities
IMAGES_FOR_1000_PAIRS = 45
MOST_HELD_IMAGES = 500  # of one identity, where images are held out


def can_form_triplets(labels: np.ndarray) -> bool:
    return 2 <= len(np.unique(labels)) < len(labels)


def identities_to_hold_out(labels: np.ndarray) -> int | None:
    """A tenth, or up to a quarter where it takes more to give about 1,000 impostor pairs."""
    counts = np.bincount(labels)
    sizes = counts[counts > 1]
    if len(sizes) < ENOUGH_IDENTITIES:
        return None
    wanted = min(int(IMAGES_FOR_1000_PAIRS / np.median(sizes)) + 2, len(sizes) // 4)
    return min(max(len(sizes) // 10, wanted, FEWEST_HELD), MOST_HELD)


def hold_out(labels: np.ndarray, identities: int | None, seed: int) -> tuple[np.ndarray, str]:
    """Which rows validate, and what was held out: "identities", "images" or "nothing"."""
    random = np.random.default_rng(seed)
    counts = np.bincount(labels)
    paired = np.flatnonzero(counts > 1)
    if identities is None and len(paired) >= ENOUGH_IDENTITIES:  # as formats 1 and 2 did
        identities = min(max(len(paired) // 10, FEWEST_HELD), MOST_HELD)
    if identities:
        if not 2 <= identities <= len(paired) - 2:
            raise ValueError(
                f"--holdout is {identities}, but validation and training each need 2 of the "
                f"{len(paired)} identities that have two images or more"
            )
        return np.isin(labels, random.choice(paired, identities, replace=False)), "identities"
    held = np.zeros(len(labels), bool)
    if identities is None:
        for label in np.flatnonzero(counts >= 4):
            take = min(max(counts[label] // 5, 2), MOST_HELD_IMAGES)
            held[random.choice(np.flatnonzero(labels == label), take, replace=False)] = True
    if can_form_triplets(labels[held]):
        return held, "images"
    return np.zeros_like(held), "nothing"
