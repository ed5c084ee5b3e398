"""Answers from a trained run: search, clusters, suspect labels and an ONNX file."""
