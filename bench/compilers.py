"""Times the manual's cases on this checkout's kernels and on another build's, in turns.

CXX=zig python -m build --wheel --outdir build/zig
python -m bench.compilers build/zig/*.whl
"""

import argparse
import functools
import importlib.util
import tempfile
import zipfile
from pathlib import Path

from bench.cases import CASES, OURS
from bench.report import DOCUMENTED
from bench.timing import keep_freed_memory, milliseconds
from fastmine.backends.cpu import instruction_sets


@functools.cache
def load_from(folder, instruction_set, name):
    [path] = Path(folder, "fastmine", "_native", instruction_set).glob(f"{name}.*")
    spec = importlib.util.spec_from_file_location(f"other.{instruction_set}.{name}", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return instruction_sets.with_torchs_threads(module)


def call_with(load, call):
    instruction_sets._load = load
    call()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel")
    parser.add_argument("--seconds", type=float, default=1, help="for each case and build")
    options = parser.parse_args()
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(options.wheel) as archive:
        archive.extractall(folder)
        loads = {"own": instruction_sets._load, "other": functools.partial(load_from, folder)}
        print(f"{instruction_sets.chosen()}: this checkout's ms, the wheel's, and their ratio")
        for case in {case.name: case for case in CASES if case.name in DOCUMENTED}.values():
            call = case.contenders[OURS]()
            calls = {name: functools.partial(call_with, load, call) for name, load in loads.items()}
            own, other = milliseconds(calls, options.seconds).values()
            print(f"{case.name:52}{own:10.3f}{other:10.3f}{other / own:7.2f}", flush=True)


if __name__ == "__main__":
    main()
