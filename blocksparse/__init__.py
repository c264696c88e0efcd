"""Block-sparse convolution for TensorFlow: pay only for the channels that you connect.

>>> import numpy as np
>>> from blocksparse import ChannelMap, layers
>>> layer = layers.BlocksparseConv(ChannelMap.grouped(32, 64, groups=4), 3, padding="same")
>>> tuple(layer(np.zeros((1, 14, 14, 32), "float32")).shape)
(1, 14, 14, 64)
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import conv, core, layers, lut
    from .conv import BlocksparseConv
    from .lut import ChannelMap, CudnnRule

__all__ = ["BlocksparseConv", "ChannelMap", "CudnnRule", "conv", "core", "layers", "lut"]

# Names load on first use, so that the planner works where TensorFlow is not installed.
_MODULE_OF = {"BlocksparseConv": "conv", "ChannelMap": "lut", "CudnnRule": "lut"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f".{_MODULE_OF.get(name, name)}", __name__)
    return getattr(module, name) if name in _MODULE_OF else module


def __dir__() -> list[str]:
    return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})
