"""Keras layers. Importing this module is all that it takes to load a saved model that holds them."""

from ._conv import BlocksparseConv
from ._conv_transpose import BlocksparseConvTranspose
from ._holders import Converted as Converted  # for files only

__all__ = ["BlocksparseConv", "BlocksparseConvTranspose"]
