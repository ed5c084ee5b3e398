"""Takes chance out of the passes that check a guess: each sample keeps its random numbers."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .calls import DROPOUTS, Kind, functions, kind_of, tensors_in

# What these give owes nothing to a tensor's entries, so handing it on hides no moved row.
_DRAWS = functions("rand randn randint rand_like randn_like randint_like uniform exponential") | {
    Tensor.bernoulli_,
    Tensor.normal_,
}


class SameDraws(TorchFunctionMode):
    """Records the first pass. Set `rows` to the samples of each later one, a longer one first."""

    def __init__(self) -> None:
        super().__init__()
        self._recorded: list[Tensor] = []
        self._sample_axes: dict[int, int] = {}
        self.rows: Tensor | None = None

    def __enter__(self) -> "SameDraws":
        self._count = 0
        return super().__enter__()

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in DROPOUTS and args:
            return args[0]
        if kind_of(func, args, kwargs) is Kind.ATTENTION:
            if len(args) > 4:
                return func(*args[:4], 0.0, *args[5:], **kwargs)
            return func(*args, **kwargs | {"dropout_p": 0.0})
        output = func(*args, **kwargs)
        if func in _DRAWS and not tensors_in((args[1:], kwargs)):
            if self.rows is None:
                self._recorded.append(output.detach().clone())
            else:
                self._repeat(output, self.rows)
            self._count += 1
        return output

    def _repeat(self, output: Tensor, rows: Tensor) -> None:
        first = self._recorded[self._count]
        for axis, (before, now) in enumerate(zip(first.shape, output.shape, strict=True)):
            if before + 1 == now == len(rows):
                self._sample_axes[self._count] = axis
        if self._count in self._sample_axes:
            first = first.index_select(self._sample_axes[self._count], rows.to(first.device))
        if first.shape == output.shape:
            with torch.no_grad():
                output.copy_(first)
