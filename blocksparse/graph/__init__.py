"""A model as a small graph that knows no framework, and the passes over it that change no result.

A front end reads its model into a `Graph`, and writes the `Convolution`s that have changed into a copy of the model.
"""

from ._affines import merge_affines
from ._chains import match_chains
from ._channel_order import order_channels
from ._graph import Graph
from ._kernel import Kernel
from ._layouts import channels_last_tensors, takes_any_layout
from ._nodes import ROLES, Activation, Add, Affine, Convolution, Node, Opaque, Padding, Tensor, Transposition
from ._regions import Regions, choose_regions
from ._times import Int8Work, int8_gain, int8_time
from ._zeros import find_any_zeros, find_zeros

__all__ = [
    "ROLES",
    "Activation",
    "Add",
    "Affine",
    "Convolution",
    "Graph",
    "Int8Work",
    "Kernel",
    "Node",
    "Opaque",
    "Padding",
    "Regions",
    "Tensor",
    "Transposition",
    "channels_last_tensors",
    "choose_regions",
    "find_any_zeros",
    "find_zeros",
    "int8_gain",
    "int8_time",
    "match_chains",
    "merge_affines",
    "order_channels",
    "takes_any_layout",
]
