"""Runs random problems through builds of the CPU kernels, which must be clean and must agree.

The Arm build needs aarch64-linux-gnu-g++ and qemu-aarch64 (Debian: g++-aarch64-linux-gnu and
qemu-user).
"""

import argparse
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np

from fastmine.backends.cpu import instruction_sets

ROOT = Path(__file__).parent.parent
SOURCE, BUILD = ROOT / "csrc" / "standalone", ROOT / "build" / "standalone"
SETTINGS = {
    "optimised": ["-DCMAKE_BUILD_TYPE=Release"],
    "address": [
        "-DCMAKE_CXX_FLAGS=-O1 -g1 -fsanitize=address,undefined,float-cast-overflow "
        "-fno-sanitize-recover=all"
    ],
    "thread": ["-DCMAKE_CXX_FLAGS=-O1 -g1 -fsanitize=thread"],
    "arm": [
        "-DCMAKE_CXX_FLAGS=-O1 -static -fsanitize=undefined -fsanitize-undefined-trap-on-error",
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
    ],
}
# ThreadSanitizer's memory map clashes with the address randomisation of recent kernels.
LAUNCHERS = {"thread": ["setarch", platform.machine(), "-R"], "arm": ["qemu-aarch64"]}


def compile_standalone(kind: str, targets: list[str]) -> Path:
    configure = ["cmake", "-S", str(SOURCE), "-B", str(BUILD / kind), "-G", "Ninja"]
    subprocess.run([*configure, *SETTINGS[kind]], check=True, stdout=subprocess.DEVNULL)
    subprocess.run(["cmake", "--build", str(BUILD / kind), "--target", *targets], check=True)
    return BUILD / kind


def digests(kind: str, target: str, problems: int) -> list[np.ndarray]:
    command = [*LAUNCHERS.get(kind, []), str(BUILD / kind / target), str(problems)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return [np.array(line.split(), dtype=float) for line in output.splitlines()]


def main() -> None:
    every = [
        f"{kind}/{name}" for kind in ("address", "thread") for name in instruction_sets.supported()
    ]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("builds", nargs="*", default=[*every, "arm/portable"])
    parser.add_argument("--problems", type=int, default=300)
    arguments = parser.parse_args()
    builds = [build.split("/") for build in arguments.builds]
    for kind in dict(builds):
        compile_standalone(kind, [target for other, target in builds if other == kind])

    first: list[np.ndarray] = []
    for kind, target in builds:
        found = digests(kind, target, arguments.problems)
        first = first or found
        for seed, (ours, theirs) in enumerate(zip(found, first, strict=True)):
            if ours.shape != theirs.shape or not np.allclose(ours, theirs, rtol=1e-4, atol=1e-3):
                sys.exit(f"{kind}/{target} disagrees with {arguments.builds[0]} on problem {seed}")
        print(f"{kind}/{target}: {len(found)} problems, clean")


if __name__ == "__main__":
    main()
