"""What the checks share: another system's Python, a wheel for it, and the tests to run on it."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
VERSION = sysconfig.get_python_version()
VERSION_TAG = VERSION.replace(".", "")


@dataclass(frozen=True)
class System:
    name: str
    platform: str  # as sysconfig.get_platform() gives it there
    conda_platform: str
    compiler: str  # the value of CXX
    module_suffix: str
    cmake_system: str
    cmake_processor: str

    @property
    def folder(self) -> Path:
        return ROOT / "build" / self.name

    @property
    def python(self) -> Path:
        return self.folder / "python"

    @property
    def checkout(self) -> Path:
        return self.folder / "checkout"

    def install_python(self) -> None:
        if (self.python / "conda-meta").exists():
            return
        if not shutil.which("micromamba"):
            sys.exit("This check needs micromamba, to fetch the other system's Python.")
        options = ["--quiet", "--yes", "--override-channels", "--channel", "conda-forge"]
        place = ["--prefix", self.python, "--platform", self.conda_platform]
        run("micromamba", "create", *options, *place, f"python={VERSION}")

    def build_wheel(self, **settings: str | Path) -> Path:
        """Builds the sdist, and from it a wheel. `settings` are further variables of CMake."""
        settings = {
            "CMAKE_SYSTEM_NAME": self.cmake_system,
            "CMAKE_SYSTEM_PROCESSOR": self.cmake_processor,
            "PYBIND11_USE_CROSSCOMPILING": "ON",
            "Python_INCLUDE_DIR": self.python / "include" / f"python{VERSION}",
        } | settings
        output = self.folder / "dist"
        shutil.rmtree(output, ignore_errors=True)
        run(
            *(sys.executable, "-m", "build", "--outdir", output, ROOT),
            CXX=self.compiler,
            CMAKE_ARGS=shlex.join(f"-D{name}={value}" for name, value in settings.items()),
            FASTMINE_CUDA="0",
            FASTMINE_PLATFORM=self.platform,
            SETUPTOOLS_EXT_SUFFIX=self.module_suffix,
        )
        return next(output.glob("*.whl"))

    def copy_checkout(self) -> None:
        """Leaves out the package, so that the tests can only import the installed wheel."""
        shutil.rmtree(self.checkout, ignore_errors=True)
        listed = subprocess.check_output(["git", "ls-files", "-z", ":!fastmine"], cwd=ROOT)
        for name in map(os.fsdecode, listed.split(b"\0")[:-1]):
            (self.checkout / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, self.checkout / name)


def run(*command: str | Path, cwd: Path = ROOT, **variables: str) -> None:
    status = subprocess.run(command, cwd=cwd, env=environment(**variables)).returncode
    stop_if_failed(status, command)


def environment(**variables: str) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables


def stop_if_failed(status: int, command: tuple[str | Path, ...]) -> None:
    if status:
        sys.exit(f"exit status {status} from: {shlex.join(map(str, command))}")


def install_debian_packages(needed: Path | str, *packages: str) -> None:
    """Unless the program `needed` is there already."""
    if not shutil.which(needed):
        as_root = [] if os.geteuid() == 0 else ["sudo"]
        run(*as_root, "apt-get", "update")
        run(*as_root, "apt-get", "install", "--yes", "--no-install-recommends", *packages)
