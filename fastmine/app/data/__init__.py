"""Reads labelled images, and makes batches of them."""
