"""Makes a weight whose classes are spread over the ranks, and keeps DDP away from it."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from .agreement import default_device
from .collectives import has_ranks, world_size


def own_classes(num_classes: int, group: Any) -> range:
    """As `torch.chunk` cuts them, and so `DTensor` too. The last ranks may get fewer, or none."""
    ranks = world_size(group)
    each, rank = -(-num_classes // ranks), dist.get_rank(group) if ranks > 1 else 0
    return range(min(rank * each, num_classes), min((rank + 1) * each, num_classes))


def new_weight(shape: tuple[int, ...], classes: range, group: Any, device: Any) -> nn.Parameter:
    """Random rows of about unit length, of which only this rank's are ever made.

    As a `DTensor`, it shows checkpoints that it and its optimiser's state differ between ranks.
    """
    is_alone = not has_ranks()
    device = default_device(group) if device is None and not is_alone else device
    rows = torch.empty(len(classes), *shape[1:], device=device)
    # Ranks that were seeded alike get different rows, and their generators stay alike.
    seed = int(torch.randint(2**62, (), device="cpu")) + classes.start
    rows.normal_(std=shape[-1] ** -0.5, generator=torch.Generator(rows.device).manual_seed(seed))
    if is_alone:
        return nn.Parameter(rows)
    group = dist.group.WORLD if group is None else group
    mesh = DeviceMesh.from_group(group, rows.device.type)
    return nn.Parameter(_sharded(rows, shape, mesh))


def _sharded(rows: Tensor, shape: tuple[int, ...], mesh: DeviceMesh) -> Tensor:
    from torch.distributed.tensor import DTensor, Shard  # slow to import

    whole = torch.empty(shape, device="meta")
    return DTensor.from_local(rows, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())


def _is_sharded(x: Any) -> bool:
    return hasattr(x, "device_mesh")


def _ranks_of(weight: Any) -> set[int]:
    return set(weight.device_mesh.mesh.tolist()) if _is_sharded(weight) else {dist.get_rank()}


def own_rows(weight: Any) -> Tensor:
    if not _is_sharded(weight):
        return weight
    if weight.device.type != (home := weight.device_mesh.device_type):
        raise RuntimeError(
            f"the class weights were made on {home} and cannot move to {weight.device}; "
            "give ShardedClassifierLoss its device when you make it"
        )
    return weight.to_local()


def fitted(loaded: Any, weight: Any, classes: range) -> Any:
    """What a `state_dict` holds, as this rank can load it: its own part of a whole weight."""
    if not _is_sharded(weight) or getattr(loaded, "shape", None) != weight.shape:
        return loaded  # torch says what is wrong, if anything is
    if not _is_sharded(loaded):
        rows = loaded.detach()[classes.start : classes.stop].to(weight.device, copy=True)
        return _sharded(rows, weight.shape, weight.device_mesh)
    if loaded.device_mesh.get_coordinate() != weight.device_mesh.get_coordinate():
        raise RuntimeError(
            "this state_dict holds another rank's classes, since torch.save keeps only those of "
            "the rank that calls it; save with torch.distributed.checkpoint"
        )
    return loaded


@functools.cache
def keep_from_ddp(kind: type[nn.Module]) -> None:
    """From now on, `DistributedDataParallel` leaves out the `weight` of any such module.

    It looks for such a list only on the outermost module, which is the user's. But it registers
    that module as its child before it copies or averages anything, and torch has a hook for that.
    """

    def on_registration(parent: nn.Module, _: str, child: nn.Module | None) -> None:
        if not isinstance(parent, DistributedDataParallel) or child is None:
            return
        if isinstance(child, kind):
            raise TypeError(
                f"{kind.__name__} needs no DistributedDataParallel, as each rank has its own "
                "classes; wrap only the network"
            )
        ranks = set(dist.get_process_group_ranks(parent.process_group))
        for name, module in child.named_modules(remove_duplicate=False):
            if isinstance(module, kind):
                if _ranks_of(module.weight) != ranks:
                    raise ValueError(
                        f"the classes of {name} must be spread over the ranks of the "
                        "DistributedDataParallel around it, or their copies would drift apart"
                    )
                parent.parameters_to_ignore.add(f"{name}.weight")

    register_module_module_registration_hook(on_registration)
