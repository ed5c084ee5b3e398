"""An image's pixels follow from its type, its file and the run's setting, and from nothing else."""

import io
import struct
import tracemalloc

import imagecodecs
import netpbmfile
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from fastmine.app.data.dataset import LabelledImages
from fastmine.app.data.decoding import decode
from fastmine.app.data.preprocessing import Preprocessing
from fastmine.app.data.sources import read_data
from fastmine.app.data.statistics import mean_and_deviation
from fastmine.app.training.defaults import make_recipe
from fastmine.train import load_run

LEVELS = np.linspace(0, 255, 16 * 24).astype(np.uint8).reshape(16, 24)
COLOURS = np.dstack([LEVELS, LEVELS // 2, 255 - LEVELS])


def deepened(levels, bits):
    return (levels / 255 * (2**bits - 1)).round().astype(np.uint16)


def read(source, channels=1, **settings):
    return Preprocessing((16, 24), channels, **settings)(source).squeeze()


def write_png(path, pixels):
    path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(pixels)))


def write_tiff(path, pixels, planar=False, **options):
    if pixels.ndim == 3:
        options |= {"photometric": "rgb", "planarconfig": "separate" if planar else "contig"}
    tifffile.imwrite(path, np.moveaxis(pixels, 2, 0) if planar else pixels, **options)


WRITERS = {
    "a.png": write_png,
    "a.tif": write_tiff,
    "big-endian.tif": lambda path, x: write_tiff(path, x, byteorder=">", compression="lzw"),
    "planar.tif": lambda path, x: write_tiff(path, x, planar=x.ndim == 3),
    "a.jp2": lambda path, x: path.write_bytes(imagecodecs.jpeg2k_encode(x, level=0)),
    "a.pnm": lambda path, x: netpbmfile.imwrite(path, x, maxval=65535),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("levels", [LEVELS, COLOURS], ids=["grey", "colour"])
@pytest.mark.parametrize("bits", [12, None])
def test_16_bit_files_keep_their_levels(tmp_path, name, levels, bits):
    WRITERS[name](path := tmp_path / name, deepened(levels, bits or 16))
    with Image.open(path) as opened, Image.open(io.BytesIO(path.read_bytes())) as in_memory:
        for source in (path, opened, opened, in_memory):
            assert np.array_equal(
                read(source, 1 if levels.ndim == 2 else 3, bit_depth=bits), levels
            )


@pytest.mark.parametrize("bits", [None, 10, 16])
def test_a_range_that_the_file_declares_outranks_the_setting(tmp_path, bits):
    netpbmfile.imwrite(tmp_path / "a.pgm", deepened(LEVELS, 12), maxval=4095)
    netpbmfile.imwrite(tmp_path / "a.ppm", deepened(COLOURS, 12), maxval=4095)
    write_tiff(tmp_path / "a.tif", deepened(LEVELS, 12), bitspersample=12)
    assert np.array_equal(read(tmp_path / "a.pgm", bit_depth=bits), LEVELS)
    assert np.array_equal(read(tmp_path / "a.ppm", 3, bit_depth=bits), COLOURS)
    assert np.array_equal(read(tmp_path / "a.tif", bit_depth=bits), LEVELS)


def test_unusual_layouts_are_right_or_refused(tmp_path):
    deep, path = deepened(LEVELS, 16), tmp_path / "a.tif"
    write_tiff(path, ~deep, photometric="miniswhite")
    assert np.array_equal(read(path), LEVELS)
    write_png(tmp_path / "ink.png", np.dstack([0 * deep, ~deep]))
    assert np.array_equal(read(tmp_path / "ink.png"), LEVELS)
    ink = {"photometric": "minisblack", "planarconfig": "separate", "extrasamples": [2]}
    tifffile.imwrite(path, np.stack([0 * LEVELS, ~LEVELS]), compression="zlib", **ink)
    assert np.array_equal(read(path), LEVELS)
    write_png(tmp_path / "opaque.png", np.dstack([deepened(COLOURS, 12), deep | 65535]))
    assert np.array_equal(read(tmp_path / "opaque.png", 3, bit_depth=12), COLOURS)
    tifffile.imwrite(path, np.stack([deep] * 4), photometric="separated", planarconfig="separate")
    with pytest.raises(ValueError, match="layout of TIFF"):
        read(path)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_turned_files_come_upright(tmp_path, orientation):
    stored = Image.fromarray(LEVELS)
    stored.getexif()[274] = orientation
    upright = np.asarray(ImageOps.exif_transpose(stored))[..., None]
    stored.save(tmp_path / "a.png", exif=stored.getexif())
    write_tiff(tmp_path / "8.tif", LEVELS, extratags=[(274, "H", 1, orientation)])
    write_tiff(tmp_path / "16.tif", LEVELS.astype("u2"), extratags=[(274, "H", 1, orientation)])
    for path in tmp_path.iterdir():
        with Image.open(path) as opened:
            assert np.array_equal(decode(path), upright) and np.array_equal(decode(opened), upright)


def test_a_damaged_tag_does_not_stop_a_sound_photo(tmp_path):
    tags = struct.pack("<HHIHxx", 274, 3, 1, 6)
    tags += struct.pack("<HHI4s", 282, 2, 3, b"72")
    tags += struct.pack("<HHIHxx", 296, 3, 1, 2)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 3) + tags + bytes(4)
    Image.fromarray(np.rot90(LEVELS)).save(tmp_path / "a.jpg", exif=exif, quality=100)
    assert np.abs(read(tmp_path / "a.jpg") - LEVELS.astype(int)).max() <= 2


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "exif", [b"nonsense", b"II*\0", b"II*\0\xff\xff\0\0", b"II*\0\x08\0\0\0\x09"]
)
@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
def test_unreadable_metadata_leaves_the_photo_as_stored(tmp_path, name, exif):
    Image.fromarray(LEVELS).save(tmp_path / name, exif=b"Exif\0\0" + exif, quality=100)
    assert np.abs(read(tmp_path / name) - LEVELS.astype(int)).max() <= 2


