"""Imports the optional libraries."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Imports `module`, or says how to install the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this needs {error.name}, which comes with fastmine's '{extra}' extra. "
            f'In a checkout of fastmine, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error
