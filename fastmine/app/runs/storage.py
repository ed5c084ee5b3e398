"""A run's folder and its checkpoint. Nothing here is pickled."""

import hashlib
import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from fastmine.app.outputs import CHECKPOINT, write_atomically

FORMAT_VERSION = 4
READABLE_VERSIONS = [str(version) for version in range(1, FORMAT_VERSION + 1)]
METRICS = "metrics.json"
HELD_OUT = "validation.safetensors"
LOCK = ".lock"
MALFORMED = ArithmeticError, LookupError, RuntimeError, TypeError, ValueError, SafetensorError
UNFINISHED_WRITES = f".{CHECKPOINT}.*partial"


def save_checkpoint(run: Path, metadata: dict, groups: dict[str, dict[str, Tensor]]) -> None:
    tensors = {
        f"{group}/{name}": tensor.detach().cpu().contiguous()
        for group, members in groups.items()
        for name, tensor in members.items()
    }
    header = {"format_version": str(FORMAT_VERSION), "fastmine": json.dumps(metadata)}
    write_atomically(run / CHECKPOINT, safetensors.torch.save(tensors, header))


@contextmanager
def _opened(run: Path) -> Iterator[Any]:
    path = run / CHECKPOINT
    if not path.is_file():
        raise ValueError(f"{run} is not a training run: it has no {CHECKPOINT}")
    try:
        with safetensors.safe_open(path, "pt") as file:
            version = (file.metadata() or {}).get("format_version")
            if version not in READABLE_VERSIONS:
                raise ValueError(f"{path} has format version {version}, not 1 to {FORMAT_VERSION}")
            yield file
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged or not a checkpoint: {error}") from error


@contextmanager
def damage_reported(path: Path) -> Iterator[None]:
    """Turns whatever goes wrong in making sense of a stored file into a message that names it."""
    try:
        yield
    except MALFORMED as error:
        raise ValueError(f"{path} is damaged: {error!r}") from error


def load_metadata(run: Path, keys: tuple[str, ...] = ("recipe", "data", "step")) -> dict[str, Any]:
    with _opened(run) as file, damage_reported(run / CHECKPOINT):
        header = file.metadata()
        stored = json.loads(header["fastmine"])
        stored["format"] = int(header["format_version"])
        for key in keys:
            if key not in stored:
                raise KeyError(key)
        return stored


def load_tensors(run: Path, group: str) -> dict[str, Tensor]:
    with _opened(run) as file:
        keys = [key for key in list(file.keys()) if key.startswith(f"{group}/")]
        # Copies, because Windows cannot replace a file while a tensor maps it.
        return {key.partition("/")[2]: file.get_tensor(key).clone() for key in keys}


def model_hash(run: Path) -> str:
    """Equal for runs whose embeddings can be compared. Runs of no steps may share their weights."""
    digest, recipe = hashlib.sha256(), load_metadata(run)["recipe"]
    for _, weight in sorted(load_tensors(run, "model").items()):
        digest.update(weight.numpy().tobytes())
    # Formats up to 3 have neither of these, so their hash is that of the weights alone.
    if recipe.get("mirror"):
        digest.update(b"mirror")
    if "dim" in recipe and recipe["dim"] is None:  # a pretrained network, at any size and fit
        digest.update(json.dumps([recipe["image_size"], recipe["fit"]]).encode())
    return digest.hexdigest()


def restore_optimizer(optimizer: torch.optim.Optimizer, states: list[dict[str, Tensor]]) -> None:
    """Gives each weight its saved state, laid out as the weight is, which fused steps assume."""
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    for weight, saved in zip(weights, states, strict=True):
        for name, value in saved.items():
            laid_out = torch.empty_like(value if name == "step" else weight)
            saved[name] = laid_out.copy_(value)
    # Adam has no state for a weight that has had no gradient yet.
    known = {number: saved for number, saved in enumerate(states) if saved}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": known})


def is_free(run: Path) -> bool:
    """Whether a new run there would overwrite nothing."""
    leftovers = {run / LOCK, *run.glob(UNFINISHED_WRITES), run / ".DS_Store", run / "desktop.ini"}
    return not run.exists() or (run.is_dir() and set(run.iterdir()) <= leftovers)


def first_free(run: Path) -> Path:
    """`run`, or else the first of run-2, run-3, … that is free."""
    numbered = (Path(f"{run.resolve()}-{number}") for number in itertools.count(2))
    return next(filter(is_free, itertools.chain([run], numbered)))


def run_to_continue(run: Path, resume: bool) -> dict[str, Any]:
    """Its metadata, or nothing if the folder is free. A folder that cannot be used is refused."""
    if is_free(run):
        return {}
    if not (run / CHECKPOINT).exists():
        raise ValueError(f"{run} already holds other files; choose another --out")
    if not resume:
        raise ValueError(f"{run} already holds a run; pass --resume, --numbered or another --out")
    return load_metadata(run)


@contextmanager
def locked(run: Path) -> Iterator[None]:
    """Keeps other trainers out of the folder. The system lifts the lock if the process dies."""
    run.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(run / LOCK).acquire(blocking=False)
    except filelock.Timeout as error:
        raise ValueError(f"Another process is training in {run}") from error
    with lock:
        for leftover in run.glob(UNFINISHED_WRITES):
            leftover.unlink()
        yield
