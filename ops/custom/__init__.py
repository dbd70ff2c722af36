"""Operators that ONNX lacks: how they are defined, and how our providers run them."""
