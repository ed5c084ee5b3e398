"""Times the metrics and the narrowed searches, and prints the tables.

python -m bench.metrics [TABLE ...] [--case N ...] [--texts FILE]

With --case, it prints only those rows of a table, counted from 0. With --texts, a CSV file that has
a `text` column, the table "faiss" searches a real model's embeddings instead of random rows.
"""

import argparse
import csv
import functools
import multiprocessing
import tempfile
import time
from pathlib import Path

import cpuinfo
import faiss
import numpy as np
import torch
from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator

from bench.memory import peak_megabytes, peak_private_megabytes
from bench.report import figure, rows
from bench.timing import keep_freed_memory, milliseconds
from fastmine import nearest_neighbors
from fastmine.backends.cpu import instruction_sets
from fastmine.metrics import ranking, retrieval, verification

SECONDS = 0.5


def embeddings(count, classes, width, noise=1.5):
    """Unit rows around a random centre for each class, in random order."""
    torch.manual_seed(0)
    labels = torch.randperm(count) % classes
    points = torch.randn(classes, width)[labels] + noise * torch.randn(count, width)
    return torch.nn.functional.normalize(points), labels


def against_sorting(queries, gallery, width):
    points, labels = embeddings(queries + gallery, 750, width, noise=2.5)
    (x, y), (labels, y_labels) = points.split([queries, gallery]), labels.split([queries, gallery])
    cameras = {
        name: torch.randint(6, (len(side),))
        for name, side in [("groups", x), ("gallery_groups", y)]
    }
    calls = {
        "fastmine": lambda: retrieval(x, labels, y, y_labels, **cameras),
        "Product alone": lambda: x @ y.T,
        "Then `torch.argsort`": lambda: (x @ y.T).argsort(1),
        "Then `numpy.argsort`": lambda: (x @ y.T).numpy().argsort(1),
    }
    times = milliseconds(calls, SECONDS)
    ours, _, *peers = times.values()
    return (
        {"Queries × gallery × width": f"{queries:,} × {gallery:,} × {width}"}
        | {name: figure(value) for name, value in times.items()}
        | {"Speed-up": " and ".join(f"{peer / ours:.1f}x" for peer in peers)}
    )


def against_pml(classes, each):
    x, labels = embeddings(classes * each, classes, 128)
    names = "precision_at_1", "mean_average_precision_at_r"
    peer = AccuracyCalculator(names, k="max_bin_count", device=torch.device("cpu"))
    calls = {
        "fastmine": lambda: retrieval(x, labels),
        "With `with_map=False`": lambda: retrieval(x, labels, with_map=False),
        "pytorch-metric-learning": lambda: peer.get_accuracy(x, labels),
    }
    *ours, theirs = (call() for call in calls.values())
    for found in ours:
        figures = [found["recall_at_1"], found["map_at_r"]]
        np.testing.assert_allclose(figures, [theirs[name] for name in names], atol=1e-4)
    times = milliseconds(calls, SECONDS)
    return {"Classes × rows of each": f"{classes:,} × {each:,}"} | {
        name: figure(value) for name, value in times.items()
    }


def in_a_new_process(measure, *case):
    """The kernels keep some memory between calls, which would hide it from a later call."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(measure, case)


def at_scale(function, options, queries, classes, width):
    """One call, which is long enough to time by itself."""
    x, labels = embeddings(100_000, classes, width)
    gallery = (x[:queries].clone(), labels[:queries]) if queries else ()
    started = time.perf_counter()
    megabytes = peak_megabytes(lambda: function(*gallery, x, labels, **options))
    words = [f"`{function.__name__}`", *(f"`{name}={value}`" for name, value in options.items())]
    return {
        "Call": ", ".join(words + [f"{queries:,} queries"] * bool(queries)),
        "Width": str(width),
        "Rows in a class": f"{len(x) // classes:,}",
        "Seconds": figure(time.perf_counter() - started),
        "MB": f"{megabytes:,.0f}",
    }


def search(queries, references, width, k):
    y, labels = embeddings(references + queries, references // 40, width)
    if queries:
        sides = y[:queries], y[queries:]
        labelled = {"labels": labels[:queries], "ref_labels": labels[queries:]}
    else:
        sides, labelled = (y,), {"labels": labels}
    plain = functools.partial(nearest_neighbors, *sides, k=k)
    beyond = plain(k=100)[0][:, -1]
    calls = {
        "Plain": plain,
        "`labels`": lambda: plain(**labelled),
        "`beyond`": lambda: plain(beyond=beyond),
        "Both": lambda: plain(**labelled, beyond=beyond),
    }
    size = f"{queries:,} in {references:,}" if queries else f"{references:,} in themselves"
    times = milliseconds(calls, SECONDS)
    return {"Search": f"{size}, width {width}, k = {k}"} | {
        name: figure(value) for name, value in times.items()
    }


@functools.cache
def token_embeddings(texts):
    """MiniLM's output at each token of the texts: of any length, and far from isotropic."""
    from sentence_transformers import SentenceTransformer

    with texts.open(newline="", encoding="utf-8") as file:
        lines = [row["text"] for row in csv.DictReader(file)]
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    tokens = torch.cat(model.encode(lines, output_value="token_embeddings"))
    return tokens[torch.randperm(len(tokens), generator=torch.Generator().manual_seed(0))]


