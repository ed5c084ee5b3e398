"""`nn.MultiheadAttention`, taken apart into linear layers and a core that has no parameters."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...backends.autocast import without_autocast
from ..nested import map_leaves
from .grad_hooks import in_checkpoint

Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def obstacle(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """Why `attention` cannot stand in for torch's function with these arguments."""
    if kwargs.get("is_causal") and kwargs.get("attn_mask") is None:
        return "has is_causal without a mask. Pass attn_mask too"
    extras = (*args[7:9], kwargs.get("static_k"), kwargs.get("static_v"))
    if args[9] or any(extra is not None for extra in extras):
        return "adds keys or values of its own. Turn off add_bias_kv and add_zero_attn"
    return None


def dot_product_attention(*args: Any, **kwargs: Any) -> Tensor:
    """In float32 for half-precision rows, whose backward pass is many times slower on a CPU."""
    query = args[0] if args else kwargs["query"]
    if query.itemsize > 2 or not query.is_cpu or in_checkpoint():
        return F.scaled_dot_product_attention(*args, **kwargs)
    args, kwargs = map_leaves(
        lambda x: x.float() if isinstance(x, Tensor) and x.is_floating_point() else x,
        (args, kwargs),
    )
    with without_autocast(query.device):
        return F.scaled_dot_product_attention(*args, **kwargs).to(query.dtype)


def attention(
    linear: Linear,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor | None,
    bias_k: None,
    bias_v: None,
    add_zero_attn: bool,
    dropout: float,
    out_weight: Tensor,
    out_bias: Tensor | None,
    *,
    training: bool,
    key_padding_mask: Tensor | None,
    need_weights: bool,
    attn_mask: Tensor | None,
    use_separate_proj_weight: bool,
    q_proj_weight: Tensor,
    k_proj_weight: Tensor,
    v_proj_weight: Tensor,
    average_attn_weights: bool,
    **unused: object,
) -> tuple[Tensor, Tensor | None]:
    """`F.multi_head_attention_forward`. `linear` is given inputs with the samples first."""
    samples, sources = query.shape[1], (query, key, value)
    if use_separate_proj_weight:
        weights = (q_proj_weight, k_proj_weight, v_proj_weight)
        projected = [
            linear(x.transpose(0, 1), w, None) for x, w in zip(sources, weights, strict=True)
        ]
        if in_bias is not None:
            # The bias is one parameter, so it goes through one layer, whose weight is zero.
            shifts = linear(
                query.new_zeros(samples, 1, 1), in_bias.new_zeros(3 * width, 1), in_bias
            )
            projected = [x + shift for x, shift in zip(projected, shifts.chunk(3, 2), strict=True)]
    else:
        # Each distinct source goes through the whole weight, as a hook cannot take a slice.
        distinct = {id(x): x for x in sources}
        thirds = {
            name: linear(x.transpose(0, 1), in_weight, in_bias).chunk(3, 2)
            for name, x in distinct.items()
        }
        projected = [thirds[id(x)][third] for third, x in enumerate(sources)]
    q, k, v = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in projected)

    mask = None
    if attn_mask is not None:
        mask = _additive(attn_mask, q)
        mask = mask.unflatten(0, (samples, heads)) if mask.dim() == 3 else mask
    if key_padding_mask is not None:
        padding = _additive(key_padding_mask, q)[:, None, None]
        mask = padding if mask is None else mask + padding

    dropout, probabilities = dropout if training else 0.0, None
    if need_weights:
        logits = (q / math.sqrt(q.shape[3])) @ k.mT
        probabilities = F.dropout((logits if mask is None else logits + mask).softmax(3), dropout)
        mixed = probabilities @ v
        probabilities = probabilities.mean(1) if average_attn_weights else probabilities
    else:
        mixed = dot_product_attention(q, k, v, mask, dropout)
    output = linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias)
    # The model may call `view` on the output, so it is laid out as torch's own is.
    return output.transpose(0, 1).contiguous(), probabilities


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    if mask.dtype is not torch.bool:
        return mask.to(like.dtype)
    return like.new_zeros(mask.shape).masked_fill_(mask, -math.inf)