def test_no_reading_depends_on_the_brightest_pixel():
    floats = LEVELS / np.float32(255)
    floats[-1, -1] = 1.0000001
    assert np.array_equal(read(floats), LEVELS)
    for dark in (LEVELS // 20, LEVELS // 200):
        assert np.array_equal(read(deepened(dark, 16)), dark)
        assert np.array_equal(read(dark.astype(float), float_max=255), dark)
        assert np.array_equal(read(dark.astype(int)), dark)
    flat = (read(np.full((16, 24), level, np.uint16), bit_depth=16) for level in (255, 256))
    assert [frame.max() for frame in flat] == [1, 1]


@pytest.mark.parametrize(
    ("pixels", "bits", "words"),
    [
        (deepened(LEVELS, 14), 12, "not 0 to 4095; they need --bit-depth 14"),
        (LEVELS.astype(np.int32) * 4, None, "--bit-depth 10"),
        (LEVELS.astype(np.float32), None, "--float-max"),
        (LEVELS.astype(np.int16) - 9, 10, "from -9"),
        ((LEVELS // 2).astype(np.int8) - 9, None, "from -9"),
        (LEVELS * np.float32("nan"), None, "from nan"),
    ],
)
def test_values_that_do_not_fit_are_refused_by_name(tmp_path, pixels, bits, words):
    write_tiff(tmp_path / "scan.tif", pixels)
    with pytest.raises(ValueError, match=f"scan.tif: .*{words}"):
        read_data(tmp_path, need_labels=False).checked(Preprocessing((8, 8), 1, bit_depth=bits))


def test_every_image_is_measured():
    images = np.empty(320, object)
    images[:] = [deepened(LEVELS // 5, 12)] * 320
    images[317] = deepened(COLOURS, 12)
    data = LabelledImages(images, np.arange(320) // 10, np.arange(320))
    recipe = make_recipe({}, data)
    assert (recipe.channels, recipe.bit_depth, recipe.image_size) == (3, 12, (16, 24))
    pixels = data.checked(recipe.preprocess).images
    assert np.array_equal(pixels[317], COLOURS) and np.array_equal(pixels[0, ..., 0], LEVELS // 5)
    assert mean_and_deviation(data, recipe.preprocess) == pytest.approx(
        (pixels.mean(), pixels.std())
    )

    images[5] = LEVELS
    with pytest.raises(ValueError, match="Pass --bit-depth 12"):
        make_recipe({}, data)
    assert make_recipe({"bit_depth": 16}, data).bit_depth == 16


def test_the_mean_takes_bounded_memory():
    images = np.broadcast_to(np.uint8(7), (48, 1024, 1024, 1))
    data = LabelledImages(images, np.arange(48), np.arange(48))
    tracemalloc.start()
    found = mean_and_deviation(data, Preprocessing((1024, 1024), 1))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == (7, 0) and peak < images.size


def test_fits():
    tall = np.full((16, 8), 50, np.uint8)
    tall[:4], tall[-4:] = 255, 0
    pad, crop, stretch = (Preprocessing((8, 8), 1, fit)(tall) for fit in ("pad", "crop", "stretch"))
    assert (crop == 50).all() and (stretch[0] == 255).all() and (stretch[-1] == 0).all()
    assert pad[0, :, 0].tolist() == [128, 128, 255, 255, 255, 255, 128, 128] and pad[-1, 4] == 0


@pytest.mark.usefixtures("without_report")
def test_the_run_prints_and_keeps_its_reading(cli, tmp_path):
    data, run = tmp_path / "d.npz", tmp_path / "run"
    np.savez(data, x=deepened(np.stack([LEVELS] * 4), 12), y=[0, 0, 1, 1])
    printed = cli("train", data, "--out", run, "--steps", 1, "--image-size", "12x6", "--augment")
    assert "12 bits" in printed and "12x6 in grey, by --fit pad" in printed
    deep, plain = load_run(run).embed([deepened(LEVELS // 5, 12), LEVELS // 5])
    assert deep.allclose(plain, atol=1e-6)

    np.savez(data, x=deepened(LEVELS // 5, 16)[None])
    embed = ["embed", run, data, "--out", tmp_path / "e.npz"]
    assert "#0: its pixels run from 0 to 13107" in cli(*embed, status=1)
    cli(*embed, "--bit-depth", 16)
    np.testing.assert_allclose(np.load(tmp_path / "e.npz")["embeddings"][0], plain, atol=1e-6)


def test_bytes_in_a_wider_type_say_nothing_of_16_bit_files():
    data = LabelledImages(np.stack([COLOURS] * 4).astype(int), np.arange(4) // 2, np.arange(4))
    preprocess = make_recipe({}, data).preprocess
    for image in (data.images[0], deepened(COLOURS, 16)):
        assert np.array_equal(preprocess(image), COLOURS)


@pytest.mark.parametrize("bits", [8, 12])
def test_colour_that_pillow_has_cut_to_8_bits_is_refused(tmp_path, bits):
    write_png(tmp_path / "a.png", deepened(COLOURS, bits))
    with Image.open(tmp_path / "a.png") as image:
        image.load()
        with pytest.raises(ValueError, match="give its path"):
            read(image, 3, bit_depth=bits)


def test_a_4_bit_jpeg_2000_reaches_white(tmp_path):
    (tmp_path / "a.jp2").write_bytes(imagecodecs.jpeg2k_encode(LEVELS // 17, 0, bitspersample=4))
    assert np.array_equal(read(tmp_path / "a.jp2"), LEVELS // 17 * 17)


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_heic_photo_comes_upright(tmp_path, orientation):
    stored = Image.fromarray(np.rot90(COLOURS) if orientation == 6 else COLOURS)
    stored.getexif()[274] = orientation
    stored.save(tmp_path / "a.HEIC", quality=-1, chroma=444, exif=stored.getexif().tobytes())
    assert np.abs(read(tmp_path / "a.HEIC", 3) - COLOURS.astype(int)).max() <= 3


def test_a_deep_grey_heic_declares_its_range(tmp_path):
    Image.fromarray(deepened(LEVELS, 16)).save(tmp_path / "a.heic", quality=-1)
    assert np.abs(read(tmp_path / "a.heic", bit_depth=12) - LEVELS.astype(int)).max() <= 1


def test_a_raw_files_preview_is_not_taken_for_the_photo(tmp_path):
    write_tiff(tmp_path / "a.dng", COLOURS, extratags=[(50706, "B", 4, (1, 4, 0, 0))])
    with pytest.raises(ValueError, match="raw file"):
        read(tmp_path / "a.dng")


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_a_jpeg_may_lack_its_end_marker_and_nothing_else(tmp_path, options):
    noise = np.random.default_rng(0).integers(0, 256, (32, 24, 3), np.uint8)
    Image.fromarray(noise).save(path := tmp_path / "a.jpg", quality=50, **options)
    content, whole = path.read_bytes(), decode(path)
    for missing in (1, 2):
        path.write_bytes(content[:-missing])
        assert np.array_equal(decode(path), whole)
    for length in range(content.index(b"\xff\xda"), len(content) - 4):
        path.write_bytes(content[:length])
        with pytest.raises(ValueError):
            decode(path)
