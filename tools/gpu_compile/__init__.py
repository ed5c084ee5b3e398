"""`make gpu-compile`: compiles the GPU kernels on a machine that has no GPU."""
