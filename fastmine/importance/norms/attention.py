"""`nn.MultiheadAttention`, taken apart into linear layers and a core that has no parameters."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .substitutes import dot_product_attention

Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def is_supported(args: tuple[Tensor, ...], kwargs: dict[str, object]) -> bool:
    extras = (*args[7:9], kwargs.get("static_k"), kwargs.get("static_v"))
    lacks_mask = kwargs.get("is_causal") and kwargs.get("attn_mask") is None
    return all(extra is None for extra in extras) and not (args[9] or lacks_mask)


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
            # A layer with a weight of zeros hands the whole bias to one tap.
            shifts = linear(
                query.new_zeros(samples, 1, 1), in_bias.new_zeros(3 * width, 1), in_bias
            )
            projected = [x + shift for x, shift in zip(projected, shifts.chunk(3, 2), strict=True)]
    else:
        # Each distinct source goes through the whole weight, so that no tap has a slice of it.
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

    dropout, shares = dropout if training else 0.0, None
    if need_weights:
        logits = (q / math.sqrt(q.shape[3])) @ k.mT
        shares = F.dropout((logits if mask is None else logits + mask).softmax(3), dropout)
        mixed = shares @ v
        shares = shares.mean(1) if average_attn_weights else shares
    else:
        mixed = dot_product_attention(q, k, v, mask, dropout)
    output = linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias)
    return _sequence_first(output), shares


def _sequence_first(output: Tensor) -> Tensor:
    return output.transpose(0, 1).contiguous()  # as torch lays it out, for the model may view it


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    if mask.dtype is not torch.bool:
        return mask.to(like.dtype)
    return like.new_zeros(mask.shape).masked_fill_(mask, -math.inf)
