"""Block-sparse convolution for PyTorch: the modules, and the conversion of whole models."""

from .._extras import naming_extras

with naming_extras():
    from ._convert import densify, restore
    from ._linear import BlocksparseLinear
    from ._modules import BlocksparseConv, BlocksparseConvTranspose
    from ._recover import recover
    from ._sparsify import sparsify

__all__ = [
    "BlocksparseConv",
    "BlocksparseConvTranspose",
    "BlocksparseLinear",
    "densify",
    "recover",
    "restore",
    "sparsify",
]
