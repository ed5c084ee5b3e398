"""For each ATen operator, the owners of its result from those of its arguments.

A rule for arithmetic says which axes of each argument become which axes of the result; entries are
joined along all the others. An operator that only moves entries is applied to the owners
themselves. An operator with no rule is taken to join everything that it is given.
"""

import functools
import traceback
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...torch_private import named_arguments
from .owners import (
    NOBODY,
    SHARED,
    Mark,
    Mixed,
    Owners,
    SeveralOwners,
    compact,
    merged,
    pooled,
    read_from_memory,
    reshaped,
    same,
    varying_axes,
)

_MASKS = (torch.bool, torch.uint8)
KeptAxes = dict[int, int]  # from an argument's axis to the result's


class Call(NamedTuple):
    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: list[Tensor]  # the arguments that are read, in order
    marks: dict[int, Mark]  # by the tensors' ids

    def mark(self, tensor: Any) -> Mark:
        return self.marks.get(id(tensor))

    def mixed(self) -> Mixed:
        """Names this call and the line of the model's code that made it."""
        name = self.func.__name__.partition(".")[0].strip("_")
        for frame, line in traceback.walk_stack(None):
            if frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "fastmine"):
                return Mixed(f"{name} ({frame.f_code.co_filename}, line {line})")
        return Mixed(name)


Rule = Callable[[Call, list[Tensor]], list[Mark]]


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """An operator's arguments and results hold tensors directly, or in flat lists."""
    groups = (value if isinstance(value, (list, tuple)) else (value,) for value in values)
    return [item for group in groups for item in group if isinstance(item, Tensor)]


def marks_after(call: Call, outputs: list[Tensor], rule: Rule) -> list[Mark]:
    marks = call.marks.values()
    if rule is _constant:
        return _constant(call, outputs)
    if not any(isinstance(mark, np.ndarray) for mark in marks):
        mixed = (mark for mark in marks if isinstance(mark, Mixed))
        return [next(mixed, SHARED if SHARED in marks else None)] * len(outputs)
    if not any(output.numel() for output in outputs):
        return [SHARED] * len(outputs)
    try:
        return rule(call, outputs)
    except SeveralOwners:
        return [call.mixed()] * len(outputs)


def arithmetic(kept_axes: Callable[[Call, Tensor], list[KeptAxes]]) -> Rule:
    """A rule from a function that lists the kept axes of the first few of `call.tensors`."""
    return lambda call, outputs: [_combined(call, kept_axes(call, out), out) for out in outputs]


def _combined(call: Call, kept_axes: list[KeptAxes], output: Tensor) -> Mark:
    result, mixtures, shape = None, [], output.shape
    for number, tensor in enumerate(call.tensors):
        kept = kept_axes[number] if number < len(kept_axes) else {}
        mark = call.mark(tensor)
        if isinstance(mark, Mixed):
            mixtures.append((mark, tensor, kept))
        elif isinstance(mark, np.ndarray):
            lengths, joined = [1] * len(shape), []
            for axis in varying_axes(mark):
                if axis in kept and shape[kept[axis] : kept[axis] + 1] == (mark.shape[axis],):
                    lengths[kept[axis]] = mark.shape[axis]
                else:
                    joined.append(axis)
            owners = pooled(mark, joined).reshape(lengths)
            owners = compact(owners) if joined else owners
            result = owners if result is None else merged(result, owners)
    for mixture, tensor, kept in mixtures:
        # Rows stay their samples' own when all of them meet the same mixture, such as the batch's
        # mean, or when the mixture is only a mask. A mixture for each row could hide a moved row.
        if result is None:
            return mixture
        steps = tensor.stride() if tensor.layout is torch.strided else tensor.shape
        differs = {to for axis, to in kept.items() if tensor.shape[axis] > 1 and steps[axis]}
        if tensor.dtype is not torch.bool and differs.intersection(varying_axes(result)):
            return mixture
    return result


def _aligned(tensor: Tensor, output: Tensor, joined: int = 0) -> KeptAxes:
    """As broadcasting aligns them, without the last `joined` axes."""
    return {axis: axis + output.dim() - tensor.dim() for axis in range(tensor.dim() - joined)}


def broadcast(joined: int) -> Rule:
    return arithmetic(lambda call, out: [_aligned(t, out, joined) for t in call.tensors])


def leading(count: Callable[[Tensor], int], operands: int = 1) -> Rule:
    """The first operands keep their first `count(operand)` axes, as a batch of images does."""
    return arithmetic(
        lambda call, _: [{axis: axis for axis in range(count(t))} for t in call.tensors[:operands]]
    )


