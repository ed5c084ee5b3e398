"""The identities in a gallery that are nearest to each probe."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

import fastmine
from fastmine.app.inference.collection import Collection

NEIGHBOURS_AT_ONCE = 2**21


def search(
    gallery: Collection, probes: Collection, top: int, threshold: float
) -> Iterator[dict[str, Any]]:
    """An identity is as near as its nearest image. An image with no label stands for itself."""
    called = np.where(gallery.identities == "", gallery.names.astype(str), gallery.identities)
    labels = torch.from_numpy(np.unique(called, return_inverse=True)[1])
    top, names = min(top, int(labels.max()) + 1), iter(probes.names)
    # Even if the largest identities come first, this many images hold `top` identities.
    k = int(labels.bincount().topk(top - 1).values.sum()) + 1
    for block in probes.embeddings.split(max(NEIGHBOURS_AT_ONCE // k, 1)):
        distances, rows = fastmine.nearest_neighbors(block, gallery.embeddings, k=k)
        places, owners = [], labels[rows]
        for _ in range(top):
            nearest, at = distances.min(1, keepdim=True)
            columns = nearest[:, 0].tolist(), rows.gather(1, at)[:, 0].tolist()
            places.append(zip(*columns, strict=True))
            distances.masked_fill_(owners == owners.gather(1, at), torch.inf)
        for found in zip(*places, strict=True):
            matches = [
                {"identity": str(called[row]), "distance": d, "image": str(gallery.names[row])}
                for d, row in found
            ]
            known = matches[0]["identity"] if found[0][0] <= threshold else None
            yield {"probe": next(names), "identity": known, "nearest": matches}


def in_words(result: dict[str, Any], threshold: float) -> str:
    lines = [f"{result['probe']}: {result['identity'] or 'unknown'}"]
    width = max(len(match["identity"]) for match in result["nearest"])
    for match in result["nearest"]:
        far = "  (past the threshold)" if match["distance"] > threshold else ""
        lines.append(
            f"  {match['distance']:.4f}  {match['identity']:{width}}  {match['image']}{far}"
        )
    return "\n".join(lines)
