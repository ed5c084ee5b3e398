"""The folders of csrc/cpu include each other in one direction."""

import re
from pathlib import Path

import pytest

KERNELS = Path(__file__).parents[1] / "csrc" / "cpu"
MAY_INCLUDE = {
    "core": set(),
    "distances": {"core"},
    "search": {"core", "distances"},
    "hinge": {"core", "distances", "search"},
    "softmax": {"core"},
    "importance": {"core"},
}


@pytest.mark.parametrize("folder", sorted(p.name for p in KERNELS.iterdir() if p.is_dir()))
def test_a_folder_includes_only_those_below_it(folder):
    for path in (KERNELS / folder).iterdir():
        included = re.findall(r'#include "(?:cpu|\.\.)/(\w+)/', path.read_text(encoding="utf-8"))
        assert set(included) <= MAY_INCLUDE[folder], path.name
