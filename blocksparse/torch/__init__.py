"""Block-sparse convolution for PyTorch: the modules, and the conversion of whole models."""

from ._convert import densify, restore, sparsify
from ._modules import BlocksparseConv, BlocksparseConvTranspose

__all__ = ["BlocksparseConv", "BlocksparseConvTranspose", "densify", "restore", "sparsify"]
