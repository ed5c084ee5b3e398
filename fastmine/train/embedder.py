"""A network together with its preprocessing."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from tqdm import tqdm

from fastmine.train import storage
from fastmine.train.dataset import LabelledImages
from fastmine.train.images import ImageLike
from fastmine.train.recipe import MODELS, Recipe

DIVERGED = "Training diverged: start a run with a lower --learning-rate, or with --batch-norm"


class Embedder(nn.Module):
    """Maps images to unit vectors. `embed` takes files or images, `forward` a uint8 batch."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.recipe, self.framing = recipe, recipe.framing
        self.network = MODELS[recipe.model](
            channels=recipe.channels, image_size=recipe.image_size, batch_norm=recipe.batch_norm
        ).to(memory_format=torch.channels_last)
        self.register_buffer("mean", torch.tensor(127.5))
        self.register_buffer("deviation", torch.tensor(64.0))

    def standardise_on(self, data: LabelledImages) -> None:
        """Takes the pixels' mean and deviation from a sample of the training images."""
        sample = np.arange(0, len(data), max(len(data) // 256, 1))
        pixels = data.pixels(sample, self.framing).numpy()
        self.mean.fill_(pixels.mean())
        self.deviation.fill_(max(pixels.std(), 1.0))

    def forward(self, pixels: Tensor) -> Tensor:
        """`pixels` is (N, channels, size, size), from 0 to 255."""
        return self.network((pixels.to(self.mean.dtype) - self.mean) / self.deviation)

    def embed(self, images: Iterable[ImageLike] | LabelledImages) -> Tensor:
        """(N, 128) on the CPU, from a list of paths, Pillow images or (H, W[, C]) arrays."""
        if _is_one_image(images):
            raise TypeError("images must be a list; for one image, pass [image]")
        if not isinstance(images, LabelledImages):
            sources = np.fromiter(images, dtype=object)
            images = LabelledImages(sources, np.zeros(len(sources)), np.zeros(len(sources)))
        size, training = min(self.recipe.chunk_size, 256), self.training
        result = torch.empty(len(images), 128)
        chunks = zip(images.chunks(size, self.framing), result.split(size), strict=False)
        total = -(-len(images) // size)
        self.eval()
        try:
            with torch.no_grad():
                for pixels, rows in tqdm(chunks, "Embedding", total, False, delay=2, disable=None):
                    rows.copy_(self(pixels.to(self.mean.device)))
        finally:
            self.train(training)
        if not result.isfinite().all():
            raise ValueError(f"The model's embeddings are not finite. {DIVERGED}")
        return result


def _is_one_image(images: object) -> bool:
    """An array of one image would otherwise pass as a list of its rows."""
    if isinstance(images, np.ndarray):
        return images.ndim == 2 or (images.ndim == 3 and images.shape[2] <= 4)
    return isinstance(images, str | Path | Image.Image)


def load_run(run: str | Path, device: str | torch.device = "cpu") -> Embedder:
    """A run's model at its last checkpoint, with its preprocessing, ready to embed."""
    facts, weights = storage.load_facts(Path(run)), storage.load_tensors(Path(run), "model")
    # Copies, since the loaded tensors are a view of the file.
    weights = {name: tensor.to(device, copy=True) for name, tensor in weights.items()}
    # On the meta device, a damaged recipe takes no memory and no weights are drawn.
    with storage.interpreting(Path(run)), torch.device("meta"):
        model = Embedder(Recipe(**facts["recipe"]))
        model.load_state_dict(weights, assign=True)
    model.network.to(memory_format=torch.channels_last)
    return model.eval()


def to_bytes(embeddings: Tensor) -> Tensor:
    """Unit vectors as int8. Each is stretched to fill the range, since its length is known."""
    peak = embeddings.abs().amax(1, keepdim=True).clamp_min(torch.finfo(torch.float32).tiny)
    return (embeddings / peak * 127).round().to(torch.int8)


def from_bytes(codes: Tensor | np.ndarray) -> Tensor:
    """The unit vectors that `to_bytes` stored."""
    return nn.functional.normalize(torch.as_tensor(codes).float(), dim=1)
