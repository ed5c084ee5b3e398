"""Compiles, without running them, the Triton launches that the modules in `launches/` make.

Triton's own launch path picks each signature and specialisation; only its driver is replaced.
"""

import ast
import importlib
import pkgutil
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import triton
from torch import is_tensor
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import fastmine.backends.triton as package
from fastmine.backends.triton.launch import Kernel

from . import launches
from .report import TUNED, Row, inspect


class OfflineDriver:
    """Stands for a GPU. Triton keeps one cache for each device, so each target is a device."""

    def __init__(self, architecture: int) -> None:
        self.architecture = architecture

    def get_current_device(self) -> int:
        return self.architecture

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.architecture, 32)


def _name(function: JITFunction) -> str:
    return f"{function.fn.__module__.removeprefix(package.__name__ + '.')}.{function.fn.__name__}"


def _variant(function: JITFunction, arguments: tuple[Any, ...]) -> str:
    """What sets a launch apart: narrow float types, absent (−) pointers, and switches."""
    types = [str(value.dtype).removeprefix("torch.") for value in arguments if is_tensor(value)]
    notes = sorted({name for name in types if "float" in name} - {"float64"})
    for parameter, value in zip(function.params, arguments, strict=False):
        if not parameter.is_constexpr:
            notes += [f"−{parameter.name}"] * (value is None)
        elif value:
            notes.append(parameter.name if value is True else f"{parameter.name}={value}")
    return " ".join(notes)


def _jit_functions(namespace: dict[str, Any]) -> dict[str, JITFunction]:
    values = {name: v.function if isinstance(v, Kernel) else v for name, v in namespace.items()}
    return {name: value for name, value in values.items() if isinstance(value, JITFunction)}


def _reached(launched: list[JITFunction]) -> dict[str, JITFunction]:
    """These functions and all that they name, by name."""
    reached, waiting = {}, list(launched)
    while waiting:
        function = waiting.pop()
        if _name(function) not in reached:
            reached[_name(function)] = function
            named = {n.id for n in ast.walk(function.parse()) if isinstance(n, ast.Name)}
            visible = _jit_functions(function.fn.__globals__)
            waiting += [visible[name] for name in named & visible.keys()]
    return reached


def uncovered(launched: list[JITFunction]) -> list[str]:
    """The package's Triton functions that are neither launched nor named by one that is."""
    modules = pkgutil.walk_packages(package.__path__, package.__name__ + ".")
    namespaces = [vars(package)] + [vars(importlib.import_module(m.name)) for m in modules]
    names = {_name(f) for n in namespaces for f in _jit_functions(n).values()}
    return sorted(names - _reached(launched).keys())


def multiplies(function: JITFunction) -> bool:
    return any("tl.dot(" in part.src for part in _reached([function]).values())


def rows(name_filter: str, architecture: int) -> list[Row]:
    triton.runtime.driver.set_active(OfflineDriver(architecture))
    run, launched, found = JITFunction.run, [], {}

    def intercept(function: JITFunction, *arguments: Any, **options: Any) -> None:
        launched.append(function)
        if name_filter in _name(function) and (architecture in TUNED or multiplies(function)):
            compiled = run(function, *arguments, **options | {"warmup": True})
            label = f"{_name(function)} {_variant(function, arguments)}".rstrip()
            found.setdefault(compiled.hash, (label, compiled))

    with mock.patch.object(JITFunction, "run", intercept):
        for module in pkgutil.iter_modules(launches.__path__, launches.__name__ + "."):
            importlib.import_module(module.name).launch()
    if architecture in TUNED and (missing := uncovered(launched)):
        sys.exit(f"nothing in {launches.__name__} launches {', '.join(missing)}")

    result = []
    with tempfile.TemporaryDirectory() as folder:
        cubin, toolchain = Path(folder, "kernel.cubin"), f"Triton {triton.__version__}"
        for label, compiled in found.values():
            cubin.write_bytes(compiled.asm["cubin"])
            [row] = inspect(cubin, toolchain, architecture, compiled.metadata.shared)
            result.append(row._replace(kernel=label))
    return result
