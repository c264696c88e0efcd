"""Block-sparse convolution for JAX. It works under `jit`, `vmap`, derivatives of any order, and a sharded batch."""

from . import _onnx_export  # noqa: F401
from ._conv import conv

__all__ = ["conv"]
