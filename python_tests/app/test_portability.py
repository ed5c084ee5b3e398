"""What Windows does differently: code pages, patterns and open files."""

import subprocess
import sys
import threading

import pytest

from fastmine.app import outputs
from python_tests.systems import WINDOWS


@pytest.mark.usefixtures("without_report")
def test_unusual_names_reach_the_command_and_come_back_through_a_pipe(cli, faces, tmp_path):
    (faces / "p0").rename(faces / "Łódź 李")
    run = tmp_path / "ран[1] %PATH%"
    cli("train", faces, "--out", run, "--steps", 1)
    (tmp_path / "ран1 %PATH%").mkdir()  # which that name matches, as a pattern
    probes = faces / "Łódź 李" / ("*1.png" if WINDOWS else "p0_0001.png")
    command = [sys.executable, "-m", "fastmine", "search", run, faces, probes]
    done = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    assert "Łódź 李" in done.stdout


def test_a_file_that_is_briefly_open_elsewhere_is_replaced(tmp_path):
    path = tmp_path / "e.npz"
    path.write_bytes(b"old")
    closing = threading.Timer(0.3 * WINDOWS, path.open("rb").close)
    closing.start()
    outputs.write_atomically(path, b"new")
    closing.join()
    assert path.read_bytes() == b"new" and list(tmp_path.iterdir()) == [path]


@pytest.mark.skipif(not WINDOWS, reason="other systems replace an open file")
def test_a_file_that_stays_open_elsewhere_is_kept_and_the_cause_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(outputs, "SECONDS_TO_WAIT", 0.2)
    path = tmp_path / "e.npz"
    path.write_bytes(b"old")
    with path.open("rb"), pytest.raises(OSError, match=r"unchanged.*open in another program"):
        outputs.write_atomically(path, b"new")
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]
