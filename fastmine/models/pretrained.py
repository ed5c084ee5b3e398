"""A Hugging Face vision model under an embedding layer. It needs the `pretrained` extra."""

import inspect
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastmine.extras import require
from fastmine.models.layers import UnitLength

# The class in transformers for each `model_type`. No other is ever built, since a configuration
# could otherwise name code to download and run.
CLASSES = {
    "clip_vision_model": "CLIPVisionModel",
    "convnext": "ConvNextModel",
    "convnextv2": "ConvNextV2Model",
    "deit": "DeiTModel",
    "dinov2": "Dinov2Model",
    "dinov2_with_registers": "Dinov2WithRegistersModel",
    "mobilenet_v2": "MobileNetV2Model",
    "regnet": "RegNetModel",
    "resnet": "ResNetModel",
    "siglip_vision_model": "SiglipVisionModel",
    "vit": "ViTModel",
}
# Their pooling layer is not among a classifier's weights, so the class token is used.
WITHOUT_POOLER = ("deit", "vit")
SMALLEST_SIDE = 32  # five halvings need this many pixels


def describe(name: str) -> dict[str, Any]:
    """A model's architecture, and its images' size, mean and deviation in levels of 0 to 255.

    With "fixed_size", it takes no other size.
    """
    transformers = require("transformers", "pretrained")
    try:
        stated = json.loads(Path(transformers.utils.cached_file(name, "config.json")).read_bytes())
        if "pretrained_cfg" in stated:
            raise ValueError(
                "it is in timm's format. Name one in transformers' own, such as microsoft/resnet-50"
            )
        config = _plain_config(stated.get("vision_config", stated))
        images, _ = transformers.ImageProcessingMixin.get_image_processor_dict(name)
        fixed_size = _fixed_size(config)
        size = fixed_size or _image_size(images)
        mean, deviation = 0, 1
        if images.get("do_normalize", True):
            mean, deviation = images["image_mean"], images["image_std"]
        scale = images.get("rescale_factor", 1 / 255) if images.get("do_rescale", True) else 1
        channels = torch.ones(config.num_channels) / scale
        return {
            "config": _settings(config.to_dict()) | {"own_size": size},
            "size": size,
            "fixed_size": bool(fixed_size),
            "mean": (channels * torch.tensor(mean)).tolist(),
            "deviation": (channels * torch.tensor(deviation)).tolist(),
        }
    except (OSError, ValueError) as error:
        raise ValueError(f"{name} cannot be used as a Hugging Face model: {error}") from error
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{name} lacks a setting, or has a wrong one: {error!r}") from error


def _image_size(processor: dict[str, Any]) -> list[int]:
    """The height and width that an image processor with these settings gives."""
    cropped = processor.get("do_center_crop", True) and processor.get("crop_size")
    size = cropped or processor.get("size", 224)
    if not isinstance(size, dict):
        return _both_sides(size)
    return _both_sides(size.get("shortest_edge") or [size["height"], size["width"]])


def _fixed_size(config: Any) -> list[int] | None:
    """Transformers resizes only a square grid of square patches, so another keeps its size."""
    if not hasattr(config, "num_attention_heads"):
        return None
    height, width = _both_sides(config.image_size)
    patch_height, patch_width = _both_sides(config.patch_size)
    return None if height == width and patch_height == patch_width else [height, width]


def _both_sides(size: int | Sequence[int]) -> list[int]:
    return [size, size] if isinstance(size, int) else list(size)


def _model_class(model_type: object) -> Any:
    if model_type not in CLASSES:
        raise ValueError(f"its model_type is {model_type!r} but must be in {', '.join(CLASSES)}")
    return getattr(require("transformers", "pretrained"), CLASSES[str(model_type)])


def _settings(stated: dict[str, Any]) -> dict[str, Any]:
    """Only the architecture's own settings. The general ones can name kernels and code to load."""
    own = inspect.signature(_model_class(stated.get("model_type")).config_class).parameters.keys()
    general = dir(require("transformers", "pretrained").PreTrainedConfig())
    kept = {
        "model_type",
        "vision_use_head",
        *(own - {*general, "kwargs", "out_features", "out_indices"}),
    }
    return {key: value for key, value in stated.items() if key in kept and key[0] != "_"}


def _plain_config(stated: dict[str, Any]) -> Any:
    settings = _settings(stated)
    return _model_class(settings.pop("model_type")).config_class(**settings)


