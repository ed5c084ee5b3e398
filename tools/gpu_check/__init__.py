"""Builds, tests, sanitizes and times the GPU back ends in one run."""
