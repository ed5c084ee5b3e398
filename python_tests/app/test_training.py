import html
import json
import os
import signal
import subprocess
import sys
import time
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fastmine.app.data.dataset import LabelledImages
from fastmine.app.data.sources import read_data
from fastmine.app.ranks import Ranks, pick_device
from fastmine.app.runs import storage
from fastmine.app.training.augment import apply_warps, draw_warps, vary_exposure
from fastmine.app.training.defaults import demo_options, make_recipe
from fastmine.app.training.trainer import Trainer, even_chunk_size
from fastmine.models.layers import local_contrast
from fastmine.modules import LOSSES
from fastmine.train import Embedder, from_bytes, load_run
from python_tests.systems import WINDOWS, windows_lacks

PLAIN = {"loss": "triplet", "batch_norm": False, "augment": False, "optimizer": "adagrad"}


def assert_same_weights(first, second, tolerance=0.0):
    for group in ("model", "loss"):
        weights = (storage.load_tensors(run, group) for run in (first, second))
        torch.testing.assert_close(*weights, rtol=0, atol=tolerance)


def test_demo_beats_raw_pixels_and_leaves_its_files(cli, tmp_path):
    printed = cli("train", "--out", tmp_path, "--steps", 100)
    assert "scaled down" in printed and "Expected time: about" in printed
    figures = json.loads((tmp_path / "metrics.json").read_text())
    assert figures["map_at_r"] >= 0.9 and figures["recall_at_1"] >= 0.97
    assert 0.5 < figures["raw_pixels"]["map_at_r"] < 0.6
    assert figures["collapse"] is None
    assert (tmp_path / "training.png").read_bytes().startswith(b"\x89PNG")
    logged = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.step for event in logged] == list(range(1, 101))


@pytest.mark.threaded
def test_from_a_folder_to_a_verified_pair(cli, faces, tmp_path):
    run, markup = tmp_path / "run", "&c$^$" if WINDOWS else "<script>$\\x$"
    (faces / "p3").rename(faces / markup)
    cli("train", faces, "--out", run, "--steps", 15)
    page = (run / "report.html").read_text("utf-8")
    assert markup not in page and "<script>" not in page and html.escape(markup) in page

    (tmp_path / "pairs.txt").write_text("2 1\np0 1 2\np0 1 p1 3\np7 5 6\np2 1 p4 1\n")
    assert "8 of 8 identities were seen" in cli("evaluate", run, faces)
    (faces / "p6/p6_0006.png").unlink()
    printed = cli("evaluate", run, faces, "--pairs", tmp_path / "pairs.txt", "--json")
    figures = json.loads(printed[printed.index("{") :])
    assert (figures["pairs"], figures["images"], figures["recall_at_1"]) == (4, 47, 1)

    one, same, other = faces / "p0/p0_0001.png", faces / "p0/p0_0002.png", faces / "p1/p1_0001.png"
    assert "own training identities" in cli("verify", run, one, same, status=1)
    assert "only --far 0.009 or more" in cli("verify", run, one, same, "--far", 0.001, status=1)
    assert cli("verify", run, one, same, "--far", 0.009).startswith("same")
    assert cli("verify", run, one, other, "--far", 0.009).startswith("different")
    assert "gone.png" in cli("verify", run, one, "gone.png", "--threshold", 1, status=1)

    out, expected = tmp_path / "e.npz", load_run(run).embed([one, same])
    cli("embed", run, faces / "p0", "--out", out)
    assert np.load(out)["names"][1] == "p0_0002.png"
    torch.testing.assert_close(torch.from_numpy(np.load(out)["embeddings"][:2]), expected)
    assert "--overwrite" in cli("embed", run, faces / "p0", "--out", out, status=1)
    cli("embed", run, faces / "p0", "--out", out, "--bytes", "--overwrite")
    assert np.load(out)["embeddings"].nbytes == 6 * 128
    assert (from_bytes(np.load(out)["embeddings"][:2]) - expected).abs().max() < 0.003
    assert "Wrote 1 " in cli("embed", run, one, "--out", out, "--overwrite")


