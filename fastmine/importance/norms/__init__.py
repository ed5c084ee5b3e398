"""The length of each sample's contribution to the parameters' gradient.

`watcher` sees the forward pass. It asks `tracker` whose rows a layer is given, and puts `taps` on
the layer's output. On the way back those make `terms`, whose norms the kernels take.
"""

from .measure import per_sample_grad_norms

__all__ = ["per_sample_grad_norms"]
