"""Compiles and links the wheel for Apple silicon, which cannot be run here.

python -m tools.other_systems.macos
"""

import struct
import sys
import zipfile

from tools.other_systems import cross
from tools.other_systems.cross import VERSION_TAG

MACOS = cross.System(
    name="macos",
    platform="macosx-14.0-arm64",
    conda_platform="osx-arm64",
    compiler="zig",
    module_suffix=f".cpython-{VERSION_TAG}-darwin.so",
    cmake_system="Darwin",
    cmake_processor="arm64",
)
MACH_O_FOR_ARM = struct.pack("<II", 0xFEEDFACF, 0x0100000C)  # MH_MAGIC_64, CPU_TYPE_ARM64


def main() -> None:
    MACOS.install_python()
    wheel = MACOS.build_wheel()
    with zipfile.ZipFile(wheel) as archive:
        for name in ("metric", "importance"):
            module = archive.read(f"fastmine/_native/portable/{name}{MACOS.module_suffix}")
            if not module.startswith(MACH_O_FOR_ARM) or f"_PyInit_{name}".encode() not in module:
                sys.exit(f"{name} in {wheel} is not a Python module for Apple silicon")
    print(f"{wheel.name} is compiled and linked.")


if __name__ == "__main__":
    main()
