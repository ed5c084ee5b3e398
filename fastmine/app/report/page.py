"""The report: one HTML file that needs no other, and runs no script."""

import base64
import io
from typing import Any

import jinja2
from PIL import Image

from fastmine.app.data.dataset import LabelledImages
from fastmine.app.evaluation import summary
from fastmine.app.report.plots import Group, font_has
from fastmine.app.runs.recipe import Recipe


def render(
    title: str,
    figures: dict[str, Any],
    charts: dict[str, bytes],
    groups: list[Group],
    data: LabelledImages,
    recipe: Recipe,
    triplets: list[dict],
    suspects: dict,
) -> str:
    def card(row: int) -> dict[str, Any]:
        pixels, buffer = data.read(row, recipe.preprocess), io.BytesIO()
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        image.thumbnail((128, 128))
        image.save(buffer, "png")
        return {"png": buffer.getvalue(), "name": data.names[row], "label": data.identities[row]}

    pages = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    pages.filters["inline"] = lambda png: f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return pages.get_template("page.html").render(
        title=title,
        figures=figures,
        rows=summary.rows,
        charts=charts,
        key=[] if font_has(groups) else groups,
        card=card,
        triplets=triplets,
        suspects=suspects,
    )
