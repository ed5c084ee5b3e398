"""Builds the native modules with CMake and ninja. Everything else is in pyproject.toml."""

import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()


class CMakeBuild(build_ext):
    def run(self) -> None:
        in_place = self.inplace or self.editable_mode
        package = (ROOT if in_place else Path(self.build_lib).resolve()) / "fastmine"
        settings = {
            "FASTMINE_OUTPUT": package / "_native",
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
        }
        definitions = [f"-D{name}={value}" for name, value in settings.items()]
        # --fresh, because the tools of an earlier isolated build are gone.
        configure = ["cmake", "--fresh", "-S", ROOT, "-B", self.build_temp, "-G", "Ninja"]
        subprocess.run([*configure, *definitions], check=True)
        subprocess.run(["cmake", "--build", self.build_temp], check=True)

    def get_outputs(self) -> list[str]:
        return []

    def get_output_mapping(self) -> dict[str, str]:
        return {}


# The extension has no sources of its own; naming one marks the wheel as platform-specific.
setup(ext_modules=[Extension("fastmine._native", [])], cmdclass={"build_ext": CMakeBuild})
