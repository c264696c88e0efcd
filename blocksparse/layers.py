"""Keras layers. Importing this module is all that it takes to load a saved model that holds them."""

from .keras import BlocksparseConv, BlocksparseConvTranspose

__all__ = ["BlocksparseConv", "BlocksparseConvTranspose"]
