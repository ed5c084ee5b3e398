"""Intercepts a model's torch functions, to put a gradient hook wherever parameters meet samples.

Layers are recognised by the torch function that they call, so subclasses and functional code work.
"""

import functools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...torch_private import in_autograd_function, version_of
from ..nested import leaves, map_leaves
from .attention import dot_product_attention
from .fused_layers import FUSED_LAYERS
from .grad_hooks import GradHooks, in_checkpoint
from .layers import LAYERS, Layer
from .owners import SHARED, Mark, Mixed, Rows, rows_of
from .propagation import Call, broadcast, leading, marks_after, tensors_in
from .tracker import Tracker


def _spellings(names: str) -> set[Any]:
    """These as functions, methods, in-place methods and Python operators."""
    forms = ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")
    spellings = [form.format(name) for name in names.split() for form in forms]
    return {getattr(owner, name, None) for owner in (torch, Tensor) for name in spellings} - {None}


_ELEMENTWISE = _spellings(
    "add sub subtract mul multiply div divide truediv pow addcmul addcdiv lerp maximum minimum "
    "where copy"
)
_ON_MATRICES = _spellings("matmul bmm baddbmm") | {F.scaled_dot_product_attention}
_CONCATENATIONS = _spellings("cat concat concatenate")
_JOINING = _ELEMENTWISE | _ON_MATRICES | _CONCATENATIONS | {torch.stack}
_EXPANSIONS = _spellings("expand expand_as broadcast_to")
_COPIES = _spellings("contiguous clone")
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_NUMBERS = "Python numbers, as from tolist() or item()"
_READERS: dict[Any, str] = {Tensor.numpy: "NumPy", Tensor.__array__: "NumPy"} | dict.fromkeys(
    [Tensor.tolist, Tensor.item, Tensor.__float__, Tensor.__int__], _NUMBERS
)
_LENDING = {Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr}
_FROM_LISTS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
_IN_CHECKPOINT = "runs inside a checkpoint. Turn checkpointing off for this call"