class Pretrained(nn.Module):
    """The architecture that `describe` gave as "config". Its weights are random until loaded.

    The backbone always runs as it does in evaluation. Small batches would spoil its batch
    statistics, and without dropout a resumed run repeats an unbroken one. Its features are
    projected to `outputs` numbers, or with None are the embedding as they are.
    """

    def __init__(self, config: dict[str, Any], outputs: int | None = 128) -> None:
        super().__init__()
        self.config, kind = _plain_config(config), _model_class(config["model_type"])
        # Runs of 0.3.0 stored none: they learnt on padded and interpolated images of every size.
        self.own_size = config.get("own_size")
        self.fixed_size = self.own_size and _fixed_size(self.config)
        self.uses_class_token = config["model_type"] in WITHOUT_POOLER
        self.options = {"add_pooling_layer": False} if self.uses_class_token else {}
        resizes = "interpolate_pos_encoding" in inspect.signature(kind.forward).parameters
        self.call_options = {"interpolate_pos_encoding": not self.fixed_size} if resizes else {}
        # Some buffers are made here and never saved, so the meta device will not do.
        with torch.device("cpu"):
            self.backbone = kind(self.config, **self.options).eval()
            width = self._feature_width()
            self.outputs = outputs or width
            self.head = nn.Sequential(UnitLength())
            if outputs is not None:
                projection = nn.Linear(width, outputs, bias=False)
                nn.init.orthogonal_(projection.weight)  # it keeps the backbone's distances nearly
                self.head.insert(0, projection)
        self.register_load_state_dict_pre_hook(Pretrained._rename_weights)

    @torch.no_grad()
    def _feature_width(self) -> int:
        size = self.fixed_size or _both_sides(SMALLEST_SIDE)
        try:
            return self.features(torch.zeros(1, self.config.num_channels, *size)).shape[1]
        except (RuntimeError, TypeError) as error:
            raise ValueError(f"Transformers cannot run a model of this shape: {error}") from error

    def features(self, images: Tensor) -> Tensor:
        """The pooled features, or else the class token, or else the mean of the patches."""
        size = list(images.shape[2:])
        if self.fixed_size and size != self.fixed_size:
            raise ValueError("This model takes only --image-size {}x{}".format(*self.fixed_size))
        if size != self.own_size:
            images = self._padded(images)
        found = self.backbone(images, **self.call_options)
        if self.uses_class_token:
            return found.last_hidden_state[:, 0]
        if found.pooler_output is None:
            return found.last_hidden_state.mean(1)
        return found.pooler_output.flatten(1)

    def _padded(self, images: Tensor) -> Tensor:
        """To whole patches, since a part of one would be dropped."""
        patches = _both_sides(getattr(self.config, "patch_size", 1))
        down, across = (
            math.ceil(max(side, SMALLEST_SIDE) / patch) * patch - side
            for side, patch in zip(images.shape[2:], patches, strict=True)
        )
        if not down and not across:
            return images
        left, top = across // 2, down // 2
        return F.pad(images, (left, across - left, top, down - top))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))

    def train(self, mode: bool = True) -> "Pretrained":
        self.training = mode
        return self

    def load_backbone(self, name: str) -> None:
        """Takes the weights of that model on the Hub, or in that folder."""
        self.backbone.load_state_dict(self._read_weights(name))

    def _rename_weights(self, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        """Transformers renames weights between its releases, and knows their earlier names."""
        prefix += "backbone."
        stored = {k.removeprefix(prefix): state.pop(k) for k in list(state) if k.startswith(prefix)}
        if stored.keys() != self.backbone.state_dict().keys():
            stored = self._read_weights(None, state_dict=stored)
        state.update({prefix + key: value for key, value in stored.items()})

    def _read_weights(self, name: str | None, **source: Any) -> dict[str, Tensor]:
        logs = require("transformers", "pretrained").logging
        level = logs.get_verbosity()
        logs.set_verbosity_error()  # it would list a classifier's weights as unexpected
        try:
            with torch.device("cpu"):
                model, found = type(self.backbone).from_pretrained(
                    name,
                    config=self.config,
                    dtype=torch.float32,
                    ignore_mismatched_sizes=True,
                    output_loading_info=True,
                    **self.options | source,
                )
        finally:
            logs.set_verbosity(level)
        lacking = [*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])]
        if lacking := [key for key in lacking if not key.endswith("num_batches_tracked")]:
            raise ValueError(f"{name or 'the run'} has no fitting weights for {min(lacking)}")
        return model.state_dict()
