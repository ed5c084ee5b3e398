"""Checks what callers pass, once, and gathers it into the values that travel inward."""
