"""Runs the CPU kernels under sanitizers and on emulated Arm: `make sanitize`."""
