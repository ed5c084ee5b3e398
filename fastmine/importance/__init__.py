"""Which samples matter, and how to spend the backward pass on them."""
