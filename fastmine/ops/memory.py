"""Kernels read tensors by address, so a tensor's values must really be there."""

from torch import Tensor


def has_memory(tensor: Tensor) -> bool:
    # A slice of a tensor with no memory has its offset for an address.
    return tensor.data_ptr() > tensor.storage_offset() * tensor.itemsize and not tensor.is_neg()


def readable(tensor: Tensor) -> Tensor:
    """The tensor's values in real memory, with any strides."""
    if has_memory(tensor) or not tensor.numel():
        return tensor
    # Lazy negations, autograd's lazy zeros and pending collectives are written out by a copy.
    tensor = tensor.clone()
    if not has_memory(tensor):
        raise TypeError(
            f"a {type(tensor).__name__} of shape {tuple(tensor.shape)} has no memory of its "
            "own; pass a plain tensor (from a DTensor, full_tensor() or to_local())"
        )
    return tensor


def plain(tensor: Tensor) -> Tensor:
    """The tensor's values as one run of real memory, on a device that kernels can read."""
    if not (tensor.is_cpu or tensor.is_cuda):
        return tensor.contiguous()
    return (tensor if has_memory(tensor) else readable(tensor)).contiguous()
