"""Builds the Windows wheel, installs it under Wine, and runs the demo and the suite there.

    python -m tools.other_systems.windows [arguments for pytest]

Wine, Python and the libraries are kept in build/windows, which takes about 4 GB.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from fastmine.backends.cpu import instruction_sets
from tools.other_systems import cross
from tools.other_systems.cross import ROOT, VERSION_TAG

WINDOWS = cross.System(
    name="windows",
    platform="win-amd64",
    conda_platform="win-64",
    compiler="zig",
    module_suffix=f".cp{VERSION_TAG}-win_amd64.pyd",
    cmake_system="Windows",
    cmake_processor="AMD64",
)
PREFIX = WINDOWS.folder / "wine"
PYTHON = WINDOWS.python / "python.exe"
FASTMINE = WINDOWS.python / "Scripts" / "fastmine.exe"
VARIABLES = {
    "WINEPREFIX": str(PREFIX),
    "WINEDEBUG": "-all",
    # With Wine's own C runtime, torch's errors hang. Nothing here needs .NET or a browser.
    "WINEDLLOVERRIDES": "ucrtbase,vcruntime140,vcruntime140_1,msvcp140=n,b;mscoree,mshtml=",
    # Intel's OpenMP cannot read the processor's layout from Wine.
    "KMP_AFFINITY": "disabled",
    # Wine claims to make links, and makes none. Windows' sockets refuse a very long timeout.
    "HF_HUB_DISABLE_SYMLINKS": "1",
    "HF_HUB_ETAG_TIMEOUT": "60",
    # Every new process imports torch, which without stored bytecode takes far longer.
    "PYTHONDONTWRITEBYTECODE": "",
}
# Libraries written in Rust need ProcessPrng, which Wine 8 lacks, so an older function stands in.
RANDOM_LIBRARY = "LIBRARY bcryptprimitives\nEXPORTS ProcessPrng = advapi32.SystemFunction036\n"
BEST_IS_CHOSEN = """
import sys
from fastmine.backends.cpu.instruction_sets import chosen
print("Chosen on", sys.platform + ":", chosen())
assert chosen() == sys.argv[1], f"Linux chooses {sys.argv[1]}"
"""


def wine(*command: str | Path, **variables: str) -> None:
    # Python under Wine cannot start with a Linux file for its output, so it gets a pipe.
    with subprocess.Popen(
        ["wine", *command],
        cwd=WINDOWS.checkout,
        env=cross.environment(**VARIABLES, **variables),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        while text := process.stdout.read1():
            sys.stdout.buffer.write(text)
            sys.stdout.flush()
    cross.stop_if_failed(process.returncode, command)


def set_up() -> None:
    cross.install_debian_packages("wine", "wine", "wine64", "binutils")
    WINDOWS.install_python()
    WINDOWS.copy_checkout()
    # micromamba puts pip where Linux would have it, and Wine takes that folder for Lib.
    shutil.rmtree(WINDOWS.python / "lib", ignore_errors=True)
    if not PREFIX.exists():
        wine("winecfg", "-v", "win10")
    if not (WINDOWS.python / "Lib" / "site-packages" / "pip").exists():
        wine(PYTHON, "-m", "ensurepip")
    library = PREFIX / "drive_c" / "windows" / "system32" / "bcryptprimitives.dll"
    if not library.exists():
        exports = WINDOWS.folder / "bcryptprimitives.def"
        exports.write_text(RANDOM_LIBRARY)
        cross.run("ld", "-m", "i386pep", "--shared", "--entry", "0", exports, "-o", library)


def build_wheel() -> Path:
    return WINDOWS.build_wheel(
        Python_INCLUDE_DIR=WINDOWS.python / "include",
        Python_LIBRARY=WINDOWS.python / "libs" / f"python{VERSION_TAG}.lib",
    )


def install(wheel: Path) -> None:
    pip = [PYTHON, "-m", "pip", "install", "--quiet", "--no-compile", "--no-warn-script-location"]
    wine(*pip, "--force-reinstall", "--no-deps", f"Z:{wheel}")
    wine(*pip, "--constraint", "constraints.txt", f"Z:{wheel}[dev]")


def check_run_from_linux() -> None:
    random = np.random.default_rng(0)
    images = random.integers(0, 256, (60, 16, 16), dtype=np.uint8)
    np.savez(WINDOWS.checkout / "images.npz", x=images, y=np.arange(60) % 10)
    on_linux = [sys.executable, "-m", "fastmine"]
    here = {"cwd": WINDOWS.checkout, "PYTHONPATH": str(ROOT)}
    cross.run(*on_linux, "train", "images.npz", "--out", "linux", "--steps", "5", **here)
    cross.run(*on_linux, "embed", "linux", "images.npz", "--out", "linux.npz", **here)
    wine(FASTMINE, "embed", "linux", "images.npz", "--out", "windows.npz")
    ours, theirs = (np.load(WINDOWS.checkout / f"{name}.npz") for name in ("linux", "windows"))
    np.testing.assert_allclose(theirs["embeddings"], ours["embeddings"], atol=1e-5)
    print("A run stored on Linux gives the same embeddings.", flush=True)


def main() -> None:
    set_up()
    install(build_wheel())
    wine(PYTHON, "-c", BEST_IS_CHOSEN, instruction_sets.supported()[-1])
    wine(FASTMINE, "train", "--out", "runs/demo")
    check_run_from_linux()
    # The workers and their threads are those of `make test`.
    pytest = ["pytest", "-q", "-rsfE", "-n", "auto", "--maxprocesses", "4", "--dist", "worksteal"]
    wine(PYTHON, "-m", *pytest, *sys.argv[1:], OMP_NUM_THREADS="1", OMP_WAIT_POLICY="PASSIVE")


if __name__ == "__main__":
    main()
