"""Hugging Face models, as tiny random ones that are saved to a folder."""

import json
import shutil
import sys

import pytest
import safetensors.torch
import torch
import transformers

from fastmine.app.data.sources import read_data
from fastmine.app.ranks import Ranks
from fastmine.app.runs import storage
from fastmine.app.training.defaults import make_recipe
from fastmine.app.training.results import write_results
from fastmine.app.training.trainer import Trainer
from fastmine.models.pretrained import CLASSES, Pretrained, describe
from fastmine.train import load_run

TRANSFORMER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TRANSFORMER |= {"intermediate_size": 16, "patch_size": 8, "image_size": 48}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2, "groups_width": 8}
MEAN, DEVIATION = torch.tensor([0.3, 0.4, 0.5]), torch.tensor([0.1, 0.2, 0.3])

pytestmark = pytest.mark.usefixtures("without_report")


def save_model(folder, kind, size=64, **changes):
    settings = STAGES if kind.startswith(("conv", "re")) else TRANSFORMER
    settings = {"depth_multiplier": 0.1} if kind == "mobilenet_v2" else settings
    torch.manual_seed(0)
    model_class = getattr(transformers, CLASSES[kind])
    model = model_class(model_class.config_class(**settings | changes)).eval()
    model.save_pretrained(folder)
    images = {"image_mean": MEAN.tolist(), "image_std": DEVIATION.tolist(), "size": size}
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    return model


@pytest.mark.parametrize("kind", CLASSES)
def test_training_starts_from_the_models_own_features(tmp_path, faces, kind):
    original, data = save_model(tmp_path / "model", kind), read_data(faces)
    recipe = make_recipe({"model": str(tmp_path / "model"), "image_size": 48}, data)
    trainer = Trainer(recipe, data, Ranks())
    pixels = trainer.batches[0].pixels
    found = original((pixels / 255 - MEAN[:, None, None]) / DEVIATION[:, None, None])
    features = found.last_hidden_state[:, 0] if kind in ("vit", "deit") else found.pooler_output
    expected = trainer.model.network.head(features.flatten(1))
    torch.testing.assert_close(trainer.model.train()(pixels), expected, atol=1e-4, rtol=0)
    assert trainer.model(pixels[:2, :, :20, :35]).shape == (2, 128)
    assert trainer.seconds_per_step() > 0


@pytest.mark.parametrize("kind", ["dinov2", "resnet"])
def test_a_run_opens_and_resumes_without_its_source(cli, tmp_path, faces, monkeypatch, kind):
    save_model(source := tmp_path / "model", kind)
    train = ["train", faces, "--model", source, "--steps", 3, "--checkpoint-seconds", 0, "--out"]
    printed = cli(*train, tmp_path / "whole")
    assert "32x32" in printed and "mean 76.5/102.0/127.5" in printed and "supcon" in printed
    step = Trainer.step

    def stopping(trainer, batch, number, progress):
        if number == 2 and source.exists():
            shutil.rmtree(source)
            raise OSError("stopped")
        return step(trainer, batch, number, progress)

    monkeypatch.setattr(Trainer, "step", stopping)
    cli(*train, tmp_path / "run", status=1)
    early = load_run(tmp_path / "run").embed(read_data(faces))
    cli(*train, tmp_path / "run", "--resume")
    whole, resumed = (load_run(tmp_path / x).embed(read_data(faces)) for x in ("whole", "run"))
    assert whole.equal(resumed) and not whole.equal(early)


def test_nothing_that_a_run_or_a_model_names_is_loaded(cli, tmp_path, faces):
    save_model(source := tmp_path / "model", "dinov2")
    (source / "own.py").write_text("raise RuntimeError('this ran')")
    named = {"auto_map": {"AutoModel": "own.Model", "AutoConfig": "own.Config"}}
    named |= {"quantization_config": {"quant_method": "none"}, "trust_remote_code": True}
    for key in ("attn_implementation", "_attn_implementation", "_attn_implementation_internal"):
        named[key] = str(source)
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | named))
    cli("train", faces, "--model", source, "--steps", 1, "--out", run := tmp_path / "run")
    expected, metadata = load_run(run).embed(read_data(faces)), storage.load_metadata(run)
    stored, weights = metadata["recipe"]["backbone"]["config"], storage.load_tensors(run, "model")
    assert not stored.keys() & named.keys()
    stored |= named
    storage.save_checkpoint(run, metadata, {"model": weights})
    assert load_run(run).embed(read_data(faces)).equal(expected)
    stored["model_type"] = "timm_wrapper"
    storage.save_checkpoint(run, metadata, {"model": weights})
    with pytest.raises(ValueError, match="'timm_wrapper' but must be"):
        load_run(run)


def test_weights_open_under_the_names_of_an_earlier_transformers(tmp_path):
    original = save_model(tmp_path, "dinov2")
    model = Pretrained(describe(str(tmp_path))["config"])
    # A saved folder keeps the first names, which transformers 5.0 also has in memory.
    saved = safetensors.torch.load_file(tmp_path / "model.safetensors")
    head = {"head.0.weight": model.head[0].weight}
    model.load_state_dict({f"backbone.{name}": x for name, x in saved.items()} | head)
    torch.testing.assert_close(model.backbone.state_dict(), original.state_dict())


