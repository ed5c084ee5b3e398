"""What Windows does differently: code pages, patterns, system folders and open files."""

import errno
import shutil
import stat
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from fastmine.app import outputs
from fastmine.app.data.sources import read_data
from fastmine.console import expanded_arguments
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


def test_on_windows_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    (tmp_path / "a.png").touch()
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.setattr(sys, "argv", ["fastmine", "~/*.png", "~/new", "~", "~root"])
    with monkeypatch.context() as windows:
        windows.setattr(sys, "platform", "win32")
        found = expanded_arguments()
    assert [*map(Path, found)] == [tmp_path / "a.png", tmp_path / "new", tmp_path, Path("~root")]


def test_a_drives_own_folders_are_no_identities(faces):
    clean = read_data(faces).names.tolist()
    for name in ("$RECYCLE.BIN", "#recycle", "System Volume Information", "@eaDir"):
        shutil.copytree(faces / "p0", faces / name)
    assert read_data(faces).names.tolist() == clean


@pytest.mark.skipif(not WINDOWS, reason="other systems replace a read-only file")
def test_a_read_only_file_leaves_nothing_that_cannot_be_removed(tmp_path, monkeypatch):
    def refuse(partial, target):
        assert partial.stat().st_mode & stat.S_IWRITE
        raise PermissionError(errno.EACCES, "Access is denied")

    monkeypatch.setattr(outputs, "SECONDS_TO_WAIT", 0)
    monkeypatch.setattr("os.replace", refuse)
    path = tmp_path / "e.npz"
    path.write_bytes(b"old")
    path.chmod(stat.S_IREAD)
    with pytest.raises(OSError, match=r"unchanged.*protected"):
        outputs.write_atomically(path, b"new")
    assert list(tmp_path.iterdir()) == [path]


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
