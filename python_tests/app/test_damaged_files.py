"""A damaged file is read, or refused with a message that names it; nothing else may happen."""

import gzip
import json

import pytest
import safetensors.torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastmine.app.data.idx import read_idx
from fastmine.app.data.manifest import read_manifest
from fastmine.app.evaluation.pairs import read_pairs
from fastmine.app.runs import storage
from fastmine.train import load_run

IDX = bytes([0, 0, 8, 2, 0, 0, 0, 2, 0, 0, 0, 3, *range(6)])
SAMPLES = {
    "values-idx2-ubyte": (read_idx, IDX),
    "values-idx2-ubyte.gz": (read_idx, gzip.compress(IDX, mtime=0)),
    "pairs.txt": (read_pairs, b"2\t1\na\t1\t2\na\t1\tb\t1\nb\t1\t2\nb\t2\ta\t2\n"),
    "list.csv": (read_manifest, b"path,label\nfaces/p0/p0_0001.png,a\nfaces/p1/p1_0001.png,b\n"),
}
PIECES = [
    b'"',
    b"\n",
    b"\r",
    b",",
    b";",
    b"\t",
    b"#",
    b"-1",
    b"9" * 30,
    "²".encode(),
    b"\0",
    b"\xff",
]
EDITS = st.tuples(
    st.integers(0, 60), st.integers(0, 9), st.sampled_from(PIECES) | st.binary(max_size=3)
)


@pytest.mark.parametrize("name", SAMPLES)
def test_edited_bytes(name, faces):
    (read, sample), path = SAMPLES[name], faces.parent / name
    path.write_bytes(sample)
    assert len(read(path)) > 1

    @settings(max_examples=400)
    @given(st.lists(EDITS, min_size=1, max_size=4))
    def check(edits):
        damaged = bytearray(sample)
        for start, length, piece in edits:
            damaged[start : start + length] = piece
        path.write_bytes(damaged)
        try:
            read(path)
        except ValueError as error:
            assert name in str(error)

    check()


@pytest.mark.usefixtures("without_report")
def test_edited_checkpoint_metadata(cli, faces, tmp_path):
    run = tmp_path / "run"
    cli("train", faces, "--steps", 1, "--out", run)
    path, metadata = run / storage.CHECKPOINT, storage.load_metadata(run)
    tensors = safetensors.torch.load(path.read_bytes())
    values = st.sampled_from([None, -1, 0, 10**30, 2**20, 0.5, "x", "nn1", [], {}, True])

    @settings(max_examples=150)
    @given(st.sampled_from([None, *metadata, *metadata["recipe"], "unknown"]), values)
    def check(key, value):
        edited = {key: value} if key in metadata else {"recipe": metadata["recipe"] | {key: value}}
        text = json.dumps(value if key is None else metadata | edited)
        safetensors.torch.save_file(tensors, path, {"format_version": "3", "fastmine": text})
        try:
            load_run(run)
        except ValueError as error:
            assert "is damaged" in str(error) or (key == "step" and value == 0)

    check()
