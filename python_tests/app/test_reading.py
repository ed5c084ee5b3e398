import gzip
import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image

from fastmine.app.data import dataset
from fastmine.app.data.holdout import hold_out
from fastmine.app.data.manifest import read_manifest
from fastmine.app.data.preprocessing import Preprocessing
from fastmine.app.data.sources import read_data
from fastmine.app.evaluation.pairs import locate_pairs, read_pairs

RAMP = np.arange(0, 256, 4, dtype=np.uint8).reshape(8, 8)
GREY = Preprocessing((8, 8), 1)


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("grey.PNG", Image.fromarray(RAMP)),
        ("colour.bmp", Image.fromarray(RAMP).convert("RGB")),
        ("palette.gif", Image.fromarray(RAMP).convert("P")),
        ("opaque.png", Image.fromarray(RAMP).convert("RGBA")),
        ("ink.png", Image.fromarray(np.stack([0 * RAMP, 255 - RAMP], -1))),
        ("deep.png", Image.fromarray(RAMP.astype(np.uint16) * 257)),
        ("shallow.tif", Image.fromarray(RAMP.astype(np.int32))),
        ("deep.pgm", Image.fromarray(RAMP.astype(np.uint16) * 257)),
        ("deep.tif", Image.fromarray((RAMP.astype(np.uint16) * 257).astype(">u2"))),
        ("float.tif", Image.fromarray(RAMP / np.float32(255))),
        ("print.tif", Image.fromarray(RAMP).convert("CMYK")),
    ],
)
def test_every_kind_of_image_gives_the_same_pixels(tmp_path, name, image):
    image.save(tmp_path / name)
    assert np.array_equal(Preprocessing((8, 8), 3)(tmp_path / name), RAMP[..., None].repeat(3, 2))


def test_clutter_is_ignored_and_accents_are_one_name(faces):
    for clutter in (".DS_Store", "README", "p0/notes.txt", "p0/._p0_0001.png", "p1/Thumbs.db"):
        (faces / clutter).write_bytes(b"not an image")
    shutil.copytree(faces / "p0", faces / ".trash")
    (faces / "p0" / "loop").symlink_to(faces)
    (faces / "p2").rename(faces / "Zoe\u0308")
    data = read_data(faces).checked(GREY)
    assert len(data) == 48
    assert sorted(set(data.identities))[:2] == ["Zo\u00eb", "p0"]


@pytest.mark.parametrize("where", ["p0", ".."])
def test_a_folder_at_the_wrong_depth_is_refused(faces, where):
    with pytest.raises(ValueError, match="one subfolder an identity"):
        read_data(faces / where)


def test_a_stray_picture_does_not_hide_the_wrong_depth(faces):
    shutil.copy(faces / "p0/p0_0001.png", faces / "preview.png")
    with pytest.raises(ValueError, match=r"lie like .*p0_0001"):
        read_data(faces.parent)
    shutil.copytree(faces / "p1", faces / "p0" / "holiday")
    assert (read_data(faces).identities == "p0").sum() == 12


def test_broken_images_are_all_named_or_skipped(faces):
    cut, empty = faces / "p0/p0_0001.png", faces / "p5/p5_0003.png"
    cut.write_bytes(cut.read_bytes()[:150])
    empty.write_bytes(b"")
    with pytest.raises(ValueError, match=r"(?s)2 of 48.*p0_0001.*p5_0003.*--skip-broken"):
        read_data(faces).checked(GREY)
    kept = read_data(faces).checked(GREY, skip_broken=True)
    assert len(kept) == 46
    assert np.array_equal(kept.images[-1], GREY(faces / kept.names[-1]))


@pytest.mark.threaded
def test_threads_decode_the_same_pixels(faces, monkeypatch):
    monkeypatch.setattr(dataset, "SECONDS_WORTH_THREADS", 0)
    data = read_data(faces)
    assert np.array_equal(data.checked(GREY).images, [GREY(file) for file in data.images])


def test_data_too_large_to_keep_is_read_when_needed(faces, monkeypatch):
    kept = read_data(faces).checked(GREY)
    monkeypatch.setattr(dataset, "CACHE_BYTES", 100)
    lazy, rows = read_data(faces).checked(GREY), np.array([40, 3])
    assert isinstance(lazy.images[0], str)
    assert lazy.pixels(rows, GREY).equal(kept.pixels(rows, GREY))


