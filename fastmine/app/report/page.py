"""The report: one HTML file that needs no other, and runs no script."""

import base64
import io
from typing import Any, NamedTuple

import jinja2
from PIL import Image

from fastmine.app.data.dataset import LabelledImages
from fastmine.app.data.preprocessing import Preprocessing
from fastmine.app.evaluation import summary
from fastmine.app.inference.suspects import Suspect
from fastmine.app.report.hard_examples import Triplet
from fastmine.app.report.plots import Group, font_has

THUMBNAIL = 128, 128
SUSPECTS_SHOWN = 24


class Examples(NamedTuple):
    """The images that the page shows, by their rows in `data`."""

    data: LabelledImages
    preprocess: Preprocessing
    triplets: list[Triplet]
    suspects: dict[int, Suspect]
    remark: str | None  # on the suspects as a whole

    def card(self, row: int) -> dict[str, Any]:
        pixels = self.data.read(row, self.preprocess)
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        image.thumbnail(THUMBNAIL)
        image.save(png := io.BytesIO(), "png")
        name, label = self.data.names[row], self.data.identities[row]
        return {"png": png.getvalue(), "name": name, "label": label}


def render(
    title: str,
    figures: dict[str, Any],
    charts: dict[str, bytes],
    groups: list[Group],
    examples: Examples,
) -> str:
    pages = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    pages.filters["inline"] = lambda png: f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return pages.get_template("page.html").render(
        title=title,
        figures=figures,
        rows=summary.rows,
        charts=charts,
        key=[] if font_has(groups) else groups,
        examples=examples,
        suspects=list(examples.suspects.items())[:SUSPECTS_SHOWN],
    )
