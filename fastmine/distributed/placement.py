"""Which classes a rank holds, and how a `state_dict` says so."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from .agreement import default_device
from .collectives import has_ranks, world_size


def own_classes(num_classes: int, group: Any) -> range:
    """As `torch.chunk` cuts them, and so `DTensor` too. The last ranks may get fewer, or none."""
    ranks = world_size(group)
    each, rank = -(-num_classes // ranks), dist.get_rank(group) if ranks > 1 else 0
    return range(min(rank * each, num_classes), min((rank + 1) * each, num_classes))


def new_weight(shape: tuple[int, ...], classes: range, group: Any, device: Any) -> nn.Parameter:
    """A random row of this shape and of about unit length, for each of this rank's classes."""
    device = default_device(group) if device is None and has_ranks() else device
    rows = torch.empty(len(classes), *shape, device=device)
    # Ranks that were seeded alike get different rows, and their generators stay alike.
    seed = int(torch.randint(2**62, (), device="cpu")) + classes.start
    rows.normal_(std=shape[-1] ** -0.5, generator=torch.Generator(rows.device).manual_seed(seed))
    return nn.Parameter(rows)


def mesh_of(group: Any, device: torch.device) -> DeviceMesh | None:
    if world_size(group) == 1:
        return None
    group = dist.group.WORLD if group is None else group
    return DeviceMesh.from_group(group, device.type)


class Placement(NamedTuple):
    classes: range
    num_classes: int
    mesh: DeviceMesh | None  # None for a lone rank

    def saved(self, rows: Tensor) -> Tensor:
        """As a `DTensor`, since checkpoints take a plain tensor to be the same on every rank."""
        if self.mesh is None:
            return rows
        from torch.distributed.tensor import DTensor, Shard  # slow to import

        mesh: Any = self.mesh
        if mesh.device_type != rows.device.type:
            mesh = mesh_of(mesh.get_group(), rows.device)
        whole = torch.empty(self.num_classes, *rows.shape[1:], device="meta")
        return DTensor.from_local(rows, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())

    def loaded(self, found: Any) -> Any:
        """This rank's rows of all classes' or of what was `saved`. Anything else stays as it is."""
        if hasattr(found, "device_mesh"):
            theirs, ours = (_position(mesh) for mesh in (found.device_mesh, self.mesh))
            if theirs != ours or len(found) != self.num_classes:
                raise RuntimeError(
                    f"this state_dict holds {theirs} of {len(found)} classes, but this rank has "
                    f"{ours} of {self.num_classes}. torch.save keeps only the part of the rank "
                    "that calls it; save with torch.distributed.checkpoint"
                )
            return found.to_local()
        is_whole = isinstance(found, Tensor) and found.shape[:1] == (self.num_classes,)
        if is_whole and len(self.classes) < self.num_classes:
            return found[self.classes.start : self.classes.stop].clone()
        return found


def _position(mesh: Any) -> str:
    return "all" if mesh is None else f"part {mesh.get_coordinate()[0] + 1}/{mesh.size()}"
