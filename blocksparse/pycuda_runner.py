"""Runs and times the passes on a GPU, from NumPy arrays. Needs PyCUDA (the extra `[pycuda]`), but not TensorFlow."""

from .core._pycuda_runner import Runner, Timing

__all__ = ["Runner", "Timing"]
