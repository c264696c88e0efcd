"""Bounds each layer's time on an H100 from counts, without a GPU. docs/internals/gpu-floors.md has the method."""
