"""Runs a plain stack of image layers channels-last, which is much faster on a CPU.

Other models keep their layout: their own code may call `view`, which depends on it.
"""

from typing import Any

import torch
from torch import Tensor, nn

_ANY_LAYOUT = {
    layer.forward
    for layer in (
        *(nn.Sequential, nn.Identity, nn.Conv2d, nn.BatchNorm2d),
        *(nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d),
        *(nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Tanh),
    )
}


def in_fastest_layout(model: nn.Module, inputs: Any) -> Any:
    if type(inputs) is not Tensor or inputs.dim() != 4 or not inputs.is_cpu:
        return inputs
    for layer in model.modules():
        if layer._forward_hooks or layer._forward_pre_hooks:
            break
        if type(layer) is nn.Flatten and (layer.start_dim, layer.end_dim) == (1, -1):
            return inputs.to(memory_format=torch.channels_last)  # no later layer can tell
        if getattr(layer.forward, "__func__", None) not in _ANY_LAYOUT:
            break
    return inputs
