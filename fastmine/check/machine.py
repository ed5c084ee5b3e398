"""Names the device and the software."""

import platform
import sys
from importlib import metadata

import torch


def describe(device: torch.device) -> dict[str, str]:
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        name = f"{torch.cuda.get_device_name(device)} (sm_{major}{minor})"
    elif device.type == "cpu":
        name = f"CPU ({platform.machine()}, {torch.get_num_threads()} threads)"
    else:
        name = f"{device}, through the CPU kernels"
    triton = "triton-windows" if sys.platform == "win32" else "triton"
    versions = {
        package: next((found.version for found in metadata.distributions(name=package)), "absent")
        for package in ("fastmine", "torch", triton)
    }
    return {"device": name, "Python": platform.python_version(), **versions}
