import errno
import itertools
import os
import stat
import subprocess
import sys

import pytest

from fastmine.app.outputs import write_atomically
from python_tests.systems import windows_lacks


def test_of_two_writers_at_once_one_is_refused_and_the_other_is_whole(tmp_path, monkeypatch):
    path, fsync = tmp_path / "e.npz", os.fsync

    def let_another_finish(descriptor):
        monkeypatch.setattr(os, "fsync", fsync)
        write_atomically(path, b"quick", overwrite=False)

    monkeypatch.setattr(os, "fsync", let_another_finish)
    with pytest.raises(OSError, match=r"e\.npz, which is unchanged: File exists"):
        write_atomically(path, b"the slow one", overwrite=False)
    assert path.read_bytes() == b"quick" and list(tmp_path.iterdir()) == [path]


@windows_lacks("modes, and its links need a privilege")
def test_overwriting_keeps_the_mode_and_follows_a_link(tmp_path):
    target, link = tmp_path / "private.npz", tmp_path / "link.npz"
    target.touch(0o600)
    link.symlink_to(target)
    write_atomically(link, b"new")
    assert link.is_symlink() and target.read_bytes() == b"new"
    assert stat.S_IMODE(target.stat().st_mode) == 0o600


@pytest.mark.usefixtures("without_report")
@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("room", [0, 12])
def test_a_full_disk_under_tensorboard_is_named(cli, faces, tmp_path, monkeypatch, room):
    records = itertools.count()

    def write(writer, record):
        if next(records) >= room:
            raise OSError(errno.ENOSPC, "No space left on device")

    train = ["train", faces, "--out", tmp_path / "run", "--steps", 8]
    with monkeypatch.context() as full:
        full.setattr("tensorboard.summary.writer.record_writer.RecordWriter.write", write)
        assert "tensorboard: No space left on device" in cli(*train, status=1)
    cli(*train, "--resume")


def test_what_a_killed_writer_left_goes_at_the_next_write(tmp_path):
    program = """
import os, pathlib
from fastmine.app.outputs import write_atomically
os.fsync = lambda descriptor: os._exit(9)
write_atomically(pathlib.Path({!r}), b"lost")
"""
    killed = subprocess.run([sys.executable, "-c", program.format(str(tmp_path / "a.npz"))])
    assert killed.returncode == 9 and list(tmp_path.glob(".a.npz.*.partial"))
    (tmp_path / ".someone.else.partial").touch()
    write_atomically(tmp_path / "b.npz", b"whole")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".someone.else.partial", "b.npz"]
