"""Writes a file whole or not at all."""

import json
import os
import re
import secrets
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

CHECKPOINT = "checkpoint.safetensors"  # a folder that holds it is a run
PARTIAL_NAME = re.compile(r"(?P<stem>\..+\.[0-9a-f]{16})(\.lock)?\.partial")
SECONDS_TO_WAIT = 10 if sys.platform == "win32" else 0  # for another program to close a file


def check_free(out: Path, suffix: str, overwrite: bool, data: Path | None = None) -> None:
    """Refuses a command's --out before the work is done."""
    if out.suffix.lower() != suffix:
        raise ValueError(f"--out is {out} but must end in {suffix}")
    if out.exists() and data and data.exists() and out.samefile(data):
        raise ValueError(f"--out is {out}, which is DATA itself")
    if out.exists() and not overwrite:
        raise ValueError(f"{out} exists; pass --overwrite to replace it")


def write_atomically(path: Path, content: bytes | memoryview, *, overwrite: bool = True) -> None:
    """A file that is replaced keeps its mode, and a link to it stays a link."""
    target = Path(os.path.realpath(path))
    stem = f".{target.name[:50]}.{secrets.token_hex(8)}"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(target.parent)
        with _partial_file(target.parent, stem) as partial:
            with partial.open("xb") as file:
                # Windows' only mode is read-only, and such a partial file could not be removed.
                if target.exists() and sys.platform != "win32":
                    shutil.copymode(target, partial)
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            if not overwrite:
                # Of several commands that want this name, the system lets only one create it.
                target.touch(exist_ok=False)
            _replace(partial, target)
    except OSError as error:
        raise OSError(f"Could not write {path}, which is unchanged: {error.strerror}") from error


def _replace(partial: Path, target: Path) -> None:
    """Windows cannot replace an open file, and virus scanners briefly open every new one."""
    deadline = time.monotonic() + SECONDS_TO_WAIT
    while True:
        try:
            return os.replace(partial, target)
        except PermissionError as error:
            if time.monotonic() >= deadline:
                reason = "it is protected, or open in another program"
                raise PermissionError(error.errno, reason) from error
            time.sleep(0.1)


@contextmanager
def _partial_file(folder: Path, stem: str) -> Iterator[Path]:
    """Holds that name, and then removes what is left. Raises `OSError` if another holds it."""
    partial, lock = folder / f"{stem}.partial", folder / f"{stem}.lock.partial"
    held = filelock.FileLock(lock).acquire(blocking=False)
    try:
        with held:
            yield partial
    finally:
        for leftover in (partial, lock):
            with suppress(OSError):  # if it is open elsewhere, the next write removes it
                leftover.unlink()


def _remove_abandoned(folder: Path) -> None:
    """Clears up after killed commands, whose locks the system has lifted."""
    for path in folder.glob(".*.partial"):
        if match := PARTIAL_NAME.fullmatch(path.name):
            with suppress(OSError), _partial_file(folder, match["stem"]):
                pass


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, (json.dumps(content, indent=2, allow_nan=False) + "\n").encode())