def _all_but_last(joined: int) -> Rule:
    return leading(lambda tensor: tensor.dim() - joined)


def _layer_norm(call: Call, outputs: list[Tensor]) -> list[Mark]:
    return _all_but_last(len(call.args[1]))(call, outputs)


def _constant(call: Call, outputs: list[Tensor]) -> list[Mark]:
    return [None] * len(outputs)


_broadcast = broadcast(0)


def _pointwise(call: Call, outputs: list[Tensor]) -> list[Mark]:
    first, *others = (mark for mark in call.marks.values() if mark is not None)
    whole = isinstance(first, np.ndarray) and first.ndim == outputs[0].dim()
    if whole and all(same(first, other) for other in others):
        return [first] * len(outputs)
    return _broadcast(call, outputs)


def _copy(call: Call, outputs: list[Tensor]) -> list[Mark]:
    overwrites = isinstance(call.mark(call.args[1]), (np.ndarray, Mixed))
    return _broadcast(call._replace(tensors=call.tensors[int(overwrites) :]), outputs)


def _dims(call: Call) -> list[int]:
    """The axes of the first argument that `dim` or `dims` names; all of them if it names none."""
    named, axes = named_arguments(call.func, call.args, call.kwargs), call.tensors[0].dim()
    dims = named.get("dim", named.get("dims"))
    return [
        dim % max(axes, 1) for dim in ([dims] if isinstance(dims, int) else dims or range(axes))
    ]


@arithmetic
def _along_dims(call: Call, output: Tensor) -> list[KeptAxes]:
    dims, axes = _dims(call), call.tensors[0].dim()
    kept = [axis for axis in range(axes) if axis not in dims]
    places = kept if output.dim() == axes else range(len(kept))
    return [dict(zip(kept, places, strict=True)) if t.dim() == axes else {} for t in call.tensors]


@arithmetic
def _matrix_product(call: Call, output: Tensor) -> list[KeptAxes]:
    *added, left, right = call.tensors
    of_right = {axis: axis for axis in range(right.dim()) if axis != max(right.dim() - 2, 0)}
    of_left = {axis: axis for axis in range(left.dim() - 1)}
    return [*(_aligned(tensor, output) for tensor in added), of_left, of_right]


@arithmetic
def _distances(call: Call, output: Tensor) -> list[KeptAxes]:
    left, right = call.tensors
    of_right = _aligned(right, output, 2) | {right.dim() - 2: output.dim() - 1}
    return [_aligned(left, output, 1), of_right]


def _reshape(call: Call, outputs: list[Tensor]) -> list[Mark]:
    source, output = call.args[0], outputs[0]
    if source.numel() != output.numel():  # a view as a type of another size
        raise SeveralOwners
    return [reshaped(_owners(call, source), source.shape, output.shape)]


def _as_strided(call: Call, outputs: list[Tensor]) -> list[Mark]:
    return [read_from_memory(outputs[0], [(call.args[0], _owners(call, call.args[0]))])]


def _owners(call: Call, tensor: Tensor) -> Owners:
    if isinstance(mark := call.mark(tensor), Mixed):
        raise SeveralOwners
    return mark if isinstance(mark, np.ndarray) else np.full([1] * tensor.dim(), NOBODY, np.int32)


def _moved(call: Call, axes: Iterable[int] | None = None) -> list[Mark]:
    """Applies the operator to the first argument's owners, at full length along these axes."""
    source, axes = call.args[0], set(range(call.args[0].dim()) if axes is None else axes)
    lengths = [length if axis in axes else -1 for axis, length in enumerate(source.shape)]
    numbers = torch.from_numpy(_owners(call, source).copy()).expand(lengths)
    results = tensors_in([call.func(numbers, *map(_on_cpu, call.args[1:]), **call.kwargs)])
    return [
        compact(part.numpy()) if part.dtype is torch.int32 and part.numel() else SHARED
        for part in results
    ]


def _on_cpu(argument: Any) -> Any:
    if isinstance(argument, (list, tuple)):
        return [_on_cpu(item) for item in argument]
    return argument.cpu() if isinstance(argument, Tensor) else argument


def _transpose(call: Call, outputs: list[Tensor]) -> list[Mark]:
    source, first, second = call.args
    return [_owners(call, source).swapaxes(first, second) if source.dim() else call.mark(source)]


