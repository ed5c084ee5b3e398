"""`evaluate` as a registered operator for each kind of rule, which torch.compile can record.

An operator takes only tensors, numbers and strings. So each field of the batch, the rule, the
objective and the request is an argument of its own name, as in
`fastmine::triplet_loss(rows, …, margin, …)`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..backends.protocol import (
    Batch,
    Count,
    LossSums,
    PairRule,
    Request,
    SoftmaxRule,
    Sum,
    TripletRule,
    row_numbers,
    sums_type,
    unknown_rule,
    working_type,
)
from .evaluate import evaluate
from .objective import Objective, slope_names, tensor_fields

Arguments = dict[str, Any]

_SHARED = (
    "Tensor rows, Tensor? refs, Tensor? beyond, Tensor? ref_ids, bool low_precision, "
    "Tensor? labels, Tensor? ref_labels, Tensor? self_indices, "
    "Tensor? listed, str metric, bool normalize, str reduction, str? backend, int repeats, "
    "bool grad, bool ref_grad, bool per_anchor, Tensor? anchor_weights, bool slopes, "
    "int? mean_over, bool hits, "
    # The rule's numbers that are tensors. They are inputs of a graph, and not constants.
    "Tensor[] tensors, str tensor_names"
)
_TYPES = {str: "str", bool: "bool", float: "float", int: "SymInt"}
_RESULTS = ("loss", "counts", "sums", "divisor", "grad", "ref_grad", "grad_norms", "slopes", "hits")


def call(batch: Batch, objective: Objective, request: Request) -> LossSums:
    rule, tensors = objective.rule, tensor_fields(objective.rule)
    if type(rule) not in _OPERATORS:
        raise unknown_rule(rule)
    results = _OPERATORS[type(rule)].operator(
        **_flatten(batch),
        **_flatten(rule) | dict.fromkeys(tensors, 0.0),
        **_flatten(request),
        reduction=objective.reduction,
        backend=objective.backend,
        repeats=objective.repeats,
        tensors=list(tensors.values()),
        tensor_names=" ".join(tensors),
    )
    # An operator returns no None, so it gives an empty tensor for what was not asked for.
    result = _result(results, objective)
    return result._replace(
        grad=result.grad if request.grad else None,
        ref_grad=result.ref_grad if request.ref_grad else None,
        grad_norms=result.grad_norms if request.grad else None,
        slopes=result.slopes if request.slopes else None,
        hits=result.hits if request.hits else None,
    )


def _result(results: tuple[Tensor, ...], objective: Objective) -> LossSums:
    named: Arguments = dict(zip(_RESULTS, results, strict=True))
    return LossSums(costs=None, repeats=objective.repeats, **named)


def _flatten(value: Any, prefix: str = "") -> Arguments:
    flat: Arguments = {}
    for name in value._fields:
        field = getattr(value, name)
        nested = isinstance(field, tuple)
        flat.update(_flatten(field, f"{prefix}{name}_") if nested else {prefix + name: field})
    return flat


def _unflatten(example: Any, flat: Arguments, prefix: str = "") -> Any:
    return type(example)(
        **{
            name: _unflatten(field, flat, f"{prefix}{name}_")
            if isinstance(field, tuple)
            else flat[prefix + name]
            for name, field in example._asdict().items()
        }
    )


def _shapes(batch: Batch, objective: Objective, request: Request) -> LossSums:
    rows, refs, new = batch.rows, batch.references, batch.rows.new_empty
    dtype = torch.promote_types(working_type(rows), working_type(refs))
    rule = objective.rule
    anchors = refs if isinstance(rule, SoftmaxRule) and rule.form == "proxy" else rows
    per_row = rows.shape[:1] if isinstance(rule, SoftmaxRule) and row_numbers(rule) else ()
    return LossSums(
        loss=new(anchors.shape[:1] if request.per_anchor else (), dtype=dtype),
        counts=new(len(Count), dtype=torch.int64),
        sums=new(len(Sum), dtype=sums_type(rows.device)),
        costs=None,
        divisor=new((), dtype=torch.int64),
        grad=new(rows.shape, dtype=dtype) if request.grad else None,
        ref_grad=new(refs.shape, dtype=dtype) if request.ref_grad else None,
        grad_norms=new(rows.shape[:1], dtype=dtype) if request.grad else None,
        slopes=new(len(slope_names(objective.rule)), *per_row, dtype=dtype)
        if request.slopes
        else None,
        hits=new(2, dtype=torch.int64) if request.hits else None,
    )


class _Operator:
    def __init__(self, name: str, example: Any) -> None:
        own = [f"{_TYPES[type(value)]} {field}" for field, value in _flatten(example).items()]
        parameters = [*_SHARED.split(", "), *own]
        self.example, self.names = example, [parameter.split()[1] for parameter in parameters]
        self.operator = torch.library.custom_op(
            f"fastmine::{name}",
            self._on_arguments(evaluate),
            mutates_args=(),
            schema=f"({', '.join(parameters)}) -> ({', '.join(['Tensor'] * len(_RESULTS))})",
        )
        self.operator.register_fake(self._on_arguments(_shapes))

    def parse(self, arguments: tuple[Any, ...]) -> tuple[Batch, Objective, Request]:
        flat = dict(zip(self.names, arguments, strict=True))
        flat.update(zip(flat["tensor_names"].split(), flat["tensors"], strict=True))
        flat["rule"] = _unflatten(self.example, flat)
        return (
            Batch(**{name: flat[name] for name in Batch._fields}),
            Objective(**{name: flat[name] for name in Objective._fields}),
            Request(**{name: flat[name] for name in Request._fields}),
        )

    def _on_arguments(self, function: Callable[..., LossSums]) -> Callable[..., Any]:
        def run(*arguments: Any) -> tuple[Tensor, ...]:
            result = function(*self.parse(arguments))
            parts = result.tensors()
            if isinstance(result.divisor, int):
                parts["divisor"] = result.counts.new_full((), result.divisor)
            return tuple(parts[n] if n in parts else parts["loss"].new_empty(0) for n in _RESULTS)

        return run

    def register_autograd(self, save: Callable[..., None], backward: Callable[..., Any]) -> None:
        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
            batch, objective, _ = self.parse(inputs)
            result = _result(output, objective)
            ctx.mark_non_differentiable(*(part for part in output if part is not result.loss))
            save(ctx, batch, objective, result)

        def gradients(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Any, ...]:
            found = backward(ctx, upstream, call)
            named = {"rows": found.pop("rows"), "refs": found.pop("refs", None)}
            named["tensors"] = list(found.values())
            return tuple(named.get(name) for name in self.names)

        self.operator.register_autograd(gradients, setup_context=setup_context)


_OPERATORS = {
    TripletRule: _Operator("triplet_loss", TripletRule()),
    PairRule: _Operator("pair_loss", PairRule()),
    SoftmaxRule: _Operator("softmax_loss", SoftmaxRule()),
}


def register_autograd(save: Callable[..., None], backward: Callable[..., Any]) -> None:
    for operator in _OPERATORS.values():
        operator.register_autograd(save, backward)
