import pytest
import torch

from python_tests.systems import windows_lacks

SCRIPT = """
from pathlib import Path
import torch
from fastmine.app.ranks import CPU, process_group

def gloo_threads():
    return sum("gloo" in name.read_text() for name in Path("/proc/self/task").glob("*/comm"))

with process_group(CPU):
    # An optimiser imports more of torch, which must not get hold of the group.
    torch.optim.Adam([torch.ones(1, requires_grad=True)]).step()
    assert gloo_threads() or not Path("/proc/self/task").exists()
assert not gloo_threads()
"""


@windows_lacks("fork")
@pytest.mark.skipif(torch.__version__ < "2.13", reason="gloo's threads have no names")
def test_no_thread_outlives_the_group_to_abort_the_exit(torchrun, tmp_path):
    (script := tmp_path / "ranks.py").write_text(SCRIPT, encoding="utf-8")
    torchrun("--start-method=fork", "--run-path", script)
