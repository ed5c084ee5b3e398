"""Builds the native modules with CMake and ninja. Everything else is in pyproject.toml."""

import fnmatch
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()
# tools/other_systems names another platform, and gives the rest of a cross build in CMAKE_ARGS.
OTHER_PLATFORM = os.environ.get("FASTMINE_PLATFORM")
PLATFORM = OTHER_PLATFORM or sysconfig.get_platform()
# Zig's options change from one series to the next.
ZIG = "ziglang~=0.17.1"
# Without a target, Zig would build for this very processor. The systems are as old as torch's.
ZIG_TARGETS = {
    "linux-x86_64": "x86_64-linux-gnu.2.28",
    "linux-aarch64": "aarch64-linux-gnu.2.28",
    "macosx-*-arm64": "aarch64-macos.14.0",
    "macosx-*-universal2": "aarch64-macos.14.0",
    "win-amd64": "x86_64-windows-gnu",
}
PROBE = """
#if defined(__clang__) ? __clang_major__ < 14 : __GNUC__ < 11
#error older than GCC 11 and Clang 14
#endif
#include <bit>
int main() { return std::bit_cast<int>(0.0f); }
"""


def compiles(command: list[str]) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(folder, "probe.cpp"), Path(folder, "probe")
        source.write_text(PROBE)
        done = subprocess.run([*command, "-std=c++20", source, "-o", program], capture_output=True)
    return done.returncode == 0


def system_compiler() -> list[str] | None:
    """The command of a compiler that is good enough, unless CXX=zig asks for Zig's."""
    named = os.environ.get("CXX")
    # MSVC lacks GCC's vector types, and MinGW's GCC misaligns AVX vectors on the stack.
    if sys.platform == "win32" or named == "zig":
        return None
    for command in map(shlex.split, [named] if named else ["c++", "g++", "clang++"]):
        if shutil.which(command[0]) and compiles(command):
            return command
    return None


COMPILER = system_compiler()
ZIG_TARGET = next(
    (target for pattern, target in ZIG_TARGETS.items() if fnmatch.fnmatch(PLATFORM, pattern)), None
)


def compiler_settings() -> dict[str, str]:
    if COMPILER:
        return {"CMAKE_CXX_COMPILER": ";".join(COMPILER)}
    if not ZIG_TARGET:
        sys.exit(
            f"fastmine found no C++20 compiler that it can use, and has none for {PLATFORM}.\n"
            "On Windows, use Python for x86-64. Elsewhere, install GCC 11, Clang 14 or newer."
        )
    package = importlib.util.find_spec("ziglang")
    if package is None or package.origin is None:
        sys.exit(
            "fastmine found no C++20 compiler that it can use, and Zig's is not installed.\n"
            f'Leave out --no-build-isolation, or first run: pip install "{ZIG}"'
        )
    zig = Path(package.origin).with_name("zig.exe" if sys.platform == "win32" else "zig")
    # Zig compiles its C++ library anew for each choice of these options, which takes a minute. As
    # part of the command, they hold for CMake's trials too.
    command = [zig.as_posix(), "c++", "-target", ZIG_TARGET, "-O2", "-fPIC", "-s"]
    return {"CMAKE_CXX_COMPILER": ";".join(command), "FASTMINE_ZIG": "ON"}


def check_python_headers() -> None:
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        version = sysconfig.get_python_version()
        sys.exit(
            "fastmine needs Python's headers, which this Python came without.\n"
            f"Install the package python{version}-dev (Debian, Ubuntu) or python{version}-devel."
        )


def other_way_to_build() -> str:
    if COMPILER:
        return "To try Zig's compiler instead, set CXX=zig."
    if sys.platform == "win32":
        return "Zig's is the only compiler for Windows. Under WSL, fastmine also builds with GCC."
    return "To try another compiler than Zig's, set CXX to GCC 11, Clang 14 or newer."


class CMakeBuild(build_ext):
    def run(self) -> None:
        check_python_headers()
        in_place = self.inplace or self.editable_mode
        package = (ROOT if in_place else Path(self.build_lib).resolve()) / "fastmine"
        settings = compiler_settings() | {
            "FASTMINE_OUTPUT": (package / "_native").as_posix(),
            "Python_EXECUTABLE": Path(sys.executable).as_posix(),
            "pybind11_DIR": Path(pybind11.get_cmake_dir()).as_posix(),
        }
        definitions = [f"-D{name}={value}" for name, value in settings.items()]
        definitions += shlex.split(os.environ.get("CMAKE_ARGS", ""))
        # --fresh, because the tools of an earlier isolated build are gone.
        configure = ["cmake", "--fresh", "-S", ROOT, "-B", self.build_temp, "-G", "Ninja"]
        for command in ([*configure, *definitions], ["cmake", "--build", self.build_temp]):
            if subprocess.run(command).returncode:
                cure = other_way_to_build()
                sys.exit(f"fastmine's kernels did not build, for the reason above.\n{cure}")

    def get_outputs(self) -> list[str]:
        return []

    def get_output_mapping(self) -> dict[str, str]:
        return {}


setup(
    # The extension has no sources of its own; naming one marks the wheel as platform-specific.
    ext_modules=[Extension("fastmine._native", [])],
    cmdclass={"build_ext": CMakeBuild},
    options={"bdist_wheel": {"plat_name": OTHER_PLATFORM}} if OTHER_PLATFORM else {},
    # pip adds these to the build's own environment, after those of pyproject.toml.
    setup_requires=[ZIG] if ZIG_TARGET and not COMPILER else [],
)
