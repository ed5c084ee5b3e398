"""A run as it is stored: its recipe, its checkpoint and its model."""