def test_a_run_inside_its_data_with_names_that_are_not_utf8(cli, faces):
    try:
        (faces / "p0").rename(faces / os.fsdecode(b"Zo\xeb"))
    except (OSError, UnicodeError):
        pytest.skip("this file system takes only UTF-8 names")
    run = faces / "runs" / "first"
    cli("train", faces, "--out", run, "--steps", 1)
    assert (run / "report.html").exists() and (run / "training.png").exists()
    assert len(read_data(faces)) == 48


@pytest.mark.parametrize(
    ("images", "words"),
    [
        (np.zeros((16, 16), np.uint8), "for one image"),
        (np.zeros((16, 16, 3), np.uint8), "for one image"),
        (Image.new("L", (16, 16)), "for one image"),
        (np.zeros((2, 3, 16, 16), np.uint8), "up to 4 channels"),
        ([torch.zeros(16, 16)], "Pillow image or an array"),
    ],
)
def test_embed_does_not_guess_at_its_images(faces, images, words):
    model = Embedder(make_recipe({}, read_data(faces)))
    assert model.embed(np.zeros((5, 16, 16), np.uint8)).shape == (5, 128)
    with pytest.raises((TypeError, ValueError), match=words):
        model.embed(images)


def test_a_collapse_is_put_into_words(cli, tmp_path):
    np.savez(tmp_path / "d.npz", x=np.ones((12, 8, 8), np.uint8), y=np.arange(12) % 3)
    run = tmp_path / "run"
    printed = cli("train", tmp_path / "d.npz", "--out", run, "--steps", 2, "--mining", "hard")
    assert "has collapsed" in printed and "Try --mining semihard" in printed
    assert "has collapsed" in (run / "report.html").read_text("utf-8")
    assert "cannot tell images apart" in cli("verify", run, "a.png", "b.png", status=1)


@pytest.mark.parametrize(
    "options",
    [
        {"mining": "window"},
        {"mining": "all", "soft": True},
        {"mining": "hard", "optimizer": "adam"},
        {"offline_every": 4, "offline_subset": 40, "optimizer": "adam"},
        {"keep": 0.5, "chunk_size": 16},
        {"mixed_precision": True, "chunk_size": 16},
        {"batch_norm": True, "augment": True, "flip": True, "jitter": True},
        {"model": "small-resnet"},
        {"local_contrast": True, "mirror": True, "flip": True, "keep": 0.5, "dim": 16},
        {"loss": "info_nce", "per_identity": 2},
        {"loss": "sigmoid", "per_identity": 2},
        *({"loss": name} for name in sorted(LOSSES.keys() - {"triplet", "info_nce", "sigmoid"})),
    ],
    ids=str,
)
def test_every_option_learns(faces, options):
    data = read_data(faces)
    common = {"batch_size": 48, "per_identity": 6, "image_size": 8}
    recipe = make_recipe(common | ({} if "loss" in options else PLAIN) | options, data)
    trainer = Trainer(recipe, data.checked(recipe.preprocess), Ranks())
    same = torch.from_numpy(data.labels[:, None] == data.labels)

    def separation():
        distances = torch.cdist(*[trainer.model.embed(trainer.data)] * 2) ** 2
        return distances[~same].mean() - distances[same].mean()

    before = separation()
    for number, batch in enumerate(trainer.load(range(10))):
        trainer.step(batch, number, 0.1)
    assert separation() > before + 0.05