def against_faiss(queries, k, texts=None, references=200_000):
    points = token_embeddings(texts) if texts else torch.randn(references + queries, 384)
    x, y = points[:queries].numpy(), points[queries:][:references].numpy()
    index = faiss.IndexFlatIP(384)
    index.add(y)
    calls = {
        "fastmine": lambda: nearest_neighbors(x, y, k=k, dot=True),
        "`IndexFlatIP`": lambda: index.search(x, k),
    }
    np.testing.assert_allclose(-calls["fastmine"]()[0], index.search(x, k)[0], rtol=1e-4)
    ours, theirs = milliseconds(calls, SECONDS).values()
    return {
        "Dot products": f"{queries:,} in {len(y):,} × 384, k = {k}",
        "fastmine": figure(ours),
        "`IndexFlatIP`": figure(theirs),
        "Speed-up": f"{theirs / ours:.1f}x",
    }


def in_a_map(name, count=2_000_000, queries=1000):
    """Queries near rows of a float16 map, which lie in clusters of 20."""
    with tempfile.NamedTemporaryFile() as file:
        for _ in range(count // 10_000):
            block = torch.randn(500, 1, 384) + torch.randn(500, 20, 384)
            file.write(block.half().numpy().tobytes())
        file.flush()
        corpus, labels = (
            np.memmap(file, np.float16, "r", shape=(count, 384)),
            np.arange(count) // 20,
        )
        x = (corpus[:queries] + np.random.default_rng(0).normal(size=(queries, 384))).astype("f4")
        qrels = {row: {row: 1} for row in range(queries)}
        call = {
            "nearest_neighbors": lambda: nearest_neighbors(x, corpus, k=10, dot=True),
            "ranking": lambda: ranking(x, corpus, qrels, cosine=True),
            "retrieval": lambda: retrieval(x, labels[:queries], corpus, labels),
        }[name]
        started = time.perf_counter()
        megabytes = peak_private_megabytes(call)
    return {
        f"{queries:,} queries in a map of {count:,} × 384": f"`{name}`",
        "Seconds": figure(time.perf_counter() - started),
        "Private MB": f"{megabytes:,.0f}",
    }


TABLES = {
    "faiss": (against_faiss, [(1000, 10), (1000, 100), (1, 10)]),
    "map": (
        functools.partial(in_a_new_process, in_a_map),
        [("nearest_neighbors",), ("ranking",), ("retrieval",)],
    ),
    "sorting": (against_sorting, [(3368, 15_913, 512)]),
    "pml": (against_pml, [(100, 10), (10, 500), (1000, 10), (2500, 10)]),
    "search": (
        search,
        [
            (0, 20_000, 128, 1),
            (0, 20_000, 128, 10),
            (5000, 10_000, 384, 3),
            (2000, 20_000, 128, 100),
            (64, 100_000, 128, 10),
            (1, 100_000, 128, 10),
        ],
    ),
    "scale": (
        functools.partial(in_a_new_process, at_scale),
        [
            (retrieval, {}, 0, 10_000, 128),
            (retrieval, {"with_map": False}, 0, 10_000, 128),
            (retrieval, {}, 10_000, 2, 128),
            (retrieval, {}, 2000, 2, 512),
            (verification, {}, 0, 10_000, 128),
        ],
    ),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(TABLES), help=", ".join(TABLES))
    parser.add_argument("--case", type=int, nargs="+")
    parser.add_argument("--texts", type=Path)
    arguments = parser.parse_args()
    print(
        f"Measured on: {cpuinfo.get_cpu_info()['brand_raw']}, {torch.get_num_threads()} threads, "
        f"{instruction_sets.chosen()}, torch {torch.__version__}. Times are in ms unless named.\n"
    )
    keep_freed_memory()
    for name in arguments.tables:
        measure, cases = TABLES[name]
        if name == "faiss":
            measure = functools.partial(measure, texts=arguments.texts)
        found = [measure(*cases[number]) for number in arguments.case or range(len(cases))]
        print(rows([list(found[0]), *(list(row.values()) for row in found)]) + "\n", flush=True)


if __name__ == "__main__":
    main()
