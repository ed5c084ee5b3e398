"""Other libraries' class names and defaults, mapped onto fastmine's kernels."""

from .paths import Path

__all__ = ["Path"]
