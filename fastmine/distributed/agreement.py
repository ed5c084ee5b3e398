"""The first exchange of a step, and the only one that the host waits for.

Each rank says how many rows it has, and whether its batch is good. So a bad batch on one rank
raises an error on all of them, where the others would otherwise wait for it.
"""

import zlib
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..backends.protocol import Batch, Rule
from ..ops.guards import guard_indices
from ..ops.prepare import prepare
from .collectives import Shares, stack_ranks, world_size

Form = dict[str, Any]  # by name, what must be the same on every rank


class Sides(NamedTuple):
    rows: Shares
    keys: Shares


class _Header(NamedTuple):
    rows: Any
    keys: Any
    form: Any  # a checksum
    failed: Any


def default_device(group: Any) -> torch.device:
    """Where the group's tensors usually lie."""
    found = torch.accelerator.current_accelerator(check_available=True)
    if found is None or found.type == "mps" or dist.get_backend(group) == "gloo":
        return torch.device("cpu")
    return torch.device(found.type, torch.accelerator.current_device_index())


def has_gradient(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled()


class Agreement:
    """An error that leaves this block before `reach` has spoken is told to the other ranks."""

    def __init__(self, group: Any, embeddings: Any) -> None:
        self._group, self._embeddings, self._has_spoken = group, embeddings, False

    def __enter__(self) -> "Agreement":
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if isinstance(error, Exception) and not self._has_spoken and world_size(self._group) > 1:
            self._exchange(_Header(0, 0, 0, failed=True))
            self._gather_objects(f"{kind.__name__}: {error}")

    def reach(self, batch: Batch, rule: Rule, form: Form, keys: int = 0) -> Sides:
        """Checks the values in this rank's batch, and that the ranks' batches fit together."""
        rows = batch.rows
        # Only the labels and indices are wanted, so the rows are not copied.
        indices = prepare(batch._replace(rows=rows.detach()[:0], refs=None), rows.device)
        _, clamped = guard_indices(indices._replace(rows=rows, refs=batch.refs), rule)
        form = {
            "embedding width": rows.shape[1],
            "dtype": rows.dtype,
            "requires_grad": has_gradient(rows),
        } | form
        checksum = zlib.crc32(repr(form).encode())
        headers = self._exchange(_Header(len(rows), keys, checksum, failed=False), clamped)
        if any(headers.failed):
            # On an accelerator, this is the first that a rank learns of its own wrong index.
            causes = self._gather_objects("IndexError: a label or an index is out of range")
            culprit = headers.failed.index(True)
            raise RuntimeError(f"rank {culprit} cannot compute its loss. {causes[culprit]}")
        if len(set(headers.form)) > 1:
            forms = self._gather_objects(form)
            for name in form:
                if len(set(values := [other.get(name) for other in forms])) > 1:
                    raise ValueError(f"the ranks must agree in {name}, but have {values}")
        return Sides(Shares(headers.rows, self._group), Shares(headers.keys, self._group))

    def _exchange(self, own: _Header, failed: Tensor | None = None) -> _Header:
        """Returns a list in each field."""
        self._has_spoken, rows = True, self._embeddings
        if world_size(self._group) == 1 and failed is None:
            return _Header(*([x] for x in own))
        device = rows.device if isinstance(rows, Tensor) else default_device(self._group)
        header = torch.tensor(own, dtype=torch.int64, device="cpu").to(device, non_blocking=True)
        if failed is not None:
            header[_Header._fields.index("failed")].copy_(failed)
        return _Header(*stack_ranks(header, self._group).T.tolist())

    def _gather_objects(self, own: Any) -> list[Any]:
        every = [own] * world_size(self._group)
        if len(every) > 1:
            dist.all_gather_object(every, own, self._group)
        return every
