"""Block-sparse convolution for TensorFlow, PyTorch and JAX: pay only for the channels that you connect.

>>> import numpy as np
>>> from blocksparse import ChannelMap, layers
>>> layer = layers.BlocksparseConv(ChannelMap.grouped(32, 64, groups=4), 3, padding="same")
>>> tuple(layer(np.zeros((1, 14, 14, 32), "float32")).shape)
(1, 14, 14, 64)
"""

import importlib
from typing import TYPE_CHECKING, Any

from ._extras import naming_extras as _naming_extras
from ._registration import register_once_keras_is_imported as _register

if TYPE_CHECKING:
    from . import conv, core, layers, lut, norms, pruning
    from .conv import (
        BlocksparseConv,
        BlocksparseDeconv,
        ConvEdgeBias,
        conv_edge_bias_init,
        cwise_linear,
        deconv_edge_bias_init,
    )
    from .keras import GradualPruning, PruneAndRegrow, densify, for_inference, freeze_batch_norms, recover, sparsify
    from .lut import ChannelMap, CudnnRule
    from .norms import batch_norm

__all__ = [
    "BlocksparseConv",
    "BlocksparseDeconv",
    "ChannelMap",
    "ConvEdgeBias",
    "CudnnRule",
    "GradualPruning",
    "PruneAndRegrow",
    "batch_norm",
    "conv",
    "conv_edge_bias_init",
    "core",
    "cwise_linear",
    "deconv_edge_bias_init",
    "densify",
    "for_inference",
    "freeze_batch_norms",
    "layers",
    "lut",
    "norms",
    "pruning",
    "recover",
    "sparsify",
]

# Names load on first use, so that nothing imports a framework which is not installed.
_MODULE_OF = {
    "BlocksparseConv": "conv",
    "BlocksparseDeconv": "conv",
    "ChannelMap": "lut",
    "ConvEdgeBias": "conv",
    "CudnnRule": "lut",
    "GradualPruning": "keras",
    "PruneAndRegrow": "keras",
    "batch_norm": "norms",
    "conv_edge_bias_init": "conv",
    "cwise_linear": "conv",
    "deconv_edge_bias_init": "conv",
    "densify": "keras",
    "for_inference": "keras",
    "freeze_batch_norms": "keras",
    "recover": "keras",
    "sparsify": "keras",
}

_register()


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with _naming_extras():
        module = importlib.import_module(f".{_MODULE_OF.get(name, name)}", __name__)
    return getattr(module, name) if name in _MODULE_OF else module


def __dir__() -> list[str]:
    return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})
