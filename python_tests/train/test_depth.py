"""Images of 10 to 16 bits keep their 256 levels, and all of a run's are scaled alike."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from fastmine.train import load_run
from fastmine.train.images import Framing
from fastmine.train.recipe import make_recipe
from fastmine.train.sources import read_data

LEVELS = np.arange(256, dtype=np.uint8).reshape(16, 16)


def deepened(levels, bits):
    return (levels / 255 * (2**bits - 1)).round().astype(np.uint16)


def write_colour_png(path, pixels):
    """Pillow cannot write 16-bit colour."""
    kind = 2 if pixels.shape[2] == 3 else 6
    header = struct.pack(">IIBBBBB", pixels.shape[1], len(pixels), 16, kind, 0, 0, 0)
    lines = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    chunks = (
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (b"IHDR" + header, b"IDAT" + lines, b"IEND")
    )
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


@pytest.mark.parametrize("bits", [10, 12, 14, 16])
@pytest.mark.parametrize("form", ["png", "tif", "npz", "colour"])
def test_a_dim_image_is_scaled_like_the_bright_one(tmp_path, bits, form):
    # The bright one is not among those that the survey samples.
    images = np.stack([LEVELS // 5] * 70)
    images[1] = LEVELS
    images = np.stack([images, images // 2, images // 3], -1) if form == "colour" else images
    source = tmp_path / "d.npz" if form == "npz" else tmp_path
    if form == "npz":
        np.savez(source, x=deepened(images, bits), y=np.zeros(70))
    (tmp_path / "ada").mkdir()
    for number, image in enumerate(deepened(images, bits)):
        if form == "colour":
            write_colour_png(tmp_path / f"ada/{number:02}.png", image)
        elif form != "npz":
            Image.fromarray(image).save(tmp_path / f"ada/{number:02}.{form}")
    data = read_data(source)
    recipe = make_recipe({}, data)
    assert recipe.bit_depth == bits
    assert np.array_equal(data.checked(recipe.framing).images.squeeze(), images)


@pytest.mark.parametrize("alpha", [[], [np.full((16, 16), 65535)]])
def test_deep_colour_is_the_same_by_path_and_as_an_opened_image(tmp_path, alpha):
    colours = np.dstack([LEVELS, LEVELS // 2, LEVELS // 3])
    write_colour_png(tmp_path / "a.png", np.dstack([deepened(colours, 12), *alpha]))
    with Image.open(tmp_path / "a.png") as opened:
        for source in (tmp_path / "a.png", opened, opened):
            assert np.array_equal(Framing(16, 3, 12)(source), colours)


def test_an_image_deeper_than_the_runs_is_not_clipped():
    assert np.array_equal(Framing(16, 1, 12)(deepened(LEVELS, 16))[..., 0], LEVELS)


def test_negative_pixels_are_refused(tmp_path):
    Image.fromarray(LEVELS.astype(np.int32) - 9).save(tmp_path / "scan.tif")
    with pytest.raises(ValueError, match=r"scan.tif: its pixels run from -9"):
        Framing(16, 1)(tmp_path / "scan.tif")


@pytest.mark.usefixtures("without_report")
def test_the_run_remembers_the_depth(cli, tmp_path):
    np.savez(tmp_path / "d.npz", x=deepened(np.stack([LEVELS] * 4), 12), y=[0, 0, 1, 1])
    assert "12 bits" in cli("train", tmp_path / "d.npz", "--out", tmp_path / "run", "--steps", 1)
    deep, plain = load_run(tmp_path / "run").embed([deepened(LEVELS // 5, 12), LEVELS // 5])
    assert deep.allclose(plain, atol=1e-6)
