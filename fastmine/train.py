"""The trainer: from labelled images to a verified embedding. `load_run` opens a trained model."""

from typing import TYPE_CHECKING, Any

from fastmine.extras import require

if TYPE_CHECKING:
    from fastmine.app.runs.embedder import Embedder, from_bytes, load_run, to_bytes

__all__ = ["Embedder", "from_bytes", "load_run", "to_bytes"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(require("fastmine.app.runs.embedder", "train"), name)
