"""The report: one HTML file that needs no other, and runs no script."""

import base64
import io
from typing import Any

import jinja2
import torch

import fastmine
from fastmine.train import review
from fastmine.train.dataset import LabelledImages
from fastmine.train.embedder import Embedder
from fastmine.train.images import in_bytes
from fastmine.train.plots import Group, font_has
from fastmine.train.summary import ROWS


def render(
    title: str,
    figures: dict[str, Any],
    charts: dict[str, bytes],
    groups: list[Group],
    data: LabelledImages,
    model: Embedder,
) -> str:
    embeddings, labels = model.embed(data), torch.from_numpy(data.labels)
    nearest = fastmine.nearest_neighbors(embeddings)[1][:, 0].tolist()

    def card(row: int) -> dict[str, Any]:
        image, buffer = in_bytes(model.framing(data.images[row]), 8), io.BytesIO()
        image.thumbnail((128, 128))
        image.save(buffer, "png")
        return {
            "png": buffer.getvalue(),
            "name": data.names[row],
            "identity": data.identities[row],
            "nearest": data.identities[nearest[row]],
        }

    pages = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    pages.filters["inline"] = lambda png: f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return pages.get_template("report.html").render(
        title=title,
        figures=figures,
        rows=ROWS,
        charts=charts,
        key=[] if font_has(groups) else groups,
        reviewed=len(data),
        card=card,
        triplets=review.hardest_triplets(embeddings, labels, 9),
        scores=review.highest_scores(embeddings, labels, model.recipe.margin, 24),
    )
