"""Writes a file whole or not at all."""

import json
import os
import secrets
import shutil
from pathlib import Path
from typing import Any

CHECKPOINT = "checkpoint.safetensors"  # a folder that holds it is a run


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
    partial = target.with_name(f".{target.name[:50]}.{secrets.token_hex(8)}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("xb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if not overwrite:
            # Of several commands that want this name, the system lets only one create it.
            target.touch(exist_ok=False)
        partial.replace(target)
    except OSError as error:
        raise OSError(f"Could not write {path}, which is unchanged: {error.strerror}") from error
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, (json.dumps(content, indent=2, allow_nan=False) + "\n").encode())
