import importlib
import sys

import pytest


@pytest.mark.parametrize(
    ("module", "library", "extra"),
    [
        ("pml", "pytorch_metric_learning", "pml"),
        (
            "sentence_transformers",
            "sentence_transformers.sentence_transformer.losses",
            "sentence-transformers",
        ),
    ],
)
def test_a_missing_library_gives_the_install_command(monkeypatch, module, library, extra):
    monkeypatch.delitem(sys.modules, f"fastmine.compat.{module}", raising=False)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ModuleNotFoundError, match=rf'pip install "\.\[{extra}\]"'):
        importlib.import_module(f"fastmine.compat.{module}")
