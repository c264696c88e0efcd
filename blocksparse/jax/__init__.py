"""Block-sparse convolution for JAX. It works under `jit`, `vmap`, derivatives of any order, and a sharded batch."""

from .._extras import naming_extras

with naming_extras():
    from ._conv import conv

    # isort: split
    from . import _onnx_export  # noqa: F401

__all__ = ["conv"]
