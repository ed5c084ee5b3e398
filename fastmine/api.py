"""The names that `fastmine` exports."""

from .distances import nearest_neighbors, pairwise_distances
from .importance.cached import cached_backward
from .importance.classifier import classifier_scores
from .importance.norms import per_sample_grad_norms
from .importance.sampler import ImportanceSampler
from .importance.scores import importance_scores
from .losses.arcface import arcface_loss
from .losses.circle import circle_loss
from .losses.contrastive import contrastive_loss
from .losses.cosface import cosface_loss
from .losses.info_nce import info_nce_loss
from .losses.multi_similarity import multi_similarity_loss
from .losses.ntxent import ntxent_loss
from .losses.proxy_anchor import proxy_anchor_loss
from .losses.sigmoid import sigmoid_loss
from .losses.similarity import similarity_loss
from .losses.supcon import supcon_loss
from .losses.triplet import triplet_loss
from .mining import mine_triplets
from .modules import (
    ArcFaceLoss,
    CircleLoss,
    ContrastiveLoss,
    CosFaceLoss,
    InfoNCELoss,
    MultiSimilarityLoss,
    NTXentLoss,
    ProxyAnchorLoss,
    SigmoidLoss,
    SupConLoss,
    TripletLoss,
)
from .ops.dispatch import available_backends
from .sampler import IdentitySampler
from .stats import Stats

__all__ = [
    "ArcFaceLoss",
    "CircleLoss",
    "ContrastiveLoss",
    "CosFaceLoss",
    "IdentitySampler",
    "ImportanceSampler",
    "InfoNCELoss",
    "MultiSimilarityLoss",
    "NTXentLoss",
    "ProxyAnchorLoss",
    "SigmoidLoss",
    "Stats",
    "SupConLoss",
    "TripletLoss",
    "arcface_loss",
    "available_backends",
    "cached_backward",
    "circle_loss",
    "classifier_scores",
    "contrastive_loss",
    "cosface_loss",
    "importance_scores",
    "info_nce_loss",
    "mine_triplets",
    "multi_similarity_loss",
    "nearest_neighbors",
    "ntxent_loss",
    "pairwise_distances",
    "per_sample_grad_norms",
    "proxy_anchor_loss",
    "sigmoid_loss",
    "similarity_loss",
    "supcon_loss",
    "triplet_loss",
]
