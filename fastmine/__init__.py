"""Fused, exact triplet and contrastive losses for PyTorch, in memory linear in the batch."""

from .distances import nearest_neighbors, pairwise_distances
from .importance.scores import importance_scores
from .losses import contrastive_loss, triplet_loss
from .mining import mine_triplets
from .modules import ContrastiveLoss, TripletLoss
from .ops.dispatch import available_backends
from .stats import Stats

__all__ = [
    "ContrastiveLoss",
    "Stats",
    "TripletLoss",
    "available_backends",
    "contrastive_loss",
    "importance_scores",
    "mine_triplets",
    "nearest_neighbors",
    "pairwise_distances",
    "triplet_loss",
]
