"""The docs' snippets run, and their links lead somewhere."""

import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent
EVERY_PAGE = pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"))


@EVERY_PAGE
def test_snippets_run_and_links_resolve(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "snippet"}
    for code in blocks(page, "python"):
        exec(compile(code, page.name, "exec"), namespace)
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_readmes_three_lines_train_a_model():
    model = torch.nn.Linear(5, 4)
    names = {"model": model, "images": torch.randn(12, 5), "labels": torch.arange(12) % 3}
    exec(blocks(ROOT / "README.md", "py")[0], names)
    assert model.weight.grad.any()
