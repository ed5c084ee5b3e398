"""Names in the loss modules that 0.2.0 pickled. A module's `__setstate__` drops them."""

triplet_options = contrastive_options = None
