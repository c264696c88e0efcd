"""The two layers, and their flat kernels."""

from ._conv import BlocksparseConv
from ._conv_transpose import BlocksparseConvTranspose

__all__ = ["BlocksparseConv", "BlocksparseConvTranspose"]
