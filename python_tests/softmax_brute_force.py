"""The softmax losses written out in full, in float64. It shares nothing with the package."""

import math

import torch
import torch.nn.functional as F

from python_tests.brute_force import relations


def unit(x):
    x = x.double()
    return F.normalize(x * x.any(1, keepdim=True), eps=1e-300)  # a zero row has no gradient


def similarities(x, y, normalize):
    return unit(x) @ unit(y).T if normalize else x.double() @ y.double().T


def lse(logits, mask):
    return logits.masked_fill(~mask, -1e300).logsumexp(1)


def softplus(x):
    return x.logaddexp(x.new_zeros(()))


def reduce(costs, counts, reduction):
    costs = costs.where(counts > 0, 0)
    if reduction == "none":
        return costs
    return costs.sum() / (1 if reduction == "sum" else counts.sum().clamp(min=1))


def labelled(formula):
    def loss(x, labels, normalize=True, reduction="mean", ref_embeddings=None, **options):
        s = similarities(x, x if ref_embeddings is None else ref_embeddings, normalize)
        p, n = relations(labels, options.pop("ref_labels", None), options.pop("self_indices", None))
        return reduce(*formula(s, p, n, **options), reduction)

    return loss


@labelled
def ntxent_loss(s, p, n, temperature=0.07):
    z = s / temperature
    return softplus(lse(z, n)[:, None] - z).where(p, 0).sum(1), p.sum(1) * n.any(1)


@labelled
def supcon_loss(s, p, n, temperature=0.1):
    z = s / temperature
    z = z - z.where(p, 0).sum(1, keepdim=True) / p.sum(1, keepdim=True).clamp(min=1)
    return lse(z, p) + softplus(lse(z, n) - lse(z, p)), p.any(1) & n.any(1)


@labelled
def multi_similarity_loss(s, p, n, alpha=2, beta=50, base=0.5):
    near, far = lse(-alpha * (s - base), p), lse(beta * (s - base), n)
    return softplus(near) / alpha + softplus(far) / beta, p.any(1) | n.any(1)


@labelled
def circle_loss(s, p, n, margin=0.4, gamma=80):
    near = -gamma * (1 + margin - s).relu().detach() * (s - (1 - margin))
    far = gamma * (s + margin).relu().detach() * (s - margin)
    return softplus(lse(near, p) + lse(far, n)), p.any(1) & n.any(1)


def cross_entropy(logits, labels, smoothing=0.0, ignored=None):
    """Unlike torch's, it is accurate relative to itself when it is tiny."""
    own = F.one_hot(labels, logits.shape[1]).bool()
    live = torch.ones_like(own) if ignored is None else own | ~ignored
    relative = logits - logits[own][:, None]
    costs = softplus(lse(relative, live & ~own))
    return costs - smoothing * relative.where(live, 0).sum(1) / live.sum(1), torch.ones_like(labels)


def with_keys(x, keys, normalize, targets=None, key_ids=None, ref_embeddings=None):
    """The similarities, the targets, and which keys have their ids."""
    pool = keys if ref_embeddings is None else torch.cat([keys, ref_embeddings])
    targets = torch.arange(len(x)) if targets is None else targets
    same = torch.zeros(len(x), len(pool), dtype=torch.bool)
    if key_ids is not None:
        same[:, : len(key_ids)] = key_ids[targets, None] == key_ids
    return similarities(x, pool, normalize), targets, same


def info_nce_loss(
    x,
    keys,
    temperature=0.05,
    symmetric=False,
    normalize=True,
    reduction="mean",
    ignore_above=math.inf,
    label_smoothing=0.0,
    **tensors,
):
    def one_way(s, own, same):
        ignored = same | (s > s.gather(1, own[:, None]) + ignore_above)
        return reduce(*cross_entropy(s / temperature, own, label_smoothing, ignored), reduction)

    s, targets, same = with_keys(x, keys, normalize, **tensors)
    loss = one_way(s, targets, same)
    if symmetric:
        return (
            loss
            + one_way(
                s[:, targets].T,
                torch.arange(len(x)),
                (same[:, targets] | (targets[:, None] == targets)).T,
            )
        ) / 2
    return loss


def sigmoid_loss(x, keys, scale=10, bias=-10, normalize=True, reduction="mean", **tensors):
    s, targets, same = with_keys(x, keys, normalize, **tensors)
    own, z = F.one_hot(targets, s.shape[1]).bool(), scale * s + bias
    costs = softplus(z.where(~own, -z)).where(own | ~same, 0).sum(1)
    return reduce(costs, torch.ones_like(targets), reduction)


def proxy_anchor_loss(x, labels, weight, margin=0.1, alpha=32, reduction="mean"):
    s, own = similarities(weight, x, True), F.one_hot(labels, len(weight)).bool().T
    near, far = softplus(lse(-alpha * (s - margin), own)), softplus(lse(alpha * (s + margin), ~own))
    costs = near * len(weight) / own.any(1).sum() + far
    return reduce(costs, torch.ones(len(weight)), reduction)


def with_target(x, labels, weight, change, scale=64, reduction="mean", label_smoothing=0.0):
    centres = weight.view(len(weight), -1, weight.shape[-1])
    s = torch.stack([similarities(x, part, True) for part in centres.unbind(1)]).max(0).values
    target = change(s.gather(1, labels[:, None])[:, 0])
    logits = scale * s.scatter(1, labels[:, None], target[:, None])
    return reduce(*cross_entropy(logits, labels, label_smoothing), reduction)


def cosface_loss(x, labels, weight, margin=0.35, **options):
    return with_target(x, labels, weight, lambda cos: cos - margin, **options)


def arcface_loss(x, labels, weight, margin=0.5, cosine_margin=0.0, **options):
    def change(cos):
        m, theta = torch.as_tensor(margin, dtype=torch.float64), cos.acos()
        turned = torch.where(theta <= math.pi - m, (theta + m).cos(), cos - m * m.sin())
        return turned - cosine_margin

    return with_target(x, labels, weight, change, **options)
