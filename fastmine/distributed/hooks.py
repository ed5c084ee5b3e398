"""Tells torch's training tools that a head's `weight` differs between ranks.

They take any plain parameter to be a copy. `DistributedDataParallel` would average it, a checkpoint
would keep one rank's optimiser state, and clipping would scale each rank's network differently.
"""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from .collectives import stack_ranks

# Every head, with the hook on its weight's gradient.
_heads: weakref.WeakKeyDictionary[Any, RemovableHandle | None] = weakref.WeakKeyDictionary()
_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def watch(head: Any) -> None:
    """Call it again at each step, since the weight may have been replaced or unfrozen."""
    _register_global_hooks()
    if (old := _heads.get(head)) is not None:
        old.remove()
    _heads[head], weight = None, head.weight
    if head.placement.mesh is not None and weight.requires_grad and weight.is_leaf:
        mark = functools.partial(_mark_gradient, head.group)
        _heads[head] = weight.register_post_accumulate_grad_hook(mark)


@functools.cache
def _register_global_hooks() -> None:
    register_module_module_registration_hook(_keep_from_ddp)
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_step))


def _keep_from_ddp(parent: nn.Module, _: str, child: nn.Module | None) -> None:
    """DDP looks for a list of ignored parameters only on the outermost module, the user's.

    But it registers that module as its child before it copies or averages anything.
    """
    if not isinstance(parent, DistributedDataParallel) or child is None:
        return
    if child in _heads:
        raise TypeError(
            "ShardedClassifierLoss needs no DistributedDataParallel, as each rank has its own "
            "classes; wrap only the network"
        )
    ranks = set(dist.get_process_group_ranks(parent.process_group))
    for name, module in child.named_modules(remove_duplicate=False):
        if module in _heads:
            mesh = module.placement.mesh
            if ranks != ({dist.get_rank()} if mesh is None else set(mesh.mesh.tolist())):
                raise ValueError(
                    f"the classes of {name} must be spread over the ranks of the "
                    "DistributedDataParallel around it, or their copies would drift apart"
                )
            parent.parameters_to_ignore.add(f"{name}.weight")


class ShardGradient(Tensor):
    """This rank's rows. Only the norm that `clip_grad_norm_` takes is that of all ranks' rows."""

    group: Any

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.linalg.vector_norm and len(args) == 2 and not kwargs:
            grad, order = args
            own = func(grad.detach(), order) if grad.numel() else grad.new_zeros(())
            return func(stack_ranks(own, grad.group), order)
        # A parameter's results are plain tensors.
        return nn.Parameter.__torch_function__(func, types, args, kwargs or {})

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)


def _mark_gradient(group: Any, weight: Any) -> None:
    # `as_subclass` would make it a view, which some optimisers' `detach_` refuses.
    weight.grad.__class__, weight.grad.group = ShardGradient, group


def _sharded_heads(optimizer: Optimizer) -> Iterator[tuple[int, Any]]:
    """Those whose weight it trains, each with that weight's place among its parameters."""
    heads = {id(head.weight): head for head in _heads if head.placement.mesh is not None}
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    for place, weight in enumerate(weights if heads else ()):
        if id(weight) in heads:
            yield place, heads[id(weight)]


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    """The first that can be known of an optimiser. `get_state_dict` steps one with no state."""
    if optimizer in _optimizers or not any(_sharded_heads(optimizer)):
        return
    if type(optimizer).__name__ == "ZeroRedundancyOptimizer":
        raise TypeError(
            "ZeroRedundancyOptimizer would copy one rank's classes to all; give "
            "ShardedClassifierLoss an ordinary optimiser, whose state is already spread"
        )
    _after_load(optimizer)
    optimizer.register_load_state_dict_post_hook(_after_load)
    optimizer.register_state_dict_post_hook(_after_save)
    _optimizers.add(optimizer)


def _after_load(optimizer: Optimizer) -> None:
    for _, head in _sharded_heads(optimizer):
        state = optimizer.state.get(head.weight, {})
        state.update({name: head.placement.loaded(value) for name, value in state.items()})


def _after_save(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    for place, head in _sharded_heads(optimizer):
        if (key := keys[place]) not in saved["state"]:
            continue
        state = saved["state"][key] = dict(saved["state"][key])  # it was the optimiser's own
        for name, value in state.items():
            if not isinstance(value, Tensor) or value.dim() == 0:
                continue
            if value.shape != head.weight.shape:
                raise RuntimeError(
                    f"{type(optimizer).__name__}'s {name!r} differs between ranks but has no value "
                    "for each class weight, so it cannot be saved; give ShardedClassifierLoss an "
                    "optimiser such as SGD or Adam"
                )
            state[name] = head.placement.saved(value)
