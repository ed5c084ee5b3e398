"""The commands that use a trained model. Each loads its libraries only when it runs."""

import io
import json
import logging
import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from fastmine.app import outputs
from fastmine.app.commands.options import (
    BitDepth,
    Data,
    Device,
    Far,
    FloatMax,
    Overwrite,
    Run,
    SkipBroken,
    Split,
    Threshold,
    load,
    open_run,
)
from fastmine.app.spreadsheet import as_text, write_csv
from fastmine.extras import require

app, log = Typer(), logging.getLogger(__name__)


def _choose(run: Path, far: float | None, threshold: float | None) -> tuple[float, str]:
    choose = require("fastmine.app.evaluation.threshold", "train").choose_threshold
    return choose(run, far, threshold)


def _announced(distance: float, rates: str) -> float:
    log.info(f"The threshold is a squared distance of {distance:.6g}. {rates}")
    return distance


@app.command()
def embed(
    run: Run,
    data: Data,
    out: Annotated[Path, Option(help="The .npz to write: embeddings, labels, names.")],
    as_bytes: bool = Option(False, "--bytes", help="int8: 128 bytes an image."),
    overwrite: Overwrite = False,
    split: Split = "test",
    skip_broken: SkipBroken = False,
    device: Device = None,
    bit_depth: BitDepth = None,
    float_max: FloatMax = None,
) -> None:
    """Embed every image in DATA, which need not be labelled."""
    import numpy as np

    outputs.check_free(out, ".npz", overwrite, data)
    model, file = open_run(run, device, bit_depth, float_max), io.BytesIO()
    images = load("data.sources").read_data(data, split, need_labels=False)
    images = images.checked(model.preprocess, skip_broken)
    vectors = (
        load("runs.embedder").to_bytes(model.embed(images)) if as_bytes else model.embed(images)
    )
    names, weights = images.names.astype(str), load("runs.storage").weights_hash(run)
    np.savez(file, embeddings=vectors.numpy(), labels=images.identities, names=names, model=weights)
    outputs.write_atomically(out, file.getbuffer(), overwrite=overwrite)
    print(f"Wrote {len(images):,} embeddings to {out}.")


@app.command()
def verify(
    run: Run,
    first: Annotated[Path, Argument(metavar="A", help="An image.")],
    second: Annotated[Path, Argument(metavar="B", help="Another.")],
    far: Far = None,
    threshold: Threshold = None,
    bit_depth: BitDepth = None,
    float_max: FloatMax = None,
) -> None:
    """Say whether two images show the same identity, and what error rates to expect."""
    model = open_run(run, "cpu", bit_depth, float_max)
    threshold, rates = load("evaluation.threshold").choose_threshold(run, far, threshold)
    one, other = model.embed([first, second])
    distance = float((one - other).square().sum())
    verdict = "same" if distance <= threshold else "different"
    print(f"{verdict} (squared distance {distance:.6g}, threshold {threshold})\n{rates}")


@app.command()
def search(
    run: Run,
    gallery: Annotated[
        Path,
        Argument(metavar="GALLERY", help="Known people: DATA as for `train`, or from `embed`."),
    ],
    probes: Annotated[list[Path], Argument(metavar="PROBE...", help="Images, or folders of them.")],
    top: int = Option(3, min=1, help="Identities to list for each probe."),
    far: Far = None,
    threshold: Threshold = None,
    as_json: bool = Option(False, "--json", help="Print JSON."),
    split: Split = "test",
    skip_broken: SkipBroken = False,
    device: Device = None,
    bit_depth: BitDepth = None,
    float_max: FloatMax = None,
) -> None:
    """List each probe's nearest identities in the gallery, or call it unknown.

    An identity is as near as its nearest image. An image with no label stands for itself.
    """
    model = open_run(run, device, bit_depth, float_max)
    distance = _announced(*_choose(run, far, threshold))
    from fastmine.app.inference.collection import read_collection, read_gallery
    from fastmine.app.inference.search import in_words, search

    # The probes come first, so that a mistyped name is reported before a long wait.
    asked = [read_collection(path, run, model, split, skip_broken) for path in probes]
    known = read_gallery(gallery, run, model, split, skip_broken)
    log.info(
        f"Those rates are for one pair. A stranger meets {len(known.names):,} images here, "
        "and so is accepted more often.\n"
    )
    results = []
    for part in asked:
        for result in search(known, part, top, distance):
            results.append(result | {"probe": str(Path(part.folder or "", result["probe"]))})
    words = "\n".join(in_words(result, distance) for result in results)
    # A name that is not valid Unicode is shown with escapes.
    print(
        json.dumps(results, indent=2)
        if as_json
        else words.encode(errors="backslashreplace").decode()
    )