def _repeat(call: Call, outputs: list[Tensor]) -> list[Mark]:
    owners, counts = _owners(call, call.args[0]), call.args[1]
    owners = np.array(owners, ndmin=len(counts))
    return [np.tile(owners, np.where(np.array(owners.shape) > 1, counts, 1))]


def _pad(call: Call, outputs: list[Tensor]) -> list[Mark]:
    source, sides = call.args[:2]
    padded = range(source.dim() - len(sides) // 2, source.dim())
    return _moved(call._replace(args=(source, sides, NOBODY)), padded)


def _indexed_axes(indices: list[Tensor | None]) -> list[int]:
    """A mask stands for as many axes as it has."""
    axes = [
        i for i in indices for _ in range(i.dim() if i is not None and i.dtype in _MASKS else 1)
    ]
    return [axis for axis, index in enumerate(axes) if index is not None]


def _lookup(call: Call, outputs: list[Tensor]) -> list[Mark]:
    """Entries keep their owners. Those of a table that has none go to the owners of the index."""
    source, index = call.tensors[:2]
    by_list = isinstance(call.args[1], (list, tuple))
    axes = _indexed_axes(call.args[1]) if by_list else _dims(call)
    is_gather = call.func is torch.ops.aten.gather.default
    if isinstance(mark := call.mark(source), Mixed):
        return [mark]
    if isinstance(mark, np.ndarray):
        if is_gather and axes[0] not in varying_axes(mark):
            return [mark[tuple(map(slice, index.shape))]]
        return _moved(call, None if is_gather else axes)
    kept = _aligned(index, outputs[0]) if is_gather else {}
    if not is_gather and len(axes) == 1 and index.dtype not in _MASKS:
        kept = {axis: axes[0] + axis for axis in range(index.dim())}
    return [_combined(call, [{}, kept], outputs[0])]


def _scatter(read: Callable[..., Tensor]) -> Rule:
    """An operator that writes or adds values at the places from which `read` would take them."""

    def rule(call: Call, outputs: list[Tensor]) -> list[Mark]:
        target, named = call.args[0], named_arguments(call.func, call.args, call.kwargs)
        values: Any = named.get("values", named.get("source", named.get("src")))
        for mark in (call.mark(target), call.mark(values)):
            if isinstance(mark, Mixed):
                return [mark]
        if not isinstance(call.mark(values), np.ndarray):
            if read is torch.gather and not isinstance(call.mark(target), np.ndarray):
                return _along_dims(call, outputs)  # a one-hot encoding follows its index
            return [SHARED if call.mark(target) is None else call.mark(target)]
        numbers = torch.arange(target.numel(), device="cpu").view(target.shape)
        where = [_on_cpu(named[name]) for name in ("dim", "index", "indices") if name in named]
        places = read(numbers, *where).numpy()
        written = _owners(call, values)
        if read is torch.gather:  # `scatter` may be given more values than places
            written = written[tuple(map(slice, places.shape))]
        places, written = np.broadcast_arrays(places, written)
        result = np.full(target.numel(), NOBODY, np.int32)
        result[places] = written
        if (result[places] != written).any():  # two samples wrote to one place
            raise SeveralOwners
        return [merged(_owners(call, target), compact(result.reshape(target.shape)))]

    return rule


def _masked_scatter(call: Call, outputs: list[Tensor]) -> list[Mark]:
    target, mask, source = call.args
    chosen = np.broadcast_to(mask.cpu().numpy(), outputs[0].shape)
    result = np.broadcast_to(_owners(call, target), chosen.shape).copy()
    result[chosen] = np.broadcast_to(_owners(call, source), source.shape).flat[: chosen.sum()]
    return [merged(_owners(call, target), compact(result))]


def _concatenate(call: Call, outputs: list[Tensor]) -> list[Mark]:
    output, parts = outputs[0], [part for part in call.tensors if part.numel()]
    dim = named_arguments(call.func, call.args, call.kwargs)["dim"] % output.dim()
    stacks = parts[0].dim() < output.dim()
    if any(isinstance(call.mark(part), Mixed) for part in parts):
        others = [axis for axis in range(output.dim()) if axis != dim]
        kept = dict(enumerate(others)) if stacks else {axis: axis for axis in others}
        result = _combined(call._replace(tensors=parts), [kept] * len(parts), output)
        return [result if not isinstance(result, np.ndarray) or result.size > 1 else call.mixed()]
    arrays = [_owners(call, part) for part in parts]
    arrays = [np.expand_dims(owners, dim) for owners in arrays] if stacks else arrays
    if arrays[0].shape[dim] == 1 and all(same(owners, arrays[0]) for owners in arrays):
        return [arrays[0]]
    shape = np.max([owners.shape for owners in arrays], 0)
    for number, part in enumerate(parts):
        shape[dim] = 1 if stacks else part.shape[dim]
        arrays[number] = np.broadcast_to(arrays[number], shape)
    return [compact(np.concatenate(arrays, dim))]


# Names are given without their leading and trailing underscores. "#" stands for 1, 2 or 3, which is
# the number of spatial axes.
_SPATIAL = """
    avg_pool#d adaptive_avg_pool#d adaptive_max_pool#d max_pool#d_with_indices reflection_pad#d
    replication_pad#d upsample_nearest#d upsample_nearest_exact#d upsample_linear#d
    upsample_bilinear#d upsample_bicubic#d upsample_trilinear#d upsample_bilinear#d_aa
    upsample_bicubic#d_aa"""
_NAMES: list[tuple[Rule, str]] = [
    (
        _constant,
        """empty_like zeros_like ones_like full_like rand_like randn_like randint_like new_empty
        new_empty_strided new_zeros new_ones new_full""",
    ),
    (
        _pointwise,
        """to_copy detach alias conj neg_view lift_fresh fill zero native_dropout bernoulli normal
        uniform exponential poisson hardswish prelu_kernel rrelu_with_noise log_sigmoid_forward
        floor_divide complex polar mse_loss huber_loss smooth_l1_loss binary_cross_entropy
        binary_cross_entropy_with_logits""",
    ),
    (_copy, "copy"),
    (
        _along_dims,
        """sum nansum mean prod var std var_mean std_mean max min amax amin aminmax argmax argmin
        median kthvalue all any count_nonzero logsumexp norm linalg_vector_norm softmax log_softmax
        safe_softmax cumsum cumprod cummax cummin logcumsumexp sort topk glu fft_r2c fft_c2c fft_c2r
        linalg_cross renorm""",
    ),
    (_matrix_product, "mm bmm mv addmm baddbmm addmv"),
    (_distances, "cdist_forward euclidean_dist"),
    (_layer_norm, "native_layer_norm"),
    (_all_but_last(0), "view_as_real bucketize"),
    (_all_but_last(1), "view_as_complex multinomial"),
    (
        _all_but_last(2),
        """tril triu col2im linalg_cholesky_ex linalg_inv_ex linalg_det linalg_eigh linalg_svd
        linalg_qr linalg_matrix_exp""",
    ),
    (_all_but_last(3), "im2col pixel_shuffle pixel_unshuffle channel_shuffle"),
    *[(_all_but_last(axes), _SPATIAL.replace("#", str(axes))) for axes in (1, 2, 3)],
    (leading(lambda _: 1), "convolution native_group_norm affine_grid_generator"),
    (leading(lambda _: 1, operands=2), "grid_sampler_2d grid_sampler_3d cudnn_grid_sampler"),
    (_reshape, "view unsafe_view reshape_alias squeeze unsqueeze"),
    (_as_strided, "as_strided"),
    (
        lambda call, _: _moved(call),
        """t permute expand select slice split split_with_sizes unsafe_split unbind unfold
        diagonal""",
    ),
    (_transpose, "transpose"),
    (_repeat, "repeat"),
    (lambda call, _: _moved(call, [0, 1]), "pack_padded_sequence"),
    (_pad, "constant_pad_nd"),
    (lambda call, _: _moved(call, _dims(call)), "flip roll"),
    (_lookup, "index index_select gather"),
    (_scatter(torch.ops.aten.index), "index_put"),
    (_scatter(torch.index_select), "index_add index_copy index_fill"),
    (_scatter(torch.gather), "scatter scatter_add scatter_reduce"),
    (_masked_scatter, "masked_scatter"),
    (_concatenate, "cat stack"),
]
_RULES = {name: rule for rule, names in _NAMES for name in names.split()}
join_everything = arithmetic(lambda call, output: [])


@functools.cache
def rule_of(operator: Any) -> Rule:
    name = operator.overloadpacket.__name__
    if operator.namespace != "aten":
        return join_everything
    if name.strip("_") in _RULES:
        return _RULES[name.strip("_")]
    # Not every overload and in-place form of a pointwise operator has the tag.
    forms = getattr(torch.ops.aten, name.removesuffix("_"), operator.overloadpacket)
    tagged = any(torch.Tag.pointwise in getattr(forms, form).tags for form in forms.overloads())
    return _pointwise if tagged else join_everything