@pytest.mark.parametrize(
    "text",
    [
        "path,label\na/1.jpg,Zoë\nb/2.JPG,Bo",
        "a/1.jpg,Zoë\nb/2.JPG,Bo\n",
        '\ufeffFaces, spring\r\n\r\nLabel;File Name\r\n Zoë ;a\\1.jpg\r\n;\r\n"Bo";b\\2.JPG\r\n',
        "\tpath\tage\tperson\n0\ta/1.jpg\t30\tZoe\u0308\n1\tb/2.JPG\t41\tBo\n",
        "./a//1.jpg,Zoë\na/1.jpg,Zoë\n.\\b\\2.JPG,Bo\n",
        "Bild,Wer,\na/1.jpg,Zoë,\na/1.jpg,Zoë,\nb/2.JPG,Bo,\n",
    ],
)
def test_manifests_as_people_save_them(tmp_path, text):
    (tmp_path / "m.csv").write_bytes(text.encode())
    expected = {"a/1.jpg": "Zoë", "b/2.JPG": "Bo"}
    assert read_manifest(tmp_path / "m.csv").labels == expected


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"1.jpg,ada\n2.jpg,\n", "line 2: 2.jpg has no label"),
        (b"1.jpg,ada\n1.jpg,bo\n", "labelled both"),
        (b"1.jpg,ada\n2.jpg,Ada\n", "'Ada' the same as 'ada'"),
        (b"1.jpg;1001\n2.jpg;1 001\n", "'1 001' the same as '1001'"),
        (b"1.jpg,12\n2.jpg,12.0\n", "'12.0' the same as '12'"),
        ("1.jpg,ada\n2.jpg,ada\u200b\n".encode(), "the same as 'ada'"),
        (b"1.jpg,ada\n2.jpg,#N/A\n", "line 2: '#N/A' looks like a lost label"),
        (b"1.jpg,1.23457E+11\n", "lost label"),
        (b"nan/1.jpg,nan\nfernando/1.jpg,nan\n", "line 2: 'nan' looks like a lost label"),
        (b"nan/1.jpg,Nan\nnan/2.jpg,nan\n", "'nan' the same as 'Nan'"),
        (b"1.jpg,ada,30\n", "2 columns"),
        (b"path,label\n1.jpg,Smith, Ada\n", "more cells than headings"),
        (b"path,label\n1,ada\n2.jpg,ada\n", "line 2: '1' is not"),
        (b"1.jgp,ada\n2.jpg,ada\n", "first row has the label 'ada'"),
        (b"1.jpg,Zo\xeb\n", "UTF-8"),
        (b"", "names no image"),
    ],
)
def test_doubtful_manifests_are_refused(tmp_path, content, words):
    (tmp_path / "m.csv").write_bytes(content)
    with pytest.raises(ValueError, match=words):
        read_manifest(tmp_path / "m.csv")


def test_real_labels_that_resemble_spoilt_ones_are_kept(tmp_path):
    labels = ["Nan", "Na", "12E4", "120000", "1", "①", "R", "ℝ", "\ue001", "\ue002", "\U000323b0"]
    expected = {f"{row}.jpg": label for row, label in enumerate(labels)}
    expected |= {"null/1.jpg": "null", "Null_02.jpg": "null"}
    (tmp_path / "m.csv").write_text("".join(f"{a},{b}\n" for a, b in expected.items()), "utf-8")
    assert read_manifest(tmp_path / "m.csv").labels == expected


def test_a_doubtful_label_is_named_once_and_only_where_labels_count(tmp_path):
    labels = ["NaN", "1001", "1 001"] * 9
    (tmp_path / "m.csv").write_text("".join(f"{i}.jpg,{x}\n" for i, x in enumerate(labels)))
    with pytest.raises(ValueError) as refusal:
        read_manifest(tmp_path / "m.csv")
    assert str(refusal.value).count("\n") == 2
    assert list(read_manifest(tmp_path / "m.csv", need_labels=False).labels.values()) == labels