def test_chunks_give_the_gradient_of_the_whole_batch(faces):
    data, gradients = read_data(faces), []
    for chunk_size in (7, 1000):
        trainer = Trainer(make_recipe(PLAIN | {"chunk_size": chunk_size}, data), data, Ranks())
        trainer.step(trainer.batches[0], 0, 0)
        gradients.append([p.grad for p in trainer.model.parameters()])
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("kind", ["mps", "xpu"])
def test_a_gpu_of_any_make_is_chosen(monkeypatch, kind):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device(kind))
    monkeypatch.setattr(torch, "zeros", lambda *_, **__: torch.ones(1))
    assert pick_device(None).type == kind and pick_device("cpu").type == "cpu"


def test_no_float64_is_made_around_the_network(faces):
    """Apple's GPUs have none. The loss has its own test of this, so a plain one stands in."""
    types = set()

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _, arguments=(), options=None):
            result = function(*arguments, **options or {})
            types.add(result.dtype if isinstance(result, torch.Tensor) else None)
            return result

    data = read_data(faces)
    recipe = make_recipe({"model": "nn4", "image_size": 8, "batch_size": 8, "augment": True}, data)
    with Watch():
        trainer = Trainer(recipe, data, Ranks())
        trainer.criterion.forward = lambda embeddings, **_: embeddings[:, 0].sum()
        trainer.step(next(trainer.load(range(1))), 0, 0)
        trainer.restore(trainer.state())
        trainer.model.embed(data[:2])
    assert torch.float32 in types and torch.float64 not in types


