"""What a node takes in an inference runtime, with our kernels and with the runtime's own.

Times are in multiply-adds of a dense kernel, of which two cores do about 90 in a nanosecond. The constants are fitted
to profiles of whole networks in ONNX Runtime, on two cores with AVX2. Nothing is timed or asked of the processor here,
so a model compiles to the same file everywhere.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ..lut import ChannelMap, QuadBlocks
from ._nodes import Activation, Convolution, Tensor

Sizes = Callable[[Tensor], int]  # a tensor's elements in a typical call


class _Rates(NamedTuple):
    """Of one side's convolutions."""

    call: float
    product: float
    weight: float  # fetched once in each call, at best from the last cache
    element: float  # of an image, read or written
    activations: Mapping[str, float]  # for each result; the others cost next to nothing


_ACTIVATIONS = {"silu": 38, "gelu": 60, "hard_silu": 5}
_RUNTIME = _Rates(1.5e5, 0.92, 4, 6, _ACTIVATIONS)
_RUNTIME_DEPTHWISE = _Rates(1.5e5, 2.2, 4, 6, _ACTIVATIONS)
_OUR_ACTIVATIONS = {"silu": 45, "gelu": 80, "hard_silu": 15}
_OURS = _Rates(3e5, 0.9, 4, 7, _OUR_ACTIVATIONS)
_OURS_DEPTHWISE = _Rates(3e5, 1.6, 4, 9, _OUR_ACTIVATIONS)

PASS = 25.0  # reading and writing an element, as an element-wise node does
_TRANSPOSITION = 45.0  # likewise, into another layout

# Our products, against those of a dense layer.
_SPARSE = 0.25  # more, at a density near 0, since a source that is loaded serves fewer results
_WIDTHS, _SLOWDOWNS = (1, 2, 4, 8, 16), (3.0, 2.0, 1.18, 1.12, 1.0)  # by the outputs side by side in a block
_SCATTERED = 1.18  # the most that it costs if they lie apart
_NARROW = 1.1  # a map that is slower than this counts as one of narrow blocks
_WINOGRAD = 0.68  # for a filter of 3×3 or 5×5, with the transforms of the images
_WORST_WINOGRAD = 1.25
# What a call costs besides its products, as if it had so many more positions.
_NARROW_POSITIONS = 10  # for narrow blocks, whose vectors run along the positions
_WINOGRAD_POSITIONS = 20  # for transforming the weights, and for tiles that overhang a small image

# The runtime keeps 2-D images in blocks of channels, and wants several blocks of outputs at once. Groups that do not
# fill a block, other ranks and transposed layers are unfolded into a matrix.
_CHANNEL_BLOCK = 8
_GROUP_WIDTHS, _GROUP_SLOWDOWNS = (8, 16, 32), (1.9, 1.4, 1.0)
_UNFOLDING = 12.0  # for each element of that matrix

# In int8, for each vector of positions. Our kernels' vectors run along the positions, and the runtime's do not.
_INT8_LANES = 8
_INT8_BLOCK, _INT8_RESULT, _INT8_FEED = 14.0, 46.0, 24.0  # a feed is four inputs at one tap
_INT8_WEIGHT_SIZES, _INT8_SLOWDOWNS = (15, 30, 64), (0.95, 1.05, 1.25)  # large weights fill the 16-bit sums sooner
_INT8_RUNTIME_BLOCK, _INT8_RUNTIME_RESULT = 14.7, 126.0
_INT8_PASS, _INT8_CROSSING = 80.0, 100.0  # of an element-wise node; and out of our layout and back, less the runtime's
_INT8_RUNTIME_WEIGHT = 1.0  # once in a call


class Int8Work(NamedTuple):
    blocks: QuadBlocks
    dense_weights: int
    positions: float
    passes_saved: int  # the runtime's element-wise nodes that it stands for
    crosses: bool  # whether its result is wanted in another layout
    falls_back: bool  # whether the runtime would compute it in float32

    @property
    def fills_vectors(self) -> bool:
        return self.positions >= _INT8_LANES


def int8_time(blocks: float, outputs: int, feeds: int, positions: float) -> float:
    """Of one of our int8 layers."""
    vectors = math.ceil(positions / _INT8_LANES)
    return vectors * (_INT8_BLOCK * blocks + _INT8_RESULT * outputs + _INT8_FEED * feeds) + _INT8_BLOCK * blocks / 2


