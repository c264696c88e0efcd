"""The kinds of node. Each keeps a handle to what it was read from, which only its own front end looks into."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ..lut import ChannelMap, Window
from ..lut.integers import Ints
from ._kernel import Kernel

Tensor = Any  # any key that tells a tensor from the others in its graph

# The steps of activation(batch_norm(convolution(pad(x))) + residual) that a convolution can take in, in order.
ROLES = ("padding", "batch norm", "add", "activation")


@dataclass(frozen=True, eq=False, kw_only=True)
class Node:
    role: ClassVar[str | None] = None

    origin: Any = None
    name: str = ""
    inputs: tuple[Tensor, ...] = ()
    outputs: tuple[Tensor, ...] = ()
    stays: bool = False  # no convolution may take it in
    precision: Any = None  # a convolution takes in only nodes of its own precision, or of None
    treats_channels_alike: bool = True  # a user's own activation or constraint might not


@dataclass(frozen=True, eq=False, kw_only=True)
class Opaque(Node):
    """Whatever a reader does not know. Every pass leaves it alone."""

    takes_any_layout: bool = False  # it works on images in any order in memory, as a pool does
    # Its time on images that lie channels last, less that on others, in passes over its largest tensor.
    passes_lost: float = 0.0


@dataclass(frozen=True, eq=False, kw_only=True)
class Padding(Node):
    """With zeros."""

    role = "padding"
    sides: tuple[tuple[int, int], ...]  # before and after each image axis
    channels_last: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class Affine(Node):
    """A gain and a shift for each channel, as a batch norm is in inference."""

    role = "batch norm"
    gains: NDArray[Any]  # one for each channel, or one for all
    shifts: NDArray[Any] | None = None  # None where the writer takes them from the original
    channels_last: bool | None  # None if it treats all channels alike, so that any axis may be theirs


@dataclass(frozen=True, eq=False, kw_only=True)
class Transposition(Node):
    """The model's own move of the channels, from the second axis to the last or back."""

    to_last: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class Add(Node):
    """Of two tensors."""

    role = "add"


@dataclass(frozen=True, eq=False, kw_only=True)
class Activation(Node):
    """One that the kernels have."""

    role = "activation"
    function: str
    slope: float = 0.0  # of "leaky_relu" below zero


@dataclass(frozen=True, eq=False, kw_only=True)
class Convolution(Node):
    """One layer. Its inputs are the images, and then any residual.

    A layer that runs several times, or inside an opaque node, has no tensors. It can be replaced, but takes nothing in.
    """

    window: Window
    channel_map: ChannelMap
    kernel: Kernel | None  # None where no weight may change
    weights: int  # how many it multiplies at each position
    positions: int | None = None  # over all its calls for one sample, where that is known
    # Where a layer costs a call through Python: at how many positions it will probably apply its kernel.
    usual_positions: int | None = None
    channels_last: bool = False
    has_bias: bool = False
    is_transposed: bool = False
    is_plain: bool = True  # it pads with zeros, has no hooks, and is not grouped, transposed or separable
    is_ours: bool = False  # the original is block-sparse already
    keeps_order: bool = False  # of its channels, which something outside the graph may rely on
    room: tuple[str, ...] = ROLES  # the roles that it can take in

    # What the passes decide.
    skipped: str | None = ""  # why it stays as it is, if that is known yet; None if the writer is to replace it
    is_regrouped: bool = False
    taken: Mapping[str, Node] = field(default_factory=dict)  # by their roles, in order
    input_order: Ints | None = None  # the original's channel at each place, if they have moved
    output_order: Ints | None = None
    figures: Mapping[str, float] = field(default_factory=dict)  # for the report

    @property
    def is_replaced(self) -> bool:
        return self.skipped is None

    @property
    def operations(self) -> int | None:
        """Of one sample's forward pass."""
        return None if self.positions is None else 2 * self.weights * self.positions

    def left_alone(self, reason: str) -> "Convolution":
        return replace(self, skipped=reason)

    def with_blocks(self, channel_map: ChannelMap) -> "Convolution":
        assert self.kernel is not None
        saved = (self.channel_map.pair_count - channel_map.pair_count) * self.kernel.taps
        return replace(self, channel_map=channel_map, weights=self.weights - saved, skipped=None)

    def ordered_map(self) -> ChannelMap:
        return reordered(self.channel_map, self.input_order, self.output_order)


def reordered(channel_map: ChannelMap, input_order: Ints | None, output_order: Ints | None) -> ChannelMap:
    """Between the channels' new places. Each block lists the same channels as before, so a flat kernel stays."""
    if input_order is None and output_order is None:
        return channel_map
    counts = channel_map.in_channels, channel_map.out_channels
    inputs, outputs = (
        np.arange(count) if order is None else np.argsort(order)
        for order, count in zip((input_order, output_order), counts, strict=True)
    )
    return ChannelMap([(inputs[list(ins)], outputs[list(outs)]) for ins, outs in channel_map.blocks], *counts)
