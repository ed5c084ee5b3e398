"""The figures of `evaluate`, with a model whose distances can be worked out by hand."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from fastmine.app.commands import training
from fastmine.app.data.preprocessing import Preprocessing
from fastmine.app.runs import storage


@pytest.fixture
def evaluate(cli, tmp_path, monkeypatch):
    """Each row is a grey level, a label and perhaps a camera. The level is the embedding."""
    model = SimpleNamespace(
        preprocess=Preprocessing((1, 1), 1),
        embed=lambda data: torch.from_numpy(data.images).flatten(1).float(),
    )
    monkeypatch.setattr(training, "open_run", lambda *_: model)
    monkeypatch.chdir(tmp_path)
    storage.save_checkpoint(tmp_path, {}, {"training_set": {}})

    def write(name, rows):
        lines = [",".join(["path", "label", "camera"][: len(rows[0])])]
        for level, *cells in rows:
            Image.fromarray(np.full((1, 1), level, np.uint8)).save(f"{name}{level}.png")
            lines.append(",".join([f"{name}{level}.png", *map(str, cells)]))
        (tmp_path / f"{name}.csv").write_text("\n".join(lines), "utf-8")
        return f"{name}.csv"

    def run(queries, gallery=None, *options, status=0):
        files = [write("q", queries), *(["--gallery", write("g", gallery)] if gallery else [])]
        printed = cli("evaluate", tmp_path, *files, *options, status=status)
        return json.loads(printed[printed.index("{") :]) if "--json" in options else printed

    return run


@pytest.mark.parametrize("number", [int, float])
def test_market_1501s_rule_ignores_the_own_camera_and_junk(evaluate, number):
    rows = [(10, 7, "c1"), (11, 7, "c1"), (12, -1, "c2"), (13, 8, "c1"), (14, 7, "c2")]
    rows = [(grey, number(label), camera) for grey, label, camera in rows]
    query, gallery = rows[:1], rows[1:]
    figures = evaluate(query, gallery, "--json")
    assert (figures["recall_at_1"], figures["map"], figures["minp"]) == (0, 0.5, 0.5)
    figures = evaluate([row[:2] for row in query], [row[:2] for row in gallery], "--json")
    assert (figures["recall_at_1"], figures["map"], figures["minp"]) == (1, 0.75, 0.5)


def test_cameras_count_without_a_gallery_too(evaluate):
    rows = [(10, "a", 1), (11, "a", 1), (20, "b", 1), (50, "a", 2)]
    assert evaluate(rows, None, "--json")["recall_at_1"] == 0
    assert "two cameras" in evaluate(rows[:3], status=1)


@pytest.mark.parametrize(
    ("gallery", "words"),
    [
        ([(11, "a")], "Only DATA has a camera column"),
        ([(11, "a", 2), (12, "b", "")], "no camera for g12.png"),
        ([(10, "a", 2)], "same picture"),
    ],
)
def test_doubtful_cameras_are_refused(evaluate, gallery, words):
    assert words in evaluate([(10, "a", 1)], gallery, status=1)


@pytest.mark.parametrize(("asked", "known"), [("7", "0007"), ("7", "7.0"), ("ada", "Ada")])
def test_a_name_that_the_gallery_spells_otherwise_is_no_stranger(evaluate, asked, known):
    queries, gallery = [(10, asked), (90, "1200")], [(11, known), (91, "1200")]
    assert f"{asked!r} the same as the gallery's {known!r}" in evaluate(queries, gallery, status=1)


def test_open_set_figures(evaluate):
    gallery = [(0, "a"), (100, "b")]
    queries = [(1, "a"), (115, "b"), (10, "v"), (20, "w"), (30, "x"), (40, "y")]
    figures = evaluate(queries, gallery, "--fpir", 0.25, "--fpir", 0.01, "--json")
    assert (figures["strangers"], figures["fpir"], figures["tpir"]) == (4, 0.25, 1)
    assert 15**2 <= figures["fpir_threshold"] < 20**2
    assert figures["rates"][1] == {"fpir": 0.01, "tpir": None, "fpir_threshold": None}
    printed = evaluate(queries, gallery)
    assert "mINP" in printed and "too few strangers" in printed and "--threshold" not in printed


def test_several_rates_without_a_gallery(evaluate):
    rows = [(0, "a"), (1, "a"), (4, "b"), (9, "b")]  # the impostors lie 3, 4, 8 and 9 apart
    figures = evaluate(rows, None, "--far", 0.25, "--far", 0.5, "--json")
    assert [rate["val_at_far"] for rate in figures["rates"]] == [0.5, 1]
    assert (figures["far"], figures["val_at_far"]) == (0.25, 0.5)
    assert evaluate(rows).count("VAL at FAR") == 3
    assert "needs --gallery" in evaluate(rows, None, "--fpir", 0.1, status=1)
    assert "cannot go with --gallery" in evaluate(rows, rows, "--far", 0.1, status=1)
