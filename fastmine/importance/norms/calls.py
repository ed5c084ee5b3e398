"""A call of a torch function: what kind of thing it does to rows, and its tensor arguments."""

import enum
from collections.abc import Callable, Mapping
from types import GetSetDescriptorType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .rows import Mark, Mixed


class Kind(enum.Enum):
    QUERY = "reads no entry"
    CONSTANT = "makes a tensor that holds nothing of its arguments"
    LIKE = "makes such a tensor in the shape of its first argument"
    UNARY = "works entry by entry on its first argument"
    BROADCAST = "works entry by entry on all its arguments"
    ATTENTION = "broadcasts all but the last two axes"
    RESHAPE = "keeps the entries in their order"
    MOVE = "copies or views entries of its first argument"
    OTHER = "is tried out"


class Call(NamedTuple):
    """`before` has the shape that each tensor argument had, and its mark, by its id."""

    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: list[Tensor]
    before: dict[int, tuple[torch.Size, Mark]]
    samples: int

    def mark(self, tensor: Tensor) -> Mark:
        return self.before[id(tensor)][1]

    def mixed(self) -> Mixed:
        return Mixed(_name_of(self.func))


def functions(names: str) -> set[Any]:
    """Every public spelling of these: function, method, property, operator and in-place form."""
    forms = ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")
    spellings = [form.format(name) for name in names.split() for form in forms]
    found: list[Any] = [
        getattr(owner, name, None) for owner in (torch, Tensor, F) for name in spellings
    ]
    properties = {item.__get__ for item in found if isinstance(item, GetSetDescriptorType)}
    return properties | {item for item in found if callable(item)}


EXPANSIONS = functions("expand expand_as broadcast_to repeat tile")
DROPOUTS = functions("dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout")
LOOKUPS = functions("getitem index_select gather take_along_dim")
_FUNCTIONS = {
    Kind.QUERY: functions(
        "shape size dim ndim numel len dtype device requires_grad is_nested is_cuda "
        "is_floating_point"
    ),
    Kind.CONSTANT: functions("empty_like new new_empty new_zeros new_ones new_full"),
    Kind.LIKE: functions("zeros_like ones_like full_like rand_like randn_like randint_like"),
    Kind.UNARY: functions(
        "relu gelu silu tanh sigmoid leaky_relu rrelu exp sqrt rsqrt neg square "
        "to type type_as float double half bfloat16 long int bool cpu cuda contiguous clone "
        "detach data requires_grad_ bernoulli normal_ uniform_ poisson"
    )
    | DROPOUTS,
    Kind.BROADCAST: functions(
        "add sub mul div truediv pow addcmul lerp maximum minimum where masked_fill copy_ "
        "eq ne lt le gt ge and or"
    )
    | {torch.normal},
    Kind.ATTENTION: {F.scaled_dot_product_attention},
    Kind.RESHAPE: functions("view view_as reshape reshape_as flatten unflatten squeeze unsqueeze"),
    Kind.MOVE: EXPANSIONS
    | LOOKUPS
    | functions(
        "setitem T mT transpose swapaxes permute movedim select narrow chunk split unbind "
        "cat concat concatenate stack vstack flip roll "
        "repeat_interleave _pack_padded_sequence _pad_packed_sequence"
    )
    | {Tensor.t, torch.t, torch._C._nn.pad_sequence},
}
_KINDS = {function: kind for kind, members in _FUNCTIONS.items() for function in members}

_OTHER_MEANING_ALONE = {torch.where, torch.repeat_interleave}


def kind_of(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Kind:
    if not args or "out" in kwargs or (len(args) == 1 and func in _OTHER_MEANING_ALONE):
        return Kind.OTHER
    return _KINDS.get(func, Kind.OTHER)


def is_in_place(func: Any, kwargs: dict[str, Any]) -> bool:
    name = getattr(func, "__name__", "")
    if name.startswith("__"):
        return name.startswith("__i") or name == "__setitem__"
    return name.endswith("_") or bool(kwargs.get("inplace"))


def _name_of(func: Any) -> str:
    name = getattr(func, "__name__", repr(func))
    return {"__getitem__": "indexing", "__setitem__": "assignment"}.get(name, name.strip("_"))


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    found = []
    if isinstance(value, (tuple, list, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            if isinstance(item, Tensor):
                found.append(item)
            elif type(item) not in (int, float, bool, type(None)):
                found += tensors_in(item)
    return found


def replaced(value: Any, replace: Callable[[Tensor], Any]) -> Any:
    """The same arguments with each tensor replaced."""
    if isinstance(value, Tensor):
        return replace(value)
    if type(value) in (tuple, list):
        return type(value)([replaced(item, replace) for item in value])
    if type(value) is dict:
        return {name: replaced(item, replace) for name, item in value.items()}
    return value


def in_checkpoint() -> bool:
    """A checkpoint runs its layers again unwatched, and needs the same tensors saved."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("they are in use"):
            return False
    except RuntimeError:
        return True
