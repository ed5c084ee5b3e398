"""What torch is recording of a call: an autograd graph, a traced one, or nothing."""

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from ..backends.autocast import is_autocast
from ..torch_private import in_dispatch_mode

_HALF = (torch.float16, torch.bfloat16)


def is_traced() -> bool:
    """Whether torch is recording operators, and so would not see a kernel called by address."""
    return torch.compiler.is_compiling() or in_dispatch_mode() or torch.jit.is_tracing()


def refuse_recording() -> None:
    """For a kernel with no operator around it, whose results a recorded graph would leave blank."""
    if torch.jit.is_tracing() or (in_dispatch_mode() and _is_in_make_fx()):
        raise RuntimeError(
            "torch.jit.trace and make_fx can record fastmine's losses and pairwise_distances, but "
            "not its searches, scores or similarity_loss; call those outside the traced function"
        )


def _is_in_make_fx() -> bool:
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # slow to import

    return get_proxy_mode() is not None


def needs_autograd(*inputs: Tensor | None) -> bool:
    """Whether a result must be tied to these tensors. Forward mode is sent there to be refused."""
    return any(
        (x.requires_grad and torch.is_grad_enabled()) or unpack_dual(x).tangent is not None
        for x in inputs
        if x is not None
    )


def asks_low_precision(rows: Tensor, refs: Tensor | None) -> bool:
    return (
        is_autocast(rows.device)
        or rows.dtype in _HALF
        or (refs is not None and refs.dtype in _HALF)
    )


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being captured, which replays no work of the host's."""
    if device.type != "cuda" or not torch.cuda.is_initialized():
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()