@pytest.mark.parametrize(
    "arrays",
    [
        {"images": np.stack([RAMP] * 2), "labels": [5, 3]},
        {"images": np.stack([RAMP] * 2).astype(np.uint16) * 257, "labels": [5, 3]},
        {"X": np.stack([RAMP / 255] * 2)[:, None], "y": ["b", "a"]},
        {"x_train": np.stack([np.dstack([RAMP] * 3)] * 2).astype(int), "y_train": [[1], [0]]},
    ],
)
def test_npz_layouts(tmp_path, arrays):
    np.savez(tmp_path / "d.npz", **arrays)
    data = read_data(tmp_path / "d.npz")
    assert data.labels.tolist() == [1, 0]
    assert np.array_equal(data.pixels(np.array([1]), GREY)[0, 0], RAMP)


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"pictures": RAMP}, "holds pictures"),
        ({"x": RAMP[None], "y": [0, 1]}, "1 images but labels"),
        ({"x": np.zeros((1, 3, 9, 4)), "y": [0]}, "first or last"),
        ({"x": RAMP[None], "y": np.array([{}])}, "plain arrays"),
    ],
)
def test_bad_npz_is_refused(tmp_path, arrays, words):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(ValueError, match=words):
        read_data(tmp_path / "d.npz")


def test_idx_files(tmp_path):
    images = bytes([0, 0, 8, 3, 0, 0, 0, 1, 0, 0, 0, 8, 0, 0, 0, 8]) + RAMP.tobytes()
    (tmp_path / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
    (tmp_path / "t10k-labels.idx1-ubyte").write_bytes(bytes([0, 0, 8, 1, 0, 0, 0, 1, 7]))
    data = read_data(tmp_path, "test")
    assert data.identities.tolist() == [7] and np.array_equal(data.images[0, ..., 0], RAMP)
    (tmp_path / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(images[:-1]))
    with pytest.raises(ValueError, match="63 values"):
        read_data(tmp_path, "test")
    # The broken end is never reached.
    (tmp_path / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(images + bytes(2**22))[:-9])
    with pytest.raises(ValueError, match="more values"):
        read_data(tmp_path, "test")


PAIRS = "2\t1\np0\t1\t2\np0\t1\tp1\t3\np7\t5\t6\np2\t1\tp3\t1\n"


@pytest.mark.parametrize("separator", ["\t", " ", ";"])
def test_pairs_find_their_images_and_folds(faces, separator):
    (faces / "pairs.txt").write_text("My pairs\n\n" + PAIRS.replace("\t", separator))
    pairs = locate_pairs(read_pairs(faces / "pairs.txt"), read_data(faces))
    assert pairs.rows.tolist() == [[0, 1], [0, 8], [46, 47], [12, 18]]
    assert pairs.same.tolist() == [True, False, True, False]
    assert pairs.folds.tolist() == [0, 0, 1, 1]


def test_folds_are_balanced_when_all_matches_come_first(tmp_path):
    (tmp_path / "p.txt").write_text("10 2\n" + "ada 1 2\n" * 20 + "ada 1 bo 1\n" * 20)
    folds = [pair[2] for pair in read_pairs(tmp_path / "p.txt")]
    assert folds[:20] == folds[20:] == sorted([*range(10)] * 2)


def test_pairs_saved_from_a_table_of_floats(tmp_path):
    (tmp_path / "p.csv").write_text("1.0,,,\nada,1.0,2,\nada,1.0,bo,3.0\n")
    sides = [pair[:2] for pair in read_pairs(tmp_path / "p.csv")]
    assert sides == [(("ada", 1), ("ada", 2)), (("ada", 1), ("bo", 3))]


@pytest.mark.parametrize("in_data", ["7", "7.0"])
@pytest.mark.parametrize("in_pairs", ["7", "7.0"])
def test_pairs_find_a_numbered_identity_in_either_spelling(tmp_path, in_data, in_pairs):
    rows = [f"{name},{in_data}" for name in ("1.jpg", "2.jp2", "cover.jp2")]
    (tmp_path / "m.csv").write_text("\n".join([*rows, "b/1.jpg,bo"]))
    (tmp_path / "p.txt").write_text(f"1\n{in_pairs} 1 2\nbo 1 {in_pairs} 2\n")
    pairs = locate_pairs(read_pairs(tmp_path / "p.txt"), read_data(tmp_path / "m.csv"))
    assert pairs.rows.tolist() == [[0, 1], [3, 1]]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (PAIRS[: PAIRS.index("p2")], "announces 2"),
        (PAIRS.replace("\t6", "\tsix"), "line 4"),
        (PAIRS.replace("\t6", "\t9"), "p7 9: no such image"),
        (PAIRS[4:], "start with its counts"),
    ],
)
def test_bad_pairs_are_refused(faces, text, words):
    (faces / "pairs.txt").write_text(text)
    with pytest.raises(ValueError, match=words):
        locate_pairs(read_pairs(faces / "pairs.txt"), read_data(faces))


