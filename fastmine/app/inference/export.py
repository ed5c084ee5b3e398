"""A run's model as an ONNX file, checked against torch."""

import logging
import warnings

import numpy as np
import onnxruntime
import onnxscript  # noqa: F401 (torch's exporter needs it, and does not name the extra)
import torch
import torch.nn.functional as F
from torch import Tensor

from fastmine.app.data.preprocessing import PADDING
from fastmine.app.runs.embedder import Embedder

TOLERANCE = 1e-4  # of the distance between the two unit vectors
LARGEST_FILE = 2**31  # bytes, in protobuf
FITS = {
    "pad": (
        "Scale it to fit inside, keeping its shape, and centre it on grey of level "
        f"{PADDING}, as PIL.ImageOps.pad does"
    ),
    "crop": "Cut the largest centred part of that shape and scale it, as PIL.ImageOps.fit does",
    "stretch": "Scale it to that size whatever its shape, as PIL.Image.Image.resize does",
}


def export(model: Embedder) -> tuple[bytes, float]:
    """The file, and how far onnxruntime's embeddings lie from torch's at most."""
    if (size := sum(weight.nbytes for weight in model.state_dict().values())) >= LARGEST_FILE:
        raise ValueError(f"The weights take {size / 1e9:.1f} GB, but an ONNX file holds 2 GB")
    pixels = _test_images(*model.preprocess.shape)
    # The exporter reports on optional packages and on its own internals.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(
            model,
            (pixels[:2],),
            input_names=["pixels"],
            output_names=["embeddings"],
            dynamic_shapes=({0: "images"},),
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # these hold stack traces, with this machine's paths
    program.model.metadata_props.update(fit=model.recipe.fit, input=describe_input(model))
    content = program.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    # The batches differ in size from the one that was traced.
    found = [session.run(None, {"pixels": part.numpy()})[0] for part in pixels.split([1, 3])]
    with torch.no_grad():
        error = float((torch.from_numpy(np.concatenate(found)) - model(pixels)).norm(dim=1).max())
    if not error <= TOLERANCE:
        raise ValueError(
            f"onnxruntime's embeddings lie {error:.2g} from torch's; nothing is written"
        )
    return content, error


def describe_input(model: Embedder) -> str:
    """All that a program must do to a picture, to get the embedding that `embed` gives."""
    preprocess = model.preprocess
    height, width, channels = preprocess.shape
    colour = "grey (0.299 R + 0.587 G + 0.114 B)" if channels == 1 else "RGB"
    lines = [
        f"'pixels' is uint8 of shape (N, {channels}, {height}, {width}), from 0 to 255; the model "
        "standardises it. For each picture:",
        f"1. Turn it upright, lay it on white if it is transparent, and convert it to {colour}.",
        f"2. {FITS[preprocess.fit]}.",
        "Scale with Pillow's BILINEAR filter, which averages when it shrinks. OpenCV's does not.",
    ]
    if preprocess.bit_depth:
        lines.append(f"In integers wider than a byte, white is {2**preprocess.bit_depth - 1}.")
    if preprocess.float_max:
        lines.append(f"In floats, white is {preprocess.float_max:g}.")
    return "\n".join(lines)


def _test_images(height: int, width: int, channels: int) -> Tensor:
    """Four random pictures, from coarse to fine."""
    random = torch.Generator().manual_seed(0)
    noise = (torch.rand(1, channels, side, side, generator=random) for side in (2, 8, 32, 256))
    pictures = [F.interpolate(part, (height, width), mode="bilinear") for part in noise]
    return torch.cat(pictures).mul(255).to(torch.uint8)
