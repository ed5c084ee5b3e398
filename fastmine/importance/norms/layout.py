"""Runs image layers channels-last, which is much faster on a CPU, without the model noticing.

A tensor stays in that layout only while it goes to functions that take any layout and make no view.
Before any other sees it, it gets the strides that the model expects.
"""

import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .calls import functions, in_checkpoint

_ANY_LAYOUT = functions(
    "conv2d batch_norm group_norm max_pool2d avg_pool2d adaptive_avg_pool2d interpolate dropout2d "
    "relu relu6 leaky_relu elu gelu silu mish hardtanh hardswish hardsigmoid tanh sigmoid "
    "add sub mul div cat mean"
)
_MOST_DEVIATIONS = 5  # between a group's mean and zero


class ChannelsLast:
    def __init__(self, allowed: bool) -> None:
        self._allowed, self.was_used = allowed, False
        self._changed: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def call(self, func: Any, args: tuple[Any, ...], kwargs: Any, tensors: list[Tensor]) -> Any:
        changed = self.was_used and any(id(tensor) in self._changed for tensor in tensors)
        starts = func is torch.conv2d and self._allowed and not changed and _is_plain(*tensors[:2])
        if not (changed or starts):
            return func(*args, **kwargs)
        # Without gradients this may be an autograd Function, about to hand its tensors to a kernel.
        unfit = func not in _ANY_LAYOUT or not args or not torch.is_grad_enabled()
        if unfit or in_checkpoint() or (func is torch.conv2d and _is_mostly_weight(*tensors[:2])):
            self.restore(tensors)
            return func(*args, **kwargs)
        if starts:
            args = (args[0].to(memory_format=torch.channels_last), *args[1:])
            self.was_used = True
        output = func(*args, **kwargs)
        if func is F.group_norm and _may_have_cancelled(output):
            self.restore(tensors)
            return func(*args, **kwargs)
        if output.dim() == 4 and all(output is not tensor for tensor in tensors):
            self._changed[id(output)] = output
        return output

    def hand_over(self, tensor: Tensor, successor: Tensor) -> None:
        if self._changed.pop(id(tensor), None) is not None:
            self._changed[id(successor)] = successor

    def restore_all(self) -> None:
        """For the tensors that the model or a hook has kept."""
        self.restore(list(self._changed.values()))

    def restore(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if self._changed.pop(id(tensor), None) is not None:
                tensor.data = tensor.data.contiguous()


def _may_have_cancelled(normalised: Tensor) -> bool:
    """In this layout torch takes a group's variance from its mean square."""
    saved = (getattr(normalised.grad_fn, f"_saved_result{number}", None) for number in (1, 2))
    means, inverse_deviations = saved
    if means is None or inverse_deviations is None:
        return True
    with torch.no_grad():
        return not (means * inverse_deviations).abs_().max().item() < _MOST_DEVIATIONS


def _is_mostly_weight(images: Tensor, weight: Tensor) -> bool:
    """Then torch's copies of the weight in this layout cost more than the layout saves."""
    return weight.numel() > 3 * images.numel() and weight.shape[2:].numel() > 1


def _is_plain(images: Tensor, weight: Tensor) -> bool:
    plain = images.is_cpu and images.dim() == 4
    return plain and images.is_contiguous() and weight.is_contiguous()
