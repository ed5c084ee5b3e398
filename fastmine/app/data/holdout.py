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


def hold_out(
    labels: np.ndarray, identities: int | None, seed: int, among: np.ndarray | None = None
) -> tuple[np.ndarray, str]:
    """Which rows validate, and what was held out: "identities", "images" or "nothing"."""
    paired = np.flatnonzero(np.bincount(labels) > 1)
    if identities is None and len(paired) >= ENOUGH_IDENTITIES:  # as formats 1 and 2 did
        identities = min(max(len(paired) // 10, FEWEST_HELD), MOST_HELD)
    if not identities:
        return hold_out_images(labels, seed, np.full(len(labels), identities is None))
    if not 2 <= identities <= len(paired) - 2:
        raise ValueError(
            f"--holdout is {identities}, but validation and training each need 2 of the "
            f"{len(paired)} identities that have two images or more"
        )
    candidates = paired if among is None else among
    chosen = np.random.default_rng(seed).choice(candidates, identities, replace=False)
    return np.isin(labels, chosen), "identities"


def hold_out_images(labels: np.ndarray, seed: int, allowed: np.ndarray) -> tuple[np.ndarray, str]:
    """A fifth of each identity's images, from the rows that are `allowed`."""
    random, counts = np.random.default_rng(seed), np.bincount(labels)
    held = np.zeros(len(labels), bool)
    for label in np.flatnonzero(counts >= 4):
        rows = np.flatnonzero((labels == label) & allowed)
        take = min(max(counts[label] // 5, 2), MOST_HELD_IMAGES, len(rows))
        held[random.choice(rows, take, replace=False)] = True
    if can_form_triplets(labels[held]):
        return held, "images"
    return np.zeros_like(held), "nothing"
