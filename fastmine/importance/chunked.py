"""A forward pass in chunks that keeps only its outputs, and can run any chunk again."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .model_inputs import run_model, take_rows
from .nested import Path
from .outputs import JoinedOutput, tensors_by_path
from .replay import History


class ChunkedForward:
    def __init__(self, model: nn.Module, inputs: Any, chunks: Sequence[Tensor]) -> None:
        self._model, self._inputs, self.chunks = model, inputs, chunks
        self.output = JoinedOutput(sum(map(len, chunks)))
        self.history = History(model, len(chunks) + 1)
        # One weight on each device tells the checkpoint whose autocast setting to keep.
        weights = {weight.device: weight for weight in model.parameters()}.values()
        self._started = self._finished = 0
        for number, rows in enumerate(chunks):
            self.history.record(number)
            # The chunk's graph is dropped at once, unless the model holds on to a part of it, such
            # as an auxiliary loss. The checkpoint lets that part be back-propagated all the same.
            run = functools.partial(self._run_or_replay, number)
            self.output.append(
                checkpoint(
                    run, *weights, use_reentrant=False, preserve_rng_state=False, early_stop=False
                ),
                len(rows),
            )
            self._finished += 1
        self.history.record(len(chunks))

    def run(self, rows: Tensor) -> Any:
        torch.clear_autocast_cache()  # its cast weights belong to another chunk's graph
        return run_model(self._model, take_rows(self._inputs, rows))

    def _run_or_replay(self, number: int, *_: Tensor) -> Any:
        rows = self.chunks[number]
        if number == self._started:
            self._started += 1
            return self.run(rows)
        # A model that differentiates as it runs asks for its chunk again before that has ended.
        with self.history.rewound(number):
            return self.replay(rows) if number < self._finished else self.run(rows)

    def replay(self, rows: Tensor) -> dict[Path, Tensor]:
        """Runs a chunk in its rewound state. Every bit of its output must be as it was."""
        again = tensors_by_path(self.run(rows))
        for path, whole in self.output.differentiable().items():
            if path not in again or not _identical(again[path].detach(), take_rows(whole, rows)):
                raise RuntimeError(
                    "a chunk gave other results the second time. Randomness in the model or in "
                    "indexing inputs must come from the default generators of torch, NumPy or "
                    "Python or from a module's attribute, and state that changes must be a "
                    "module's buffer or number. On a GPU, sums in no fixed order need "
                    "torch.use_deterministic_algorithms(True)"
                )
        return again

    def regroup(self, rows: Tensor) -> dict[Path, Tensor]:
        """Runs rows of several chunks together, which the caller has stated to be independent."""
        again = tensors_by_path(self.run(rows))
        for path, whole in self.output.differentiable().items():
            if path not in again or _plainly_differ(again[path].detach(), take_rows(whole, rows)):
                raise ValueError(
                    "keep below 1 states that a row's output depends on that row alone, but the "
                    "drawn rows gave other outputs without the rest; pass keep=1"
                )
        return again


def _identical(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a, b) or (a.shape == b.shape and torch.allclose(a, b, 0, 0, equal_nan=True))


def _plainly_differ(a: Tensor, b: Tensor) -> bool:
    """Other shapes round otherwise, perhaps in bfloat16, but not by a tenth."""
    return a.shape != b.shape or bool((a - b).float().norm() > 0.1 * b.float().norm())
