"""Convolution op objects, with the interface of `blocksparse.conv` in openai/blocksparse.

The short names are that interface's: `BCK` is the list of blocks, `C` and `K` count input and output channels, and
`TRS`, `DHW` and `MPQ` are the sizes of the filter, the input image and the output image.
"""

from .tensorflow.openai._cwise_linear import cwise_linear
from .tensorflow.openai._edge_bias import ConvEdgeBias, conv_edge_bias_init, deconv_edge_bias_init
from .tensorflow.openai._op_objects import BlocksparseConv, BlocksparseDeconv

__all__ = [
    "BlocksparseConv",
    "BlocksparseDeconv",
    "ConvEdgeBias",
    "conv_edge_bias_init",
    "cwise_linear",
    "deconv_edge_bias_init",
]
