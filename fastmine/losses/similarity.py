"""Anyone's loss over the matrix of similarities, in memory linear in the batch."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..arguments.batches import unlabelled_batch
from ..arguments.values import check_choice, check_flag, check_tensor
from ..ops.custom_cost import custom_loss


def similarity_loss(
    cost: Callable[..., Tensor],
    queries: Tensor,
    keys: Tensor,
    *tensors: Tensor,
    normalize: bool = True,
    reduction: str = "mean",
) -> Tensor:
    """The mean of a cost that you write in plain torch, over the rows of queries @ keys.T.

    Args:
        cost: `cost(s, rows, *tensors)` gives one cost for each row of `s`. That holds some whole
            rows of the similarities, in float32 or float64, and `rows` has their int64 numbers. A
            row's cost must not depend on the other rows. It may be asked for more than once.
        queries: B×D floats.
        keys: M×D floats, which may be the queries themselves.
        tensors: passed on to `cost`. They get gradients; one that `cost` takes from elsewhere
            must not require any.
        normalize: whether s holds cosines, or dot products.
        reduction: "mean", "sum", or "none" for the B costs. "none" calls `cost` again in the
            backward pass, which takes a fourth product.
    """
    if torch.compiler.is_compiling():  # the loop over stripes is not to be unrolled into a graph
        eager = torch.compiler.disable(similarity_loss)
        return eager(cost, queries, keys, *tensors, normalize=normalize, reduction=reduction)
    if not callable(cost):
        raise TypeError(
            f"cost must be a function of (s, rows, *tensors), not {type(cost).__name__}"
        )
    check_flag("normalize", normalize)
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    check_tensor("keys", keys)
    batch = unlabelled_batch(("queries", "keys"), queries, keys, None, "dot", normalize)
    for place, tensor in enumerate(tensors):
        check_tensor(f"tensors[{place}]", tensor)
    if len(queries) and not len(keys):
        raise ValueError("keys has no rows, so the queries have no similarities")
    return custom_loss(cost, batch, tensors, reduction)
