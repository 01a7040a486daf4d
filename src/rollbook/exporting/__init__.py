"""Policies as ONNX files, translated from a JAX trace of the one definition in `networks`."""
