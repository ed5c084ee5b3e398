"""What a model that is spread over several ranks needs of a step in chunks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def check_ranks(model: nn.Module, chunks: int, keep: float) -> None:
    if not _has_ranks():
        return
    for module in model.modules():
        if isinstance(module, DistributedDataParallel) and module.static_graph:
            raise ValueError(
                "DistributedDataParallel cannot accumulate gradients with static_graph=True. Leave "
                "it out, and pass find_unused_parameters=True if some parameters get no gradient"
            )
    for group, device in _groups_in_step(model).items():
        if keep < 1:
            raise ValueError(
                "keep must be 1 with FSDP or SyncBatchNorm, whose ranks run each chunk together"
            )
        counts = [torch.tensor([chunks], device=device) for _ in range(dist.get_world_size(group))]
        dist.all_gather(counts, counts[0].clone(), group)
        if len(set(found := torch.cat(counts).tolist())) > 1:
            raise ValueError(
                f"with FSDP or SyncBatchNorm the ranks run each chunk together, but they have "
                f"{found} chunks. Choose each rank's chunk_size so that they have equally many"
            )


def sharded_modules(model: nn.Module) -> list[Any]:
    if not _has_ranks():
        return []
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel  # slow to import

    if any(isinstance(module, FullyShardedDataParallel) for module in model.modules()):
        raise TypeError("FullyShardedDataParallel is not supported; use torch's fully_shard")
    return [module for module in model.modules() if isinstance(module, FSDPModule)]


def averaged_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Those of a `DistributedDataParallel` that have a gradient."""
    wrappers = [module for module in model.modules() if isinstance(module, DistributedDataParallel)]
    weights = [weight for wrapper in wrappers for weight in wrapper.parameters()]
    return [weight for weight in weights if weight.grad is not None]


def _has_ranks() -> bool:
    return dist.is_available() and dist.is_initialized()


def _groups_in_step(model: nn.Module) -> dict[Any, torch.device | str]:
    """The groups that exchange something in each run of the model, and the devices they use."""
    for module in sharded_modules(model):
        module.reshard()  # after an evaluation the root is still whole, and shows no mesh
    meshes = dict.fromkeys(w.device_mesh for w in model.parameters() if hasattr(w, "device_mesh"))
    groups = {group: mesh.device_type for mesh in meshes for group in mesh.get_all_groups()}
    layers = [m for m in model.modules() if isinstance(m, nn.SyncBatchNorm) and m.training]
    return {layer.process_group: next(model.parameters()).device for layer in layers} | groups
