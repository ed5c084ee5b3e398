"""Using a trained run: evaluate it, embed images, verify a pair."""

import json
import logging
from pathlib import Path
from typing import Any

import numpy as np

from fastmine.train import metrics, sources, storage
from fastmine.train.embedder import load_run, to_bytes
from fastmine.train.holdout import can_form_triplets
from fastmine.train.pairs import locate_pairs, read_pairs
from fastmine.train.ranks import pick_device

log = logging.getLogger(__name__)


def evaluate(
    run: Path, data: Path, pairs: Path | None, split: str, skip_broken: bool, device: str | None
) -> dict[str, Any]:
    listed = read_pairs(pairs) if pairs else None
    model = load_run(run, pick_device(device))
    images = sources.read_data(data, split).checked(model.framing, skip_broken=skip_broken)
    if not can_form_triplets(images.labels):
        raise ValueError(f"{data} needs two identities, one of them with two images, to be scored")
    if images.fingerprint() == storage.load_facts(run)["data"]:
        log.warning(
            f"The run was trained on {data}, so these figures flatter it. Those of its validation "
            f"are in {run / storage.METRICS}."
        )
    located = locate_pairs(listed, images) if listed else None
    return metrics.score(model.embed(images), images.labels, located)


def embed(
    run: Path,
    data: Path,
    out: Path,
    *,
    as_bytes: bool,
    overwrite: bool,
    split: str,
    skip_broken: bool,
    device: str | None,
) -> int:
    """Writes `embeddings`, `labels` and `names` to `out`, and returns how many."""
    if out.suffix.lower() != ".npz":
        raise ValueError(f"--out is {out} but must end in .npz")
    if out.exists() and data.exists() and out.samefile(data):
        raise ValueError(f"--out is {out}, which is DATA itself")
    if out.exists() and not overwrite:
        raise ValueError(f"{out} exists; pass --overwrite to replace it")
    model = load_run(run, pick_device(device))
    images = sources.read_data(data, split, need_labels=False)
    images = images.checked(model.framing, skip_broken=skip_broken)
    out.parent.mkdir(parents=True, exist_ok=True)
    embeddings = model.embed(images)
    with storage.replacing(out) as file:
        np.savez(
            file,
            embeddings=(to_bytes(embeddings) if as_bytes else embeddings).numpy(),
            labels=images.identities,
            names=images.names.astype(str),
        )
    return len(images)


def distance(run: Path, first: Path, second: Path) -> float:
    """The squared distance between two images."""
    one, other = load_run(run).embed([first, second])
    return float((one - other).square().sum())


def validated_threshold(run: Path) -> float:
    """The threshold that was most accurate in validation, for the weights that the run has now."""
    step, path = storage.load_facts(run)["step"], run / storage.METRICS
    try:
        figures = dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is damaged; --resume the run, or pass --threshold") from error
    if figures.get("steps") != step:
        raise ValueError(
            f"{run} is unfinished and has no threshold; --resume it, or pass --threshold"
        )
    if figures["collapse"]:
        raise ValueError(f"{run} cannot tell images apart. {figures['collapse']}")
    return figures["threshold"]
