"""Every use of torch's private names. `python_tests/test_torch_private.py` tests each."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch._guards import CompileContext
from torch.utils import _python_dispatch
from torch.utils._pytree import register_pytree_node


def extension_path() -> str:
    """The shared library through which torch's C interface can be looked up."""
    if sys.platform == "win32":  # which does not search the libraries that one depends on
        return str(Path(torch.__file__).parent / "lib" / "torch_cpu.dll")
    return torch._C.__file__


def current_stream_handle(device_index: int) -> int:
    """`torch.cuda.current_stream(device_index).cuda_stream`, without building a `Stream`."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def in_dispatch_mode() -> bool:
    """Whether a `TorchDispatchMode`, such as fake tensors or `make_fx`, sees every operator."""
    return _python_dispatch.is_in_torch_dispatch_mode()


def saved_tensors_are_spent(upstream: torch.Tensor) -> bool:
    """Whether the running backward pass is the last, and the only one, to read what was saved."""
    return not (
        torch._C._functorch.is_legacy_batchedtensor(upstream)  # is_grads_batched=True
        or torch._C._autograd._get_current_graph_task_keep_graph()
        or torch._C._are_functorch_transforms_active()
    )


def func_transform_is_running() -> bool:
    return torch._C._are_functorch_transforms_active()


def outside_func_transforms() -> AbstractContextManager[Any]:
    """Tensors made in this block are plain ones, even while a `torch.func` transform runs."""
    return torch._C._DisableFuncTorch()


def compiler_is_at_work() -> bool:
    """Unlike `torch.compiler.is_compiling`, this holds in code that the compiler itself calls."""
    return CompileContext.try_get() is not None


def register_as_tuple(kind: type) -> None:
    """Lets torch's helpers look into a subclass of `tuple`, and rebuild it as a plain one."""
    register_pytree_node(kind, lambda value: (list(value), None), lambda items, _: tuple(items))


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


class EditsLoadedState:
    """Lets a class of modules change a `state_dict` before it is loaded, even by a parent."""

    def edit_loaded_state(self, state: dict[str, Any], prefix: str) -> None:
        raise NotImplementedError

    def _load_from_state_dict(self, state: Any, prefix: Any, *rest: Any, **more: Any) -> None:
        self.edit_loaded_state(state, prefix)
        super()._load_from_state_dict(state, prefix, *rest, **more)  # type: ignore[misc]


class TorchDispatchMode(_python_dispatch.TorchDispatchMode):
    """While it is entered, `__torch_dispatch__` is called for each ATen operator."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the caller turns the compiler off once, instead of at each operator

    def suspended(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Calls a function outside this mode, unless another mode has been entered since."""
        if _python_dispatch._get_current_dispatch_mode() is not self:
            return function(*args, **kwargs)
        _python_dispatch._pop_mode()
        try:
            return function(*args, **kwargs)
        finally:
            _python_dispatch._push_mode(self)


def named_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All the arguments of an operator's call, with the defaults of those that were left out."""
    defaults = {argument.name: argument.default_value for argument in operator._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def written_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    if not operator._schema.is_mutable:
        return []
    named = named_arguments(operator, args, kwargs)
    return [named[argument.name] for argument in operator._schema.arguments if argument.is_write]


def version_of(tensor: torch.Tensor) -> int:
    """Counts the changes in place to a tensor's memory."""
    return tensor._version


def in_autograd_function() -> bool:
    """Whether the `forward` of an `autograd.Function` is running, which turns off forward mode."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def next_node_number() -> int:
    """Autograd numbers the nodes that a thread makes, in order."""
    return torch.autograd._get_sequence_nr()


def number_of_node(node: Any) -> int:
    return node._sequence_nr()


def _hook_tables(tensor: torch.Tensor) -> list[Any]:
    return [
        table for table in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks) if table
    ]


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    """Other than those that FSDP puts on a parameter that its module returns."""
    homes = (getattr(hook, "__module__", "") for t in _hook_tables(tensor) for hook in t.values())
    return any(not str(home).startswith("torch.distributed.fsdp") for home in homes)


@contextmanager
def without_tensor_hooks(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Suspends those of `register_hook` and `register_post_accumulate_grad_hook`."""
    tables = [table for tensor in tensors for table in _hook_tables(tensor)]
    copies = [dict(table) for table in tables]
    for table in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in zip(tables, copies, strict=True):
            table.update(hooks)


@contextmanager
def as_one_forward_pass(model: nn.Module) -> Iterator[Callable[[Any], Any]]:
    """Each `DistributedDataParallel` in `model` takes all its calls in this block for one.

    Pass the root of the backward pass through the function that this gives. The public `no_sync`
    will not do: its last call would have to use every parameter, even one that only the loss uses.
    """
    wrappers = [m for m in model.modules() if isinstance(m, nn.parallel.DistributedDataParallel)]

    def finish(output: Any) -> Any:
        for wrapper in wrappers:
            output = type(wrapper)._post_forward(wrapper, output)
        return output

    for wrapper in wrappers:
        wrapper._pre_forward(None)
    for wrapper in wrappers:
        vars(wrapper).update(_pre_forward=MethodType(_moved, wrapper), _post_forward=_unchanged)
    try:
        yield finish
    finally:
        for wrapper in wrappers:
            del wrapper._pre_forward, wrapper._post_forward


def _moved(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not wrapper.device_ids:
        return args, kwargs
    device = torch.device(wrapper.device_type, wrapper.device_ids[0])
    return torch.distributed.utils._recursive_to((args, kwargs), device, False)[0]


def _unchanged(output: Any) -> Any:
    return output
