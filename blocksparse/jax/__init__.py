"""Block-sparse convolution for JAX. It works under `jit`, `vmap`, derivatives of any order, and a sharded batch."""

from .._extras import naming_extras

with naming_extras():
    from . import _onnx_export  # noqa: F401
    from ._conv import conv

__all__ = ["conv"]
