"""Joins the results of a loop over chunks, without keeping them until the end."""

from collections.abc import Iterable

from torch import Tensor


def joined(parts: Iterable[Tensor], rows: int) -> Tensor:
    """`torch.cat` for parts with no graph, which have that many rows in all.

    A small part that is kept lies between the large temporaries that made it, and glibc may then
    never reuse their memory: a loop over chunks would take as much as the whole job at once.
    """
    whole, filled = None, 0
    for part in parts:
        if whole is None:
            whole = part.new_empty(rows, *part.shape[1:])
        if part.shape[1:] != whole.shape[1:]:
            shapes = tuple(whole.shape[1:]), tuple(part.shape[1:])
            raise ValueError("one chunk gave rows of shape {}, and another {}".format(*shapes))
        whole[filled : filled + len(part)] = part
        filled += len(part)
    assert whole is not None and filled == rows
    return whole
