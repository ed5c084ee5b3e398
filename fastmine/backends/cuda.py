"""The CUDA C++ back end."""


def absence() -> str | None:
    return "fastmine was built without its CUDA kernels"
