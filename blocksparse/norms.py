"""Batch normalisation of channels-first tensors, with the interface of `blocksparse.norms` in openai/blocksparse.

The gain `g`, the bias `b`, `mean` and `variance` each have shape `(C,)` or `(1, C, 1, ...)`.
"""

from .tensorflow.openai._norms import (
    batch_norm,
    batch_norm_grad_test,
    batch_norm_inf_test,
    batch_norm_inference,
    batch_norm_test,
)

__all__ = ["batch_norm", "batch_norm_grad_test", "batch_norm_inf_test", "batch_norm_inference", "batch_norm_test"]
