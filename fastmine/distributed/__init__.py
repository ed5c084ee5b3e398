"""The losses over a batch that is spread across the ranks of `torch.distributed`.

Every rank returns the loss of the whole batch. Averaging the ranks' parameter gradients, as
`DistributedDataParallel` does, gives those of a single process.
"""

import torch

from .global_batch import GlobalBatchLoss, contrastive_loss, triplet_loss
from .sharded import ShardedClassifierLoss

if torch.distributed.is_available():
    # Imported after a group is made, as optimisers and the compiler would, this keeps the group in
    # its default arguments, and gloo's threads then abort the process at exit, now and then.
    import torch.distributed.nn

__all__ = ["GlobalBatchLoss", "ShardedClassifierLoss", "contrastive_loss", "triplet_loss"]