class Interceptor(TorchFunctionMode):
    def __init__(self, tracker: Tracker, hooks: GradHooks) -> None:
        super().__init__()
        self._tracker, self._hooks = tracker, hooks
        # For shared tensors: the tensor, its version, and the layer or smaller tensor it came from.
        self._origins: dict[int, tuple[Tensor, int, Layer | Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, tracker = kwargs or {}, self._tracker
        if in_autograd_function():
            self._hooks.refuse_hidden_use(tensors_in((*args, *kwargs.values())), func)
        if tracker.samples == 1:  # no hooks are needed, as the whole gradient is this sample's
            return func(*args, **kwargs)
        if func in LAYERS:
            return tracker.suspended(self._layer, tracker.call(func, args, kwargs))
        if func in FUSED_LAYERS:
            return tracker.suspended(self._fused_layer, tracker.call(func, args, kwargs))
        if func in _JOINING:
            args, kwargs = tracker.suspended(self._hook_shared, tracker.call(func, args, kwargs))
        if func is F.scaled_dot_product_attention:  # each device has its own operators for it
            output = tracker.suspended(dot_product_attention, *args, **kwargs)
            call = tracker.call(func, args, kwargs)
            tracker.set(output, *marks_after(call, [output], broadcast(2)))
            return output
        if func in _FROM_LISTS:  # these read any tensors in a list as numbers
            for tensor in tensors_in(leaves([arg for arg in args if type(arg) in (list, tuple)])):
                tracker.note_read(tensor, _NUMBERS)
        output = func(*args, **kwargs)
        if func in _EXPANSIONS and args and tracker.get(args[0]) is SHARED:
            self._remember(output, args[0].clone())
        elif func in _COPIES and args and (origin := self._origin(args[0])) is not None:
            self._remember(output, origin)
        elif func == _SET_DATA:
            tracker.set(args[0], tracker.get(args[1]))
        elif func in _LENDING:
            tracker.note_lent(args[0])
        if func in _READERS:
            tracker.note_read(args[0], _READERS[func])
        return output

    def _remember(self, tensor: Tensor, origin: Layer | Tensor) -> None:
        if tensor.requires_grad:
            self._origins[id(tensor)] = tensor, version_of(tensor), origin

    def _origin(self, tensor: Tensor) -> Layer | Tensor | None:
        _, version, origin = self._origins.get(id(tensor), (None, None, None))
        return origin if origin is not None and version == version_of(tensor) else None

    def _layer(self, call: Call) -> Tensor:
        layer = LAYERS[call.func](*call.args, **call.kwargs)
        output, inputs = call.func(*call.args, **call.kwargs), layer.inputs
        of_input, weights = call.mark(inputs), list(call.tensors)
        del weights[[tensor is inputs for tensor in weights].index(True)]
        if any(isinstance(call.mark(weight), (np.ndarray, Mixed)) for weight in weights):
            mark: Mark = call.mixed()  # the samples have made the weights
        else:
            ordered = call._replace(tensors=[inputs, *weights])
            (mark,) = marks_after(ordered, [output], leading(lambda _: layer.leading_axes))
        rows = Rows(0) if not inputs.numel() else None  # with no rows, no sample has a share
        if isinstance(mark, np.ndarray) and layer.leading_axes:
            rows = rows_of(mark, output.shape, self._tracker.samples)
        if output.is_complex():
            self._hooks.note_obstacle(weights, "works on complex numbers. Use a real layer")
        elif rows is not None:
            output = self._hooks.on_layer(output, layer, rows, call.tensors)
        else:
            self._hooks.note_obstacle(weights, _why_no_rows(mark))
            if of_input is None and mark is SHARED:
                self._remember(output, layer)
        self._tracker.set(output, mark)
        return output

    def _fused_layer(self, call: Call) -> Any:
        layer, samples = FUSED_LAYERS[call.func](call), self._tracker.samples
        found: list[Mark] = [call.mark(tensor) for tensor, _ in layer.inputs]
        mark: Mark = next((mark for mark in found if isinstance(mark, Mixed)), None)
        layouts = set()
        for (tensor, axis), owners in zip(layer.inputs, found, strict=True):
            if isinstance(owners, np.ndarray):
                rows = rows_of(owners, tensor.shape, samples, max(axis, 0))
                layouts.add(rows._replace(axis=0) if rows and rows.axis == axis else None)
        if mark is None and None in layouts:
            mark = Mixed("a layer that expects them on another axis (see its batch_first)")
        elif mark is None and len(layouts) != 1:
            mark = call.mixed() if layouts else SHARED
        rows = layouts.pop() if mark is None else None
        obstacle = layer.obstacle or (_IN_CHECKPOINT if in_checkpoint() else None)
        if rows is None or obstacle or not any(tensor.requires_grad for tensor in call.tensors):
            self._hooks.note_obstacle(call.tensors, obstacle or _why_no_rows(mark))
            output = call.func(*call.args, **call.kwargs)
        else:
            hooked = {  # learned queries and first states
                id(tensor): self._hooked(tensor, rows._replace(axis=axis), tensor.shape)
                for tensor, axis in layer.inputs
                if call.mark(tensor) is SHARED and tensor.requires_grad
            }
            args = map_leaves(lambda leaf: hooked.get(id(leaf), leaf), call.args)
            output = layer.run(functools.partial(self._linear, rows), *args, **call.kwargs)
        for tensor, place in zip(tensors_in([output]), layer.output_axes, strict=False):
            if rows is None or place is None:
                self._tracker.set(tensor, mark or call.mark(call.args[0]))
            else:
                self._tracker.set(
                    tensor, rows._replace(axis=place).as_owners(tensor.dim(), samples)
                )
        return output

    def _linear(self, rows: Rows, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        arguments = x, weight, bias
        layer = LAYERS[F.linear](*arguments)
        return self._hooks.on_layer(F.linear(*arguments), layer, rows, tensors_in(arguments))

    def _hook_shared(self, call: Call) -> tuple[Any, Any]:
        """The call's arguments, with hooks on those that were made from parameters alone."""
        shared = [t for t in call.tensors if call.mark(t) is SHARED and t.requires_grad]
        name = call.func.__name__
        if name.startswith("__i") or (name.endswith("_") and not name.endswith("__")):
            shared = [t for t in shared if t is not call.args[0]]  # it is changed in place
        if not shared or not torch.is_grad_enabled():
            return call.args, call.kwargs
        axes, found = max(tensor.dim() for tensor in call.tensors), {}
        for tensor in call.tensors:
            if isinstance(owners := call.mark(tensor), np.ndarray):
                shape = (1,) * (axes - tensor.dim()) + tensor.shape
                owners = owners.reshape((1,) * (axes - tensor.dim()) + owners.shape)
                found[rows_of(owners, shape, self._tracker.samples)] = tensor, shape
        if len(found) != 1 or (rows := next(iter(found))) is None:
            return call.args, call.kwargs
        if not _keeps_axis(call, rows.axis, axes):
            return call.args, call.kwargs
        if in_checkpoint():  # its second run would save tensors of other shapes than the first
            self._hooks.note_obstacle(shared, _IN_CHECKPOINT)
            return call.args, call.kwargs
        (owned, shape), hooked = found[rows], {}
        for tensor in shared:
            lengths = [1] * (axes - tensor.dim()) + list(tensor.shape)
            if lengths[rows.axis] in (1, shape[rows.axis]) and tensor.numel():
                lengths[rows.axis] = shape[rows.axis]
                # A tensor without axes takes on the others' precision and device.
                dtype = torch.result_type(tensor, owned)
                source = tensor if tensor.dim() else tensor.to(owned.device, dtype)
                hooked[id(tensor)] = self._hooked(source, rows, lengths)
        return map_leaves(lambda leaf: hooked.get(id(leaf), leaf), (call.args, call.kwargs))

    def _hooked(self, shared: Tensor, rows: Rows, shape: Any) -> Tensor:
        """`shared` expanded to `shape`, of which each slice is about to join one sample's row."""
        origin, copies = self._origin(shared), shared.expand(shape)
        one_slice = [1 if axis == rows.axis else length for axis, length in enumerate(shape)]
        if isinstance(origin, Layer) and shared.shape == copies.shape:
            if rows.axis < origin.leading_axes:
                inputs = [weight for weight, _ in origin.makers if weight is not None]
                hooked = self._hooks.on_layer(copies, origin, rows, inputs)
                self._tracker.set(hooked, rows.as_owners(len(shape), self._tracker.samples))
                return hooked
        elif isinstance(origin, Tensor):
            axis = rows.axis - len(shape)
            if origin.dim() < -axis or origin.shape[axis] == 1:  # all the slices are the same
                shared = origin.expand(one_slice)
        hooked = self._hooks.on_shared(copies, shared, rows)
        self._tracker.set(hooked, rows.as_owners(len(shape), self._tracker.samples))
        return hooked


def _keeps_axis(call: Call, axis: int, axes: int) -> bool:
    """Whether slice i of each argument goes into slice i of the result, and into no other."""
    if call.func in _CONCATENATIONS:
        dim = (
            call.args[1] if len(call.args) > 1 else call.kwargs.get("dim", call.kwargs.get("axis"))
        )
        return axis != (dim or 0) % axes
    if call.func in _ON_MATRICES:
        return axis < axes - 2 and all(tensor.dim() > 1 for tensor in call.tensors)
    return True


def _why_no_rows(mark: Mark) -> str:
    if isinstance(mark, Mixed):
        return (
            f"is given rows that may each come from several samples, through {mark.cause}. Move "
            "that step out of the model, or write it with operators that keep the samples apart"
        )
    if isinstance(mark, np.ndarray):
        return (
            "is given an input in which no leading axis has one sample's rows in each slice. "
            "Flatten the samples' axes into one, and leave out rows that belong to no sample"
        )
    return (
        "is given an input that does not follow the samples, and its output is not simply "
        "broadcast over them. Pass the samples' data as tensors in `inputs`"
    )
