"""Compares each back end with an independent one, on the probes of the check on first use."""

from collections.abc import Iterator

import torch

from ..backends.protocol import Job, PairRule, Request, SoftmaxRule, TripletRule
from ..ops.dispatch import load, refusal
from ..ops.probes import Kind, Probe, disagreement

_HARD = Kind("hinge_sums", rule=TripletRule(margin=0.9), normalize=True, label_axes=1, width=16)
_SEMIHARD = _HARD._replace(rule=TripletRule("semihard", margin=0.9))
_SUPCON = _HARD._replace(primitive="softmax_sums", rule=SoftmaxRule("mean", 3.0), metric="dot")
_ARCFACE = SoftmaxRule("pairs", 3.0, angular=True, angle=0.9)
KINDS = {
    "batch-hard loss": _HARD,
    "batch-hard loss, float16": _HARD._replace(dtype=torch.float16),
    "semi-hard loss": _SEMIHARD,
    "window loss": _HARD._replace(rule=TripletRule("band", margin=0.9, low=0.0, high=0.9)),
    "contrastive loss": Kind("hinge_sums", rule=PairRule(), metric="euclidean", label_axes=1),
    "SupCon loss": _SUPCON,
    "SupCon loss, bfloat16": _SUPCON._replace(dtype=torch.bfloat16, precision="half"),
    "ArcFace loss": _SUPCON._replace(
        rule=_ARCFACE, refs=True, numbered=True, request=Request(True, True)
    ),
    "batch-hard mining": _HARD._replace(primitive="extremes"),
    "semi-hard mining": _SEMIHARD._replace(primitive="list_triplets"),
    "nearest neighbours": Kind("nearest", refs=True),
    "many, farther neighbours": Kind("nearest", beyond=True, many_neighbours=True),
    "ranks of matches": Kind("match_ranks", label_axes=1, refs=True),
    "distances": Kind("distances"),
    "per-sample gradient norms": Kind("outer_product_norms"),
    "classifier scores": Kind("classifier_scores"),
}


def oracle_of(name: str) -> str:
    return "reference" if name == "cpu" else "cpu"


def verdicts(name: str, device: torch.device) -> Iterator[tuple[str, str | None]]:
    """For each kind of job that the back end takes: its title, and what went wrong or None."""
    for title, kind in KINDS.items():
        job = Job(kind.primitive, device, Probe(kind, device).batch(), kind.rule, by_name=True)
        if refusal(name, job) is None:
            yield title, disagreement(kind, load(name), device, load(oracle_of(name)))