@pytest.mark.threaded
def test_workers_load_the_same_batches(faces):
    data = read_data(faces)
    trainer = Trainer(make_recipe({"augment": True}, data), data, Ranks())
    (alone,), (shared,) = (trainer.load(range(1), workers) for workers in (0, 1))
    assert alone.pixels.equal(shared.pixels) and alone.labels.equal(shared.labels)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_only_forked_workers_get_an_array_or_start_again_and_again(faces, monkeypatch, start):
    monkeypatch.setattr("multiprocessing.get_start_method", lambda: start)
    files = read_data(faces)
    array = LabelledImages(np.zeros((8, 16, 16, 1), np.uint8), np.arange(8) // 2, np.arange(8))

    def gains(data, **given):
        return Trainer(make_recipe(given, data), data, Ranks(), new=False).gains_from_workers()

    assert gains(files) and not gains(array)
    assert gains(files, offline_every=5) == gains(array, image_size=8) == (start == "fork")


def test_names_in_any_script_are_left_to_the_browser(cli, faces, tmp_path):
    (faces / "p0").rename(faces / "山田")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph .* missing")
        cli("train", faces, "--out", tmp_path / "run", "--steps", 1)
    assert "<bdi>山田</bdi>" in (tmp_path / "run/report.html").read_text("utf-8")


def test_batch_norm_never_gets_a_nearly_empty_chunk():
    assert even_chunk_size(9, 2, batch_norm=True) == 3
    for count in range(33, 2000):
        size = even_chunk_size(count, 32, batch_norm=True)
        assert 16 <= size <= 32 and (count % size or size) >= size / 2


def test_the_loss_is_supcon_but_for_the_demo_and_the_triplets_options(faces):
    options = {}, {"margin": 0.3}, {"mining": "hard"}, demo_options({}), {"model": "nn4"}
    losses = [make_recipe(given, read_data(faces)).loss for given in options]
    assert losses == ["supcon", *["triplet"] * 4]


def test_defaults_for_faces_are_facenets(faces):
    recipe = make_recipe({"model": "nn2"}, read_data(faces))
    assert (recipe.image_size, recipe.batch_size, recipe.per_identity) == ((224, 224), 1800, 40)
    assert (recipe.optimizer, recipe.mining, recipe.margin) == ("adagrad", "semihard", 0.2)
    assert recipe.rate_at(0) == recipe.rate_at(0.6) == 0.05 > 10 * recipe.rate_at(0.99)


@pytest.mark.parametrize(
    ("count", "sides", "given", "expected"),
    [
        (4000, (250, 250), {}, ("small-resnet", (64, 64), 5000, True)),
        (3000, (256, 128), {}, ("small-resnet", (128, 64), 2500, True)),
        (4000, (32, 128), {}, ("small-cnn", (32, 128), 2500, False)),
        (4000, (32, 32), {}, ("small-cnn", (32, 32), 5000, False)),
        (640, (28, 28), {}, ("small-cnn", (28, 28), 1500, False)),
        (640, (250, 250), {"image_size": 32}, ("small-cnn", (32, 32), 1500, True)),
        (640, (28, 28), {"image_size": 224}, ("nn2", (224, 224), 1500, False)),
    ],
)
def test_defaults_follow_the_data(count, sides, given, expected):
    images = np.broadcast_to(np.uint8(0), (count, *sides, 3))
    recipe = make_recipe(given, LabelledImages(images, np.arange(count) // 10, np.arange(count)))
    assert (recipe.model, recipe.image_size, recipe.steps, recipe.flip) == expected


def test_info_nce_gets_pairs_of_different_identities(faces):
    for path in [*faces.glob("p0/*[2-6].png"), *faces.glob("p1/*[2-6].png")]:
        path.unlink()
    data = read_data(faces)
    batch = Trainer(make_recipe({"loss": "info_nce"}, data), data, Ranks()).batches[0]
    assert batch.labels[::2].equal(batch.labels[1::2])
    assert sorted(batch.labels[::2].tolist()) == [2, 3, 4, 5, 6, 7]


def test_flip_alone_mirrors_or_leaves_each_image():
    before = torch.randint(256, (20, 3, 5, 5), dtype=torch.uint8)
    after = before.clone()
    apply_warps(after, draw_warps(20, np.random.default_rng(0), warp=False, flip=True))
    kept, mirrored = ((after == image).flatten(1).all(1) for image in (before, before.flip(3)))
    assert (kept ^ mirrored).all() and kept.any() and mirrored.any()


def test_a_rigid_warp_keeps_proportions():
    linear = draw_warps(20, np.random.default_rng(0), warp=True, flip=True, rigid=True)[..., :2]
    longest, shortest = torch.linalg.svdvals(linear).T
    torch.testing.assert_close(longest, shortest)
    assert longest.std() > 0.02


def test_relighting_keeps_the_detail_of_a_dark_photo():
    pixels = torch.tensor([0, 8, 16], dtype=torch.uint8).repeat(2, 1, 1, 1)
    vary_exposure(pixels, np.array([[-1.0, 1, -1], [1, -1, 1]]))
    darker, brighter = pixels.flatten(1).tolist()
    assert 0 == darker[0] < darker[1] < darker[2] < 16 < brighter[2]


def test_local_contrast_hardly_changes_with_the_light():
    surface, side_light = 100 + 150 * torch.rand(1, 3, 48, 40), torch.linspace(0.2, 1, 40)
    even, uneven = (local_contrast(surface * light) for light in (1, side_light))
    assert torch.cosine_similarity(even.flatten(), uneven.flatten(), 0) > 0.95
    assert local_contrast(torch.zeros(1, 1, 8, 8)).abs().max() < 1e-4


def test_photos_embed_as_their_mirror_images_do_unless_flips_are_off():
    images = np.random.default_rng(0).integers(256, size=(4, 40, 36, 3), dtype=np.uint8)
    data = LabelledImages(images, np.arange(4) // 2, np.arange(4))
    for given, alike in ({}, True), ({"flip": False}, False):
        model = Embedder(make_recipe(given, data))
        mirrored = model.embed(images[:, :, ::-1].copy())
        assert torch.allclose(model.embed(images), mirrored, atol=1e-5) == alike


def test_a_tall_picture_turns_without_changing_shape():
    pixels = torch.zeros(1, 1, 16, 8, dtype=torch.uint8)
    pixels[..., 4:12, :] = square = torch.randint(256, (8, 8), dtype=torch.uint8)
    apply_warps(pixels, torch.tensor([[[0.0, -1, 0], [1, 0, 0]]]))
    assert pixels[0, 0, 4:12].equal(square.rot90())


@pytest.mark.usefixtures("without_report")
class TestRunFolder:
    def test_killed_and_resumed_ends_with_the_same_weights(self, cli, faces, tmp_path):
        run = tmp_path / "killed"
        options = [faces, "--steps", 40, "--augment", "--batch-norm", "--optimizer", "adam"]
        cli("train", *options, "--out", tmp_path / "whole")
        # Saving at every step makes it likely that the kill lands in a write.
        arguments = map(str, [*options, "--out", run, "--checkpoint-seconds", 0])
        start = f"import torch, fastmine.app.cli; torch.set_num_threads({torch.get_num_threads()})"
        command = [sys.executable, "-c", f"{start}; fastmine.app.cli.main()", "train", *arguments]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            while not (run / storage.CHECKPOINT).exists() or storage.load_metadata(run)["step"] < 3:
                assert process.poll() is None
                time.sleep(0.005)
            process.kill()
        assert storage.load_metadata(run)["step"] < 40
        assert "--resume" in cli("verify", run, "a.png", "b.png", status=1)
        (run / f".{storage.CHECKPOINT}.0123.partial").touch()
        # Logs are read in the order of their names, which tell the time only to the second.
        next((run / "tensorboard").iterdir()).rename(run / "tensorboard/events.out.tfevents.0")
        cli("train", faces, "--out", run, "--resume")
        assert not list(run.glob(".*.partial"))
        logged = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("train/loss")
        steps = [event.step for event in logged]
        assert steps == sorted(set(steps)) and steps[-1] == 40
        assert_same_weights(run, tmp_path / "whole")

    @pytest.mark.parametrize(
        "option", [("--offline-every", 4), ("--keep", 0.5), ("--loss", "arcface", "--jitter")]
    )
    def test_stopped_before_any_step_it_resumes_exactly(
        self, cli, faces, tmp_path, monkeypatch, option
    ):
        options = [faces, "--steps", 6, "--image-size", 8, "--flip", *option]
        cli("train", *options, "--out", tmp_path / "whole")
        step, stopped = Trainer.step, set()

        def stopping(trainer, batch, number, progress):
            if number not in stopped:
                stopped.add(number)
                raise OSError("stopped")
            return step(trainer, batch, number, progress)

        monkeypatch.setattr(Trainer, "step", stopping)
        resume = ["--out", tmp_path / "run", "--resume", "--checkpoint-seconds", 0]
        for status in [1] * 6 + [0]:
            cli("train", *options, *resume, status=status)
        assert_same_weights(tmp_path / "run", tmp_path / "whole")

    @windows_lacks("limit on a file's size")
    def test_full_disk_leaves_the_last_checkpoint_whole(self, cli, faces, tmp_path):
        import resource

        run = tmp_path / "run"
        cli("train", faces, "--out", run, "--steps", 2)
        before = (run / storage.CHECKPOINT).read_bytes()
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
        # The system now fails a write halfway through, as a full disk does.
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
        try:
            printed = cli("train", faces, "--out", run, "--steps", 4, "--resume", status=1)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert "which is unchanged" in printed
        assert (run / storage.CHECKPOINT).read_bytes() == before
        assert not list(run.glob(".*.partial"))

    @pytest.mark.parametrize("steps", [1, 2], ids=["found by validation", "found by saving"])
    def test_diverging_leaves_the_last_checkpoint(self, cli, faces, tmp_path, monkeypatch, steps):
        run, step = tmp_path / "run", Trainer.step

        def diverging(trainer, *arguments):
            loss = step(trainer, *arguments)
            next(trainer.model.parameters()).data.fill_(torch.nan)
            return loss

        monkeypatch.setattr(Trainer, "step", diverging)
        options = ["--out", run, "--steps", steps, "--checkpoint-seconds", 0]
        assert "Training diverged" in cli("train", faces, *options, status=1)
        assert all(x.isfinite().all() for x in storage.load_tensors(run, "model").values())

    def test_nothing_is_overwritten_unasked(self, cli, faces, tmp_path):
        run = tmp_path / "run"
        train = ["train", faces, "--steps", 1, "--out"]
        cli(*train, run)
        before = (run / storage.CHECKPOINT).read_bytes()
        assert "--resume" in cli(*train, run, status=1)
        assert "other files" in cli(*train, faces, "--resume", status=1)
        assert "--seed is 1 but was 0" in cli(*train, run, "--resume", "--seed", 1, status=1)
        with storage.locked(run):
            assert "Another process" in cli(*train, run, "--resume", status=1)
        cli(*train, run, "--numbered", "--seed", 1)
        assert storage.load_metadata(tmp_path / "run-2")["recipe"]["seed"] == 1
        (faces / "p0/p0_0001.png").unlink()
        assert "not what this run was trained on" in cli(*train, run, "--resume", status=1)
        assert (run / storage.CHECKPOINT).read_bytes() == before

    @pytest.mark.parametrize(
        ("options", "words"),
        [
            (["--model", "nn9"], "'nn1'"),
            (["--mining", "semi-hard"], "'semihard'"),
            (["--loss", "arc"], "'arcface'"),
            (["--loss", "supcon", "--margin", 1], "--margin does not apply"),
            (["--loss", "cosface", "--mining", "hard"], "--mining does not apply"),
            (["--steps", 0], "must be pretrained or a run"),
            (["--steps", -1], "--steps"),
            (["--dim", 1], "--dim is 1"),
            (["--dim", 10**9], "--dim is"),
            (["--steps", 10**30], "--steps"),
            (["--image-size", 1025], "1 to 1024"),
            (["--image-size", "8x"], "128x64"),
            (["--fit", "fill"], "'stretch'"),
            (["--float-max", 0], "--float-max is 0"),
            (["--bit-depth", 17], "--bit-depth is 17"),
            (["--holdout", 7], "--holdout is 7"),
            (["--keep", 0.5, "--batch-norm"], "--batch-norm"),
            (["--device", "abacus"], "--device abacus"),
        ],
    )
    def test_bad_options_are_named_before_anything_is_written(self, cli, faces, options, words):
        assert words in cli("train", faces, "--out", faces / "run", *options, status=1)
        assert not (faces / "run").exists()

    def test_two_ranks_train_the_weights_of_one(self, cli, torchrun, faces, tmp_path):
        options = [faces, "--steps", 3, "--batch-size", 25, "--jitter", "--loss", "arcface"]
        options += ["--chunk-size", 8, "--no-batch-norm", "--optimizer", "adagrad"]
        options += ["--learning-rate", 1e-4]
        cli("train", *options, "--out", tmp_path / "one")
        printed = torchrun("-m", "fastmine", "train", *options, "--out", tmp_path / "two")
        assert printed.count("MAP@R") == 1
        assert_same_weights(tmp_path / "one", tmp_path / "two", 1e-5)
        sums = storage.load_tensors(tmp_path / "two", "optimizer")["8/sum"]
        assert sums.shape == (8, 128) and sums.max() > 1e-3  # the classes' rows are trained too


def test_pickles_and_other_versions_are_not_loaded(tmp_path):
    torch.save({"weight": torch.ones(1)}, tmp_path / storage.CHECKPOINT)
    with pytest.raises(ValueError, match="not a checkpoint"):
        load_run(tmp_path)
    later = {"format_version": "5"}
    safetensors.torch.save_file({"weight": torch.ones(1)}, tmp_path / storage.CHECKPOINT, later)
    with pytest.raises(ValueError, match="format version 5"):
        load_run(tmp_path)


def test_a_missing_extra_names_the_install_command(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "typer", None)
    assert 'pip install ".[train]"' in cli("--help", status=1)