@app.command()
def cluster(
    run: Run,
    data: Annotated[Path, Argument(metavar="DATA", help="Photos, or a file from `embed`.")],
    out: Annotated[Path, Option(help="The .csv to write: each image's path and label.")],
    far: float | None = Option(
        None, help="The share of impostors let in.", show_default="by the number of photos"
    ),
    threshold: Threshold = None,
    overwrite: Overwrite = False,
    split: Split = "test",
    skip_broken: SkipBroken = False,
    device: Device = None,
    bit_depth: BitDepth = None,
    float_max: FloatMax = None,
) -> None:
    """Group unlabelled photos by identity. The threshold bounds the mean distance in a merge.

    This is average linkage, exact up to 4,096 photos. More are first divided by their neighbours.

    The default threshold assumes that a person has about as many photos as in the run's validation.

    Label 1 is the largest cluster. Paths count from the folder of --out.
    """
    outputs.check_free(out, ".csv", overwrite, data)
    # A run that can give no threshold is refused before the long wait.
    model, chosen = open_run(run, device, bit_depth, float_max), _choose(run, far, threshold)
    import numpy as np

    from fastmine.app.inference.cluster_threshold import threshold_for_run
    from fastmine.app.inference.collection import read_collection

    images = read_collection(data, run, model, split, skip_broken)
    if far is None and threshold is None:
        chosen = _choose(run, None, threshold_for_run(run, len(images.names)))
    distance = _announced(*chosen)
    labels = require("fastmine.app.inference.clustering", "train").cluster(
        images.embeddings, distance
    )
    sizes, names = np.bincount(labels), list(images.names)
    if images.folder:  # as in any CSV file that `train` reads, paths count from the file's folder
        folder = os.path.relpath(images.folder.resolve(), out.parent.resolve())
        names = [os.path.join(folder, name).removeprefix("./") for name in names]
        names = [name if as_text(name) == name else f"./{name}" for name in names]
    order = labels.argsort(kind="stable").tolist()
    rows = ((names[i], int(labels[i]) + 1, int(sizes[labels[i]])) for i in order)
    write_csv(out, ("path", "label", "images"), rows, overwrite=overwrite)
    print(
        f"Wrote {out}: {len(labels):,} images in {len(sizes):,} clusters. The largest has "
        f"{sizes[0]:,}, and {(sizes == 1).sum():,} have only one."
    )


@app.command()
def export(
    run: Run,
    out: Annotated[Path, Option(help="The .onnx file to write.")],
    overwrite: Overwrite = False,
) -> None:
    """Write the model as ONNX, once onnxruntime has given the same embeddings as torch.

    The model standardises the pixels itself. Its weights must take less than 2 GB.
    """
    outputs.check_free(out, ".onnx", overwrite)
    exporter, model = (
        require("fastmine.app.inference.export", "onnx"),
        open_run(run, "cpu", None, None),
    )
    content, error = exporter.export(model)
    outputs.write_atomically(out, content, overwrite=overwrite)
    height, width, channels = model.preprocess.shape
    print(
        f"Wrote {out}. In onnxruntime its embeddings lie within {error:.1e} of torch's.\n"
        f"It takes 'pixels', uint8 of shape (N, {channels}, {height}, {width}), in "
        f"{'grey' if channels == 1 else 'RGB'}, scaled as by --fit {model.recipe.fit}.\n"
        "It gives 'embeddings', unit vectors of shape (N, 128)."
    )
