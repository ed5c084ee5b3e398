"""Makes a weight whose classes are spread over the ranks, and keeps DDP away from it."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from .agreement import default_device
from .collectives import world_size


def own_classes(num_classes: int, group: Any) -> range:
    """As `torch.chunk` cuts them, and so `DTensor` too. The last ranks may get fewer, or none."""
    ranks = world_size(group)
    each, rank = -(-num_classes // ranks), dist.get_rank(group) if ranks > 1 else 0
    return range(min(rank * each, num_classes), min((rank + 1) * each, num_classes))


def new_weight(shape: tuple[int, ...], classes: range, group: Any, device: Any) -> nn.Parameter:
    """Random rows of about unit length, of which only this rank's are ever made.

    As a `DTensor`, it shows checkpoints that it and its optimiser's state differ between ranks.
    """
    is_alone = world_size(group) == 1
    device = default_device(group) if device is None and not is_alone else device
    rows = torch.empty(len(classes), *shape[1:], device=device)
    # Ranks that were seeded alike get different rows, and their generators stay alike.
    seed = int(torch.randint(2**62, (), device="cpu")) + classes.start
    rows.normal_(std=shape[-1] ** -0.5, generator=torch.Generator(rows.device).manual_seed(seed))
    if is_alone:
        return nn.Parameter(rows)
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard  # slow to import

    mesh = DeviceMesh.from_group(dist.group.WORLD if group is None else group, rows.device.type)
    whole = torch.empty(shape, device="meta")
    weight = DTensor.from_local(rows, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())
    return nn.Parameter(weight)


def own_rows(weight: Any) -> Tensor:
    if not hasattr(weight, "to_local"):
        return weight
    if weight.device.type != (home := weight.device_mesh.device_type):
        raise RuntimeError(
            f"the class weights were made on {home} and cannot move to {weight.device}; "
            "give ShardedClassifierLoss its device when you make it"
        )
    return weight.to_local()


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
        modules = child.named_modules(remove_duplicate=False)
        parent.parameters_to_ignore.update(f"{n}.weight" for n, m in modules if isinstance(m, kind))

    register_module_module_registration_hook(on_registration)