def test_an_incomplete_model_is_refused(cli, tmp_path, faces):
    save_model(source := tmp_path / "model", "resnet")
    train = ["train", faces, "--model", source, "--out", tmp_path / "run"]
    weights = safetensors.torch.load((source / "model.safetensors").read_bytes())
    del weights["embedder.embedder.convolution.weight"]
    safetensors.torch.save_file(weights, source / "model.safetensors", {"format": "pt"})
    assert "no fitting weights for embedder" in cli(*train, status=1)
    (source / "preprocessor_config.json").unlink()
    assert "preprocessor_config.json" in cli(*train, status=1)
    assert not (tmp_path / "run").exists()


def test_no_steps_give_the_models_own_features_with_a_threshold(cli, tmp_path, faces, monkeypatch):
    monkeypatch.setattr("fastmine.app.training.run.write_results", write_results)
    original, run = save_model(tmp_path / "model", "resnet"), tmp_path / "run"
    train = ["train", faces, "--model", tmp_path / "model", "--steps", 0, "--out", run]
    assert "would leave untrained" in cli(*train, "--dim", 8, status=1)
    assert "48 images of 8 identities that training never sees" in cli(*train)
    report = (run / "report.html").read_text("utf-8")
    assert "as it is. Validated" in report and "<th>learning rate" not in report
    model, data = load_run(run), read_data(faces)
    pixels = data.pixels(torch.arange(48).numpy(), model.preprocess)
    assert pixels.shape[2:] == (64, 64)
    found = original((pixels / 255 - MEAN[:, None, None]) / DEVIATION[:, None, None])
    expected = torch.nn.functional.normalize(found.pooler_output.flatten(1))
    torch.testing.assert_close(model.embed(data), expected)
    photo = faces / "p0/p0_0001.png"
    assert cli("verify", run, photo, photo).startswith("same")
    assert '"seen_identities": 0' in cli("evaluate", run, faces, "--json")
    monkeypatch.setattr("fastmine.app.training.run.write_results", lambda *_: sys.exit())
    cli("train", faces, "--model", run, "--steps", 1, "--loss", "arcface", "--out", run / "on")
    assert load_run(run / "on").embed(data).shape == expected.shape


def test_a_network_as_it_is_takes_only_galleries_of_its_own_size_and_fit(cli, tmp_path, faces):
    save_model(tmp_path / "model", "resnet")
    train = ["train", faces, "--model", tmp_path / "model", "--steps", 0, "--out"]
    runs = {"first": [], "same": [], "small": ["--image-size", 32], "cut": ["--fit", "crop"]}
    for name, options in runs.items():
        cli(*train, tmp_path / name, *options)
    cli("embed", tmp_path / "first", faces, "--out", gallery := tmp_path / "gallery.npz")
    search = [gallery, faces / "p0/p0_0001.png", "--threshold", 1]
    cli("search", tmp_path / "same", *search)
    for name in ("small", "cut"):
        assert "another model" in cli("search", tmp_path / name, *search, status=1)


def test_it_exports(cli, tmp_path, faces):
    save_model(tmp_path / "model", "dinov2")
    cli("train", faces, "--model", tmp_path / "model", "--steps", 1, "--out", tmp_path / "run")
    assert "(N, 3, 32, 32)" in cli("export", tmp_path / "run", "--out", tmp_path / "a.onnx")


@pytest.mark.parametrize("size", [[64, 32], [64, 16]])
@pytest.mark.parametrize("kind", ["vit", "deit"])
def test_a_tall_transformer_trains_at_its_own_size(cli, tmp_path, faces, kind, size):
    original = save_model(source := tmp_path / "model", kind, image_size=size)
    model, images = Pretrained(describe(str(source))["config"]), torch.randn(2, 3, *size)
    model.load_backbone(str(source))
    torch.testing.assert_close(model.features(images), original(images).last_hidden_state[:, 0])
    train = ["train", faces, "--model", source, "--steps", 1, "--out", tmp_path / "run"]
    assert "takes only --image-size 64x" in cli(*train, "--image-size", 32, status=1)
    assert f"input is 64x{size[1]}" in cli(*train)


@pytest.mark.parametrize("head", [True, False])
def test_siglip_sees_its_own_patches_where_they_leave_a_rim(tmp_path, head):
    shape = {"patch_size": 14, "image_size": 48, "vision_use_head": head}
    original = save_model(tmp_path, "siglip_vision_model", size=48, **shape)
    config, images = describe(str(tmp_path))["config"], torch.randn(2, 3, 48, 48)
    model = Pretrained(config, None)
    model.load_backbone(str(tmp_path))
    found = original(images)
    expected = found.pooler_output if head else found.last_hidden_state.mean(1)
    torch.testing.assert_close(model(images), torch.nn.functional.normalize(expected))

    del config["own_size"]  # as in a run of 0.3.0, whose embeddings must not change
    stored = Pretrained(config, None)
    stored.load_backbone(str(tmp_path))
    padded = torch.nn.functional.pad(images, (4, 4, 4, 4))
    torch.testing.assert_close(stored(images), model(padded))


def test_image_settings_are_found_inside_a_processors_file(tmp_path):
    save_model(tmp_path, "clip_vision_model")
    expected, own_file = describe(str(tmp_path)), tmp_path / "preprocessor_config.json"
    nested = {"image_processor": json.loads(own_file.read_text())}
    (tmp_path / "processor_config.json").write_text(json.dumps(nested))
    own_file.unlink()
    assert describe(str(tmp_path)) == expected


def test_a_timm_model_is_refused_as_such(tmp_path):
    (tmp_path / "config.json").write_text('{"architecture": "resnet18", "pretrained_cfg": {}}')
    with pytest.raises(ValueError, match="timm's format"):
        describe(str(tmp_path))
