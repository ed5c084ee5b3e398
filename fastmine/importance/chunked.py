"""A forward pass in chunks that keeps only its outputs, and can run any chunk again."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .model_inputs import batch_statistics_layers, run_model, take_rows
from .nested import Path, map_leaves
from .outputs import JoinedOutput, Run, identical, plainly_differ, tensors_by_path
from .replay import History
from .sequence_layers import check_sequences, sequence_layers, sizes_given_to
from .stored import StoredTensors


class ChunkedForward:
    def __init__(
        self, model: nn.Module, inputs: Any, chunks: Sequence[Tensor], group_size: int
    ) -> None:
        self._model, self._inputs, self._count = model, inputs, sum(map(len, chunks))
        self.history, self.stored = History(model, len(chunks) + 1), StoredTensors()
        self._saved = _SavedTensors()
        self.history.record()
        for number, rows in enumerate(chunks):
            is_last = 0 < number == len(chunks) - 1
            with self.stored.noted(model) if is_last else contextlib.nullcontext():
                run = self._run_for_output(rows)
            self.history.record()
            if number == 0:  # not before, as a model may set itself up from its first rows
                trial = self._other_length(len(rows))
                self.output = JoinedOutput(self._count, group_size, run, trial)
            self.output.append(run)
            del run
        self.stored.close()

    def replay(self, rows: Tensor) -> dict[Path, Tensor]:
        """Runs a chunk in its rewound state. Every bit of its output must be as it was."""
        again = tensors_by_path(self._run(rows))
        for path, first in self.output.of_rows(rows).items():
            if path not in again or not identical(again[path].detach(), first):
                raise RuntimeError(
                    "a chunk gave other results the second time, so .grad is incomplete. "
                    "Randomness in the model or in indexing inputs must come from the default "
                    "generators of torch, NumPy or Python or from a module's attribute, and state "
                    "that changes must be a module's buffer or number. On a GPU, sums in no fixed "
                    "order need torch.use_deterministic_algorithms(True)"
                )
        return again

    def may_regroup(self) -> bool:
        """Whether a row keeps its state, and every bit of its output, between other neighbours."""
        if self.history.changed or batch_statistics_layers(self._model):
            return False
        one, other = (tensors_by_path(self._trial(rows).output) for rows in ([0, 1, 2], [3, 1, 4]))
        return all(
            identical(one[path].tensor_split(3)[1], other[path].tensor_split(3)[1])
            for path in self.output.joined
        )

    def regroup(self, rows: Tensor) -> dict[Path, Tensor]:
        """Runs rows of several chunks together, which the caller has stated to be independent."""
        again = tensors_by_path(self._run(rows))
        for path, first in self.output.of_rows(rows).items():
            if not first.is_floating_point():  # rounding may change an index altogether
                continue
            if path not in again or plainly_differ(again[path].detach(), first):
                raise ValueError(
                    "keep below 1 states that a row's output depends on that row alone, but the "
                    "drawn rows gave other outputs without the rest; pass keep=1"
                )
        return again

    def _run(self, rows: Tensor) -> Any:
        torch.clear_autocast_cache()  # its cast weights belong to another chunk's graph
        return run_model(self._model, take_rows(self._inputs, rows))

    def _run_for_output(self, rows: Tensor) -> Run:
        """Under `no_grad` torch would take other kernels, and hide what the model has stored."""
        with self._saved.hooks:
            output = self._run(rows)
        self._saved.clear()
        return Run(map_leaves(lambda leaf: leaf, output), len(rows))  # a model may reuse its dict

    def _trial(self, rows: list[int]) -> Run:
        """A run that leaves no trace, and makes a compiled model compile nothing."""
        with self.history.rewound(), torch.compiler.set_stance("force_eager"):
            try:
                return self._run_for_output(torch.tensor(rows) % self._count)
            except Exception as error:
                raise ValueError(
                    f"the model must take any number of samples, on the first axis of inputs, but "
                    f"a trial of {len(rows)} failed: {error}"
                ) from error

    def _other_length(self, length: int) -> Run:
        """A trial of another length than the first chunk's, which shows the samples' axis."""
        if not (layers := sequence_layers(self._model)):
            return self._trial([0, 1, 2] if length == 2 else [0, 1])
        with sizes_given_to(layers) as fewer:
            two = self._trial([0, 1])
        with sizes_given_to(layers) as more:
            three = self._trial([0, 1, 2])
        check_sequences(layers, fewer, more)
        return three if length == 2 else two


class _SavedTensors(list[Tensor]):
    """Holds what graphs save, so that it can be freed even if the model holds on to a graph."""

    def __init__(self) -> None:
        pack = torch.compiler.disable(self._pack)  # or a compiled model would compile it too
        self.hooks = torch.autograd.graph.saved_tensors_hooks(pack, self._unpack)

    def _pack(self, tensor: Tensor) -> int:
        self.append(tensor.detach())
        return len(self) - 1

    def _unpack(self, number: int) -> Tensor:
        if not self:
            raise RuntimeError(
                "a tensor with a gradient was kept from an earlier run of the model, as by "
                "parametrize.cached(). With cached_backward, each run must compute it anew"
            )
        return self[number]