def test_whole_identities_are_held_out_where_there_are_enough():
    many, few = np.arange(50).repeat(3), np.arange(10).repeat(10)
    held, kind = hold_out(many, None, 0)
    assert kind == "identities" and held.sum() == 15 and not set(many[held]) & set(many[~held])
    held, kind = hold_out(few, None, 0)
    assert kind == "images" and np.bincount(few[held]).tolist() == [2] * 10
    assert hold_out(many, 0, 0)[1] == "nothing"


def test_every_photo_in_a_folder_is_read_or_named(faces, caplog):
    frames = [Image.fromarray(RAMP).convert("RGB")] * 2
    frames[0].save(faces / "p0/stereo.MPO", save_all=True, append_images=frames[1:])
    for name in ("new.jxl", "raw.DNG", "raw.xmp"):
        (faces / "p0" / name).write_bytes(b"x")
    assert "p0/stereo.MPO" in read_data(faces).checked(GREY).names
    assert "p0/new.jxl" in caplog.text and "p0/raw.DNG" in caplog.text and "xmp" not in caplog.text


@pytest.mark.parametrize("names", [("train", "test"), ("bounding_box_train", "query")])
def test_splits_are_not_identities(faces, names):
    (faces / "p0").rename(faces / names[0])
    assert len(read_data(faces)) == 48
    (faces / "p1").rename(faces / names[1])
    with pytest.raises(ValueError, match="look like splits"):
        read_data(faces)
    assert len(read_data(faces, check_labels=False)) == 48  # as when a run resumes


@pytest.mark.parametrize(
    "text",
    [
        "path,label,images\n1.jpg,,2\n2.jpg,,3\n",
        "path,images\n1.jpg,2\n2.jpg,3\n",
        "path,,images\n1.jpg,,2\n2.jpg,,3\n",
        "path,label,age\n1.jpg,,2\n2.jpg,,3\n",
        "path,camera\n1.jpg,2\n2.jpg,3\n",
        "path,name,age\n1.jpg,,2\n2.jpg,,3\n",
        "1.jpg,,2\n2.jpg,,3\n",
    ],
)
def test_no_other_column_stands_in_for_lost_labels(tmp_path, text):
    (path := tmp_path / "m.csv").write_text(text)
    with pytest.raises(ValueError, match="headed 'label'"):
        read_manifest(path)
    assert set(read_manifest(path, need_labels=False).labels.values()) == {""}
    assert set(read_manifest(path, check=False).labels.values()) == {"2", "3"}


def test_cameras_follow_their_images(tmp_path):
    (tmp_path / "m.csv").write_text("Cam ID,file,pid\nc1,1.jpg,7\nc2,2.jpg,8\n")
    second = read_data(tmp_path / "m.csv")[np.array([1])]
    assert (second.identities.tolist(), second.cameras.tolist()) == (["8"], ["c2"])
    (tmp_path / "m.csv").write_text("path,label,camera\n1.jpg,a,01\n2.jpg,a,1.0\n3.jpg,a,00\n")
    assert read_data(tmp_path / "m.csv").cameras.tolist() == ["1", "1", "0"]


@pytest.mark.parametrize(("stored", "written"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_a_csv_file_finds_accents_in_either_form(tmp_path, stored, written):
    file = tmp_path / unicodedata.normalize(stored, "Zoë/all/été.png")
    file.parent.mkdir(parents=True)
    Image.fromarray(RAMP).save(file)
    text = unicodedata.normalize(written, "Zoë/all/été.png,a\nZoë\\all\\été.png,a\n")
    (tmp_path / "m.csv").write_text(text, "utf-8")
    assert len(read_data(tmp_path / "m.csv").checked(GREY)) == 1


@pytest.mark.usefixtures("without_report")
def test_a_run_resumes_beside_photos_that_its_release_could_not_read(cli, faces, tmp_path):
    train = ["train", faces, "--out", tmp_path / "run"]
    cli(*train, "--steps", 1)
    for name in ("a.MPO", "b.heic"):
        Image.fromarray(RAMP).save(faces / "p0" / name)
    cli(*train, "--resume", "--steps", 2)
    Image.fromarray(RAMP).save(faces / "p0" / "c.png")
    assert "not what this run" in cli(*train, "--resume", "--steps", 3, status=1)


def test_a_note_under_the_headings_does_not_make_counts_labels(tmp_path):
    (path := tmp_path / "a.csv").write_text(
        "path,images\ncheck these,later\na.png,2\nb.png,2\n", "utf-8"
    )
    with pytest.raises(ValueError, match="no filled columns that could hold the labels"):
        read_manifest(path)
