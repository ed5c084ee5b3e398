"""Scores an embedding."""
