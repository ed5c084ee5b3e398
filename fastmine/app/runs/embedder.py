"""A network together with its preprocessing."""

import logging
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from tqdm import tqdm

from fastmine.app.data.dataset import LabelledImages
from fastmine.app.data.decoding import ImageLike
from fastmine.app.runs import storage
from fastmine.app.runs.recipe import MODELS, Recipe, stored_recipe, with_range
from fastmine.models.layers import local_contrast
from fastmine.models.pretrained import Pretrained

log = logging.getLogger(__name__)

MOST_AT_ONCE = 256  # images; more would only leave the cache
DIVERGED = "Training diverged: start a run with a lower --learning-rate, or with --batch-norm"


class Embedder(nn.Module):
    """Maps images to unit vectors. `embed` takes files or images, `forward` a uint8 batch."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.recipe, self.preprocess = recipe, recipe.preprocess
        self.network: Any
        if recipe.backbone:
            self.network = Pretrained(recipe.backbone["config"], recipe.dim)
        else:
            self.network = MODELS[recipe.model](
                recipe.dim,
                channels=recipe.channels + (1 if recipe.local_contrast else 0),
                image_size=recipe.image_size,
                batch_norm=recipe.batch_norm,
            )
        self.width: int = recipe.dim or self.network.outputs
        self.network.to(memory_format=torch.channels_last)
        shape = (recipe.channels, 1, 1) if recipe.backbone else ()
        self.mean = nn.Buffer(torch.full(shape, 127.5))
        self.deviation = nn.Buffer(torch.full(shape, 64.0))

    def forward(self, pixels: Tensor) -> Tensor:
        """`pixels` is (N, channels, height, width), from 0 to 255."""
        pixels = pixels.to(self.mean.dtype)
        inputs = (pixels - self.mean) / self.deviation
        if self.recipe.local_contrast:
            inputs = torch.cat([inputs, local_contrast(pixels)], 1)
            inputs = inputs.contiguous(memory_format=torch.channels_last)
        embeddings = self.network(inputs)
        if self.recipe.mirror and not self.training:
            return nn.functional.normalize(embeddings + self.network(inputs.flip(3)))
        return embeddings

    def embed(self, images: Iterable[ImageLike] | LabelledImages) -> Tensor:
        """(N, `width`) on the CPU, from a list of paths, Pillow images or (H, W[, C]) arrays."""
        if not isinstance(images, LabelledImages):
            images = _unlabelled(images)
        size, training = min(self.recipe.chunk_size, MOST_AT_ONCE), self.training
        result = torch.empty(len(images), self.width)
        chunks = zip(images.chunks(size, self.preprocess), result.split(size), strict=False)
        total = math.ceil(len(images) / size)
        bar = tqdm(chunks, desc="Embedding", total=total, leave=False, delay=2, disable=None)
        self.eval()
        try:
            with torch.no_grad():
                for pixels, rows in bar:
                    rows.copy_(self(pixels.to(self.mean.device)).cpu())
        finally:
            self.train(training)
        if not result.isfinite().all():
            raise ValueError(f"The model's embeddings are not finite. {DIVERGED}")
        return result


def _unlabelled(images: Iterable[ImageLike]) -> LabelledImages:
    # An array of one image would otherwise pass as a list of its rows.
    shape = list(images.shape) if isinstance(images, np.ndarray) else []
    one_array = len(shape) == 2 or (len(shape) == 3 and shape[-1] <= 4)
    if one_array or isinstance(images, str | Path | Image.Image):
        raise TypeError("images must be a list; for one image, pass [image]")
    sources = np.fromiter(images, dtype=object)
    names = [x if isinstance(x, Path) else f"images[{i}]" for i, x in enumerate(sources)]
    return LabelledImages(sources, np.zeros(len(sources)), np.array(names, object))


def load_run(
    run: str | Path,
    device: str | torch.device = "cpu",
    *,
    bit_depth: int | None = None,
    float_max: float | None = None,
) -> Embedder:
    """A run's model at its last checkpoint. The keywords are for images unlike its training's."""
    run = Path(run)
    metadata = storage.load_metadata(run)
    recipe, step = stored_recipe(run, metadata), metadata["step"]
    if step == 0 and recipe.steps:
        raise ValueError(f"{run} stopped before its first step, so it is untrained; --resume it")
    if step != recipe.steps:
        log.warning(f"{run} is unfinished: it reached step {step} of {recipe.steps}.")
    recipe = with_range(recipe, {"bit_depth": bit_depth, "float_max": float_max})
    # The loaded tensors are a view of the file, so they are copied.
    weights = {k: v.to(device, copy=True) for k, v in storage.load_tensors(run, "model").items()}
    # On the meta device, a damaged recipe takes no memory and no weights are drawn.
    with storage.damage_reported(run / storage.CHECKPOINT), torch.device("meta"):
        model = Embedder(recipe)
        model.load_state_dict(weights, assign=True)
    model.network.to(device, memory_format=torch.channels_last)
    return model.eval()


def to_bytes(embeddings: Tensor) -> Tensor:
    """Unit vectors as int8. Each is stretched to fill the range, since its length is known."""
    peak = embeddings.abs().amax(1, keepdim=True).clamp_min(torch.finfo(torch.float32).tiny)
    return (embeddings / peak * 127).round().to(torch.int8)


def from_bytes(codes: Tensor | np.ndarray) -> Tensor:
    """The unit vectors that `to_bytes` stored."""
    return nn.functional.normalize(torch.as_tensor(codes).float(), dim=1)