def int8_gain(work: Int8Work) -> float:
    """The time saved on the runtime's int8 layer."""
    blocks, vectors = work.blocks, work.positions / _INT8_LANES
    size = np.abs(blocks.weights, dtype=np.int16).mean() if len(blocks.quads) else 0
    count = len(blocks.quads) * float(np.interp(size, _INT8_WEIGHT_SIZES, _INT8_SLOWDOWNS))
    ours = int8_time(count, blocks.out_channels, blocks.feed_count, work.positions)
    ours += work.crosses * (_RUNTIME.call + _INT8_CROSSING * vectors * (blocks.in_channels + blocks.out_channels) / 2)
    # The runtime too spends a whole block on a weight of a depthwise layer.
    dense = max(work.dense_weights / 4, min(work.dense_weights, blocks.out_channels * blocks.tap_count) * 1.6)
    results = (_INT8_RUNTIME_RESULT + _INT8_PASS * work.passes_saved) * blocks.out_channels
    block = 4 * _INT8_LANES * _RUNTIME.product if work.falls_back else _INT8_RUNTIME_BLOCK
    return vectors * (block * dense + results) + _INT8_RUNTIME_WEIGHT * work.dense_weights - ours


def crossing_time(size: int) -> float:
    return _RUNTIME.call + _TRANSPOSITION * size


def padded_pairs(channel_map: ChannelMap, side_by_side: bool = False) -> float:
    """The pairs of a dense layer that would take as long. With `side_by_side`, once each block's outputs lie so."""
    slowdowns = np.interp(channel_map.output_counts, _WIDTHS, _SLOWDOWNS)
    if not side_by_side:
        runs = [1 + np.count_nonzero(np.diff(outputs) != 1) for _, outputs in channel_map.blocks]
        by_runs = np.interp(channel_map.output_counts / runs, _WIDTHS, _SLOWDOWNS)
        slowdowns = np.maximum(slowdowns, np.minimum(by_runs, _SCATTERED))
    return float((channel_map.input_counts * channel_map.output_counts) @ slowdowns)


def our_time(own: Convolution, sizes: Sizes) -> float:
    """With all that it has taken in."""
    channel_map = own.channel_map
    weights = channel_map.pair_count * own.window.taps
    if _is_depthwise(channel_map):
        return _time(own, sizes, _OURS_DEPTHWISE, weights)
    slowdown = padded_pairs(channel_map, side_by_side=own.output_order is not None) / channel_map.pair_count
    positions = _positions(own, sizes)
    if slowdown > _NARROW:
        slowdown *= (1 + _NARROW_POSITIONS / positions) * (_WINOGRAD if _has_transform(own) else 1)
    elif _has_transform(own):
        slowdown *= min(_WINOGRAD + _WINOGRAD_POSITIONS / positions, _WORST_WINOGRAD)
    return _time(own, sizes, _OURS, weights, slowdown * (1 + _SPARSE * (1 - channel_map.density)))


def runtime_time(own: Convolution, sizes: Sizes) -> float:
    """Of the nodes that it stands for."""
    assert own.kernel is not None
    kernel, (inputs, outputs) = own.kernel, own.kernel.channels
    weights, widths = kernel.dense_size // kernel.groups, (inputs // kernel.groups, outputs // kernel.groups)
    if widths == (1, 1):
        return _time(own, sizes, _RUNTIME_DEPTHWISE, weights)
    fills_blocks = kernel.groups == 1 or not any(width % _CHANNEL_BLOCK for width in widths)
    if fills_blocks and own.window.rank == 2 and not (own.is_transposed or own.channels_last):
        return _time(own, sizes, _RUNTIME, weights, float(np.interp(widths[1], _GROUP_WIDTHS, _GROUP_SLOWDOWNS)))
    unfolded = kernel.taps * _positions(own, sizes) * (outputs if own.is_transposed else inputs) * (kernel.taps > 1)
    adding = PASS * sizes(own.outputs[0]) * ("add" in own.taken)
    return _time(own, sizes, _RUNTIME, weights) + _UNFOLDING * unfolded + adding


def _time(own: Convolution, sizes: Sizes, rates: _Rates, weights: int, slowdown: float = 1) -> float:
    activation = own.taken.get("activation")
    per_result = rates.activations.get(activation.function, 0) if isinstance(activation, Activation) else 0
    images = rates.element * sum(map(sizes, own.inputs + own.outputs)) + per_result * sizes(own.outputs[0])
    return rates.call + weights * (rates.weight + rates.product * slowdown * _positions(own, sizes)) + images


def _is_depthwise(channel_map: ChannelMap) -> bool:
    channels = channel_map.in_channels
    return channel_map.pair_count == channels and channel_map == ChannelMap.grouped(channels, channels, channels)


def _positions(own: Convolution, sizes: Sizes) -> float:
    """At which it applies its filter."""
    if own.is_transposed:
        return sizes(own.inputs[0]) / own.channel_map.in_channels
    return sizes(own.outputs[0]) / own.channel_map.out_channels


def _has_transform(own: Convolution) -> bool:
    """Whether Winograd's algorithm will run."""
    window = own.window
    is_padded = window.padding == "same" or np.min(window.padding) > 0
    is_plain = window.filter_size in ((3, 3), (5, 5)) and max(window.strides + window.dilations) == 1
    return bool(is_plain and is_padded and own.channel_map.fan_in.mean() >= 16)
