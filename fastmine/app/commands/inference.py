"""The commands that use a trained model. Each loads its libraries only when it runs."""

import json
import logging
from collections import Counter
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
from fastmine.extras import require

app = Typer()
log = logging.getLogger(__name__)

FPIR = 0.01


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
    chosen = load("evaluation.threshold").choose_threshold(run, far, threshold)
    one, other = model.embed([first, second])
    distance = float((one - other).square().sum())
    verdict = "same" if distance <= chosen.distance else "different"
    print(f"{verdict} (squared distance {distance:.6g}, threshold {chosen.distance})")
    print(chosen.rates)


@app.command()
def search(
    run: Run,
    gallery: Annotated[
        Path,
        Argument(metavar="GALLERY", help="Known people: DATA as for `train`, or from `embed`."),
    ],
    probes: Annotated[list[Path], Argument(metavar="PROBE...", help="Images, or folders of them.")],
    top: int = Option(3, min=1, help="Identities to list for each probe."),
    fpir: float | None = Option(
        None, help="The most strangers to name, as a share.", show_default=str(FPIR)
    ),
    far: float | None = Option(None, help="A rate for one pair, in place of --fpir."),
    threshold: float | None = Option(None, min=0, help="A squared distance, in place of --fpir."),
    as_json: bool = Option(False, "--json", help="Print JSON."),
    split: Split = "test",
    skip_broken: SkipBroken = False,
    device: Device = None,
    bit_depth: BitDepth = None,
    float_max: FloatMax = None,
) -> None:
    """List each probe's nearest identities in the gallery, or call it unknown.

    Where nothing can show how many strangers this gallery would name, every probe is unknown.

    An identity is as near as its nearest image. An image with no label stands for itself.
    """
    for_pairs = far is not None or threshold is not None
    if fpir is not None and for_pairs:
        raise ValueError("--fpir chooses a threshold, so it cannot go with --far or --threshold")
    if fpir is not None and not 0 < fpir < 1:
        raise ValueError(f"--fpir is {fpir} but must be above 0 and below 1")
    model = open_run(run, device, bit_depth, float_max)
    distance = _announced_threshold(run, far, threshold) if for_pairs else None
    reader = load("inference.collection").Reader(run, model, split, skip_broken)
    # The probes come first, so that a mistyped name is reported before a long wait.
    asked = [reader.read(path) for path in probes]
    known = reader.read_gallery(gallery)
    if distance is None:
        chosen = load("inference.search_threshold").for_rate(run, known, fpir or FPIR)
    else:
        chosen = load("inference.search_threshold").at_distance(run, known, distance)

    searching = load("inference.search")
    answers = []
    for path, part in zip(probes, asked, strict=True):
        folder = "" if path.suffix.lower() == ".npz" else part.folder or ""
        found = searching.nearest_identities(known, part.embeddings, top)
        for name, nearest in zip(part.names, found, strict=True):
            answers.append(searching.Answer(str(Path(folder, name)), nearest, chosen))
    if as_json:
        log.info(chosen.words)
        print(json.dumps([answer.as_json() for answer in answers], indent=2))
    else:
        words = "\n".join([chosen.words, "", *(answer.in_words() for answer in answers)])
        print(words.encode(errors="backslashreplace").decode())  # a name may not be valid Unicode


@app.command()
def cluster(
    run: Run,
    data: Annotated[Path, Argument(metavar="DATA", help="Photos, or a file from `embed`.")],
    out: Annotated[Path, Option(help="The .csv to write: each image's path and label.")],
    far: float | None = Option(
        None, help="The share of impostors let in.", show_default="by the photos"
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

    Label 1 is the largest cluster. Paths count from the folder of --out.
    """
    outputs.check_free(out, ".csv", overwrite, data)
    model = open_run(run, device, bit_depth, float_max)
    # A run that can give no threshold is refused before the long wait.
    load("evaluation.threshold").choose_threshold(run, far, threshold)
    images = load("inference.collection").Reader(run, model, split, skip_broken).read(data)
    if far is None and threshold is None:
        threshold = load("inference.cluster_threshold").threshold_for_run(run, images.embeddings)
    distance = _announced_threshold(run, far, threshold)
    labels = load("inference.clustering").cluster(images.embeddings, distance)
    load("inference.cluster_file").write_clusters(out, images, labels, overwrite)
    sizes = list(Counter(labels.tolist()).values())
    print(
        f"Wrote {out}: {len(labels):,} images in {len(sizes):,} clusters. The largest has "
        f"{max(sizes):,}, and {sizes.count(1):,} have only one."
    )


@app.command()
def embed(
    run: Run,
    data: Data,
    out: Annotated[Path, Option(help="The .npz to write: embeddings, labels, names.")],
    as_bytes: bool = Option(False, "--bytes", help="int8: a byte for each number."),
    overwrite: Overwrite = False,
    split: Split = "test",
    skip_broken: SkipBroken = False,
    device: Device = None,
    bit_depth: BitDepth = None,
    float_max: FloatMax = None,
) -> None:
    """Embed every image in DATA, which need not be labelled."""
    outputs.check_free(out, ".npz", overwrite, data)
    model = open_run(run, device, bit_depth, float_max)
    collection = load("inference.collection")
    images = collection.Reader(run, model, split, skip_broken).embed(data)
    content = collection.embedded_file(images, run, out, as_bytes)
    outputs.write_atomically(out, content, overwrite=overwrite)
    print(f"Wrote {len(images.names):,} embeddings to {out}.")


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
    exporter = require("fastmine.app.inference.export", "onnx")
    model = open_run(run, "cpu", None, None)
    content, error = exporter.export(model)
    outputs.write_atomically(out, content, overwrite=overwrite)
    print(f"Wrote {out}. In onnxruntime its embeddings lie within {error:.1e} of torch's.")
    print(exporter.describe_input(model))
    print(f"'embeddings' are unit vectors, of shape (N, {model.embed([]).shape[1]}).")


def _announced_threshold(run: Path, far: float | None, threshold: float | None) -> float:
    chosen = load("evaluation.threshold").choose_threshold(run, far, threshold)
    log.info(f"The threshold is a squared distance of {chosen.distance:.6g}. {chosen.rates}")
    return chosen.distance
