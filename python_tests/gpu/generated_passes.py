"""The Triton source that torch.compile writes for the chunked back end's passes, without a GPU."""

import contextlib
import re
import types
from unittest import mock

import torch
from torch._inductor.graph import GraphLowering

from fastmine.backends.chunked import fusion
from python_tests import tensor_cores

BYTES = {"fp16": 2, "bf16": 2, "fp32": 4, "fp64": 8, "i1": 1, "i32": 4, "i64": 8}


@contextlib.contextmanager
def generated_sources():
    """Yields a list of sources. Each traced graph is interpreted in place of its kernels."""
    sources = []

    def generate(graph):
        sources.append(graph.codegen()[0].value)
        graph.cache_key, graph.cache_path, graph.cache_linemap = "", __file__, []
        run = torch.fx.Interpreter(graph.module).run
        return types.SimpleNamespace(call=lambda arguments: run(*arguments))

    torch.compiler.reset()
    with (
        tensor_cores.emulated(tensor_cores.exact_product),
        mock.patch.object(fusion, "can_compile", lambda device: True),
        mock.patch.object(fusion, "_failed", set()),
        mock.patch.object(GraphLowering, "compile_to_module", generate),
        mock.patch("torch._inductor.ir.is_cpu", lambda node: False),  # a GPU's choices
        mock.patch("torch.utils._triton.triton_hash_with_backend", lambda: ""),
        mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_cpu", lambda: None),
        torch._inductor.config.patch(cpu_backend="triton", fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield sources
    torch.compiler.reset()


def traffic(source, entries):
    """For each kernel over at least that many entries, the bytes it loads and stores for each."""
    found = []
    for kernel in source.split("@triton_heuristics.")[1:]:
        sizes = [int(n) for n in re.findall(r"\d+(?=[,}])", re.search(r"size_hints=.*", kernel)[0])]
        if torch.tensor(sizes).prod() < entries:
            continue
        kinds = dict(re.findall(r"'(\w+)': '\*(\w+)'", kernel))
        # An entry's index has both a row and a column in it, or is the kernel's only one.
        whole = r"x\d+" if len(sizes) == 1 else r"r0_\d+ \+ [^,]*x\d+|[^,]*x\d+ \+ [^,]*r0_\d+"
        accesses = re.findall(rf"tl\.(?:load|store)\((\w+) \+ \(({whole})\b", kernel)
        flat = re.findall(r"(x\d+) = xindex\n", kernel)
        found.append(
            sum(BYTES[kinds[name]] for name, at in accesses if len(sizes) > 1 or at in flat)
        )
    return found
