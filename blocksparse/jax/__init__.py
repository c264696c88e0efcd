"""Block-sparse convolution for JAX. It works under `jit`, `vmap`, derivatives of any order, and a sharded batch."""

from ._conv import conv

__all__ = ["conv"]
