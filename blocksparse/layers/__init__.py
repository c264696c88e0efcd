"""Keras layers. Importing this module is all that it takes to load a saved model that holds them."""

from ._conv import BlocksparseConv

__all__ = ["BlocksparseConv"]
