"""The GPU benchmarks that `make gpu-check` runs, and the table made from them."""
