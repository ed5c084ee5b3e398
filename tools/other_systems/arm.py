"""Builds the wheel for Arm Linux, and runs the kernels' tests on it with torch, under qemu.

    python -m tools.other_systems.arm [arguments for pytest, in place of those tests]

Python and the libraries are kept in build/arm.
"""

import sys

from tools.other_systems import cross
from tools.other_systems.cross import VERSION, VERSION_TAG

ARM = cross.System(
    name="arm",
    platform="linux-aarch64",
    conda_platform="linux-aarch64",
    compiler="aarch64-linux-gnu-g++",
    module_suffix=f".cpython-{VERSION_TAG}-aarch64-linux-gnu.so",
    cmake_system="Linux",
    cmake_processor="aarch64",
)
LIBRARIES = ARM.folder / "libraries"
QEMU = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", "/usr/aarch64-linux-gnu"]
# The last torch for Arm that PyPI has without CUDA. This pip would add the libraries that it
# needs on x86-64, so the others are listed here.
TORCH = "torch==2.10.0"
OTHERS = "filelock fsspec hypothesis jinja2 networkx numpy pytest sympy typing-extensions"
# The CPU kernels' cases, in the files that need no other library.
FILES = "against_brute_force cpu_kernels cpu_softmax known_values numerical_promise softmax_losses"
KERNEL_TESTS = [
    *(f"python_tests/test_{name}.py" for name in FILES.split()),
    "python_tests/importance/test_outer_products.py",
    "python_tests/importance/test_scores.py",
    *("-k", "portable"),
]


def install(*arguments: str) -> None:
    tags = ["linux", "manylinux2014", "manylinux_2_27", "manylinux_2_28"]
    cross.run(
        *(sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--target", LIBRARIES),
        *(f"--platform={tag}_aarch64" for tag in tags),
        *("--only-binary=:all:", "--no-compile", *arguments),
    )


def set_up() -> None:
    cross.install_debian_packages("qemu-aarch64", "qemu-user")
    cross.install_debian_packages(ARM.compiler, "g++-aarch64-linux-gnu")
    ARM.install_python()
    ARM.copy_checkout()
    if not (LIBRARIES / "torch").exists():
        install("--constraint", "constraints.txt", *OTHERS.split())
        install("--no-deps", TORCH)


def test(*arguments: str) -> None:
    python = ARM.python / "bin" / f"python{VERSION}"
    command = [*QEMU, python, "-m", "pytest", "-q", *arguments]
    cross.run(*command, cwd=ARM.checkout, PYTHONPATH=str(LIBRARIES))


def main() -> None:
    set_up()
    install("--no-deps", str(ARM.build_wheel()))
    test(*(sys.argv[1:] or KERNEL_TESTS))


if __name__ == "__main__":
    main()
