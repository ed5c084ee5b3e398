"""A network together with its preprocessing."""

import logging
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
from fastmine.app.runs.recipe import MODELS, WIDTH, Recipe, stored_recipe, with_range
from fastmine.models.pretrained import Pretrained

log = logging.getLogger(__name__)

DIVERGED = "Training diverged: start a run with a lower --learning-rate, or with --batch-norm"


class Embedder(nn.Module):
    """Maps images to unit vectors. `embed` takes files or images, `forward` a uint8 batch."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.recipe, self.preprocess = recipe, recipe.preprocess
        if recipe.backbone:
            self.network: Any = Pretrained(recipe.backbone["config"], WIDTH)
        else:
            options = {x: getattr(recipe, x) for x in ("channels", "image_size", "batch_norm")}
            self.network = MODELS[recipe.model](**options)
        self.network.to(memory_format=torch.channels_last)
        shape = (recipe.channels, 1, 1) if recipe.backbone else ()
        self.mean = nn.Buffer(torch.full(shape, 127.5))
        self.deviation = nn.Buffer(torch.full(shape, 64.0))

    def forward(self, pixels: Tensor) -> Tensor:
        """`pixels` is (N, channels, height, width), from 0 to 255."""
        return self.network((pixels.to(self.mean.dtype) - self.mean) / self.deviation)

    def embed(self, images: Iterable[ImageLike] | LabelledImages) -> Tensor:
        """(N, 128) on the CPU, from a list of paths, Pillow images or (H, W[, C]) arrays."""
        # An array of one image would otherwise pass as a list of its rows.
        shape = list(images.shape) if isinstance(images, np.ndarray) else []
        one_array = len(shape) == 2 or (len(shape) == 3 and shape[2] <= 4)
        if one_array or isinstance(images, str | Path | Image.Image):
            raise TypeError("images must be a list; for one image, pass [image]")
        if not isinstance(images, LabelledImages):
            sources = np.fromiter(images, dtype=object)
            names = [x if isinstance(x, Path) else f"images[{i}]" for i, x in enumerate(sources)]
            images = LabelledImages(sources, np.zeros(len(sources)), np.array(names, object))
        size, training = min(self.recipe.chunk_size, 256), self.training
        result = torch.empty(len(images), WIDTH)
        chunks = zip(images.chunks(size, self.preprocess), result.split(size), strict=False)
        total = -(-len(images) // size)
        self.eval()
        try:
            with torch.no_grad():
                for pixels, rows in tqdm(chunks, "Embedding", total, False, delay=2, disable=None):
                    rows.copy_(self(pixels.to(self.mean.device)).cpu())
        finally:
            self.train(training)
        if not result.isfinite().all():
            raise ValueError(f"The model's embeddings are not finite. {DIVERGED}")
        return result


def load_run(
    run: str | Path,
    device: str | torch.device = "cpu",
    *,
    bit_depth: int | None = None,
    float_max: float | None = None,
) -> Embedder:
    """A run's model at its last checkpoint. The keywords are for images unlike its training's."""
    metadata = storage.load_metadata(run := Path(run))
    recipe, step = stored_recipe(run, metadata), metadata["step"]
    if step == 0:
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
