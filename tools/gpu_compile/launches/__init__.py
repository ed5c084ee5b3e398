"""Each module's `launch()` makes, on CPU tensors, the Triton launches that are to be compiled."""
