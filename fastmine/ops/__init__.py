"""The layer between the public functions and the back ends: autograd, compilation, dispatch."""
