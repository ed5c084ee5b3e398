"""A run's folder and its checkpoint. Nothing here is pickled, and every write is atomic."""

import itertools
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import filelock
import safetensors
import safetensors.torch
from torch import Tensor

# Version 2 adds the recipe's `bit_depth`, and lists offline triplets without a step axis.
FORMAT_VERSION = 2
READABLE_VERSIONS = ("1", "2")
CHECKPOINT = "checkpoint.safetensors"
METRICS = "metrics.json"
LOCK = ".lock"
RUN_FACTS = ("recipe", "data", "step")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Afterwards `path` holds all that was written or what it held before, whatever happens."""
    partial = _partial(path)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(f"Could not write {path}, which is unchanged: {error.strerror}") from error
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, (json.dumps(content, indent=2, allow_nan=False) + "\n").encode())


def save_checkpoint(run: Path, facts: dict[str, Any], groups: dict[str, dict[str, Tensor]]) -> None:
    tensors = {
        f"{group}/{name}": tensor.detach().cpu().contiguous()
        for group, members in groups.items()
        for name, tensor in members.items()
    }
    metadata = {"format_version": str(FORMAT_VERSION), "fastmine": json.dumps(facts)}
    write_atomically(run / CHECKPOINT, safetensors.torch.save(tensors, metadata))


@contextmanager
def _opened(run: Path) -> Iterator[Any]:
    path = run / CHECKPOINT
    if not path.is_file():
        raise ValueError(f"{run} is not a training run: it has no {CHECKPOINT}")
    try:
        with safetensors.safe_open(path, "pt") as file:
            version = (file.metadata() or {}).get("format_version")
            if version not in READABLE_VERSIONS:
                raise ValueError(
                    f"{path} has format version {version}, but this fastmine reads only up to "
                    f"{FORMAT_VERSION}"
                )
            yield file
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged or not a checkpoint: {error}") from error


@contextmanager
def interpreting(run: Path) -> Iterator[None]:
    """Blames the checkpoint for whatever goes wrong in making sense of its metadata."""
    try:
        yield
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"{run / CHECKPOINT} has damaged metadata: {error!r}") from error


def load_facts(run: Path, required: tuple[str, ...] = RUN_FACTS) -> dict[str, Any]:
    with _opened(run) as file, interpreting(run):
        facts = json.loads(file.metadata()["fastmine"])
        return facts | {key: facts[key] for key in required}


def load_tensors(run: Path, group: str) -> dict[str, Tensor]:
    with _opened(run) as file:
        keys = [key for key in list(file.keys()) if key.startswith(f"{group}/")]
        return {key.partition("/")[2]: file.get_tensor(key) for key in keys}


def is_free(run: Path) -> bool:
    """Whether a new run there would overwrite nothing."""
    leftovers = {run / LOCK, _partial(run / CHECKPOINT), run / ".DS_Store"}
    return not run.exists() or (run.is_dir() and set(run.iterdir()) <= leftovers)


def first_free(run: Path) -> Path:
    """`run`, or else the first of run-2, run-3, … that is free."""
    numbered = (Path(f"{run.resolve()}-{number}") for number in itertools.count(2))
    return next(filter(is_free, itertools.chain([run], numbered)))


def check_usable(run: Path, resume: bool) -> None:
    if is_free(run):
        return
    if not (run / CHECKPOINT).exists():
        raise ValueError(f"{run} already holds other files; choose another --out")
    if not resume:
        raise ValueError(
            f"{run} already holds a run. Pass --resume to continue it, --numbered to start "
            "another beside it, or choose another --out"
        )


@contextmanager
def claimed(run: Path) -> Iterator[None]:
    """Keeps other trainers out of the folder. The system lifts the lock if the process dies."""
    run.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(run / LOCK).acquire(blocking=False)
    except filelock.Timeout as error:
        raise ValueError(f"Another process is training in {run}") from error
    with lock:
        yield
