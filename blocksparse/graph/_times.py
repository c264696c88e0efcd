"""What a node takes in an inference runtime, with our kernels and with the runtime's own.

Times are in multiply-adds of the runtime's dense kernel, of which a core does about 45 in a nanosecond. The constants
are fitted to profiles of whole networks in ONNX Runtime, with AVX2. Nothing is timed or asked of the processor here,
so a model compiles to the same file everywhere.
"""

from collections.abc import Callable

import numpy as np

from ..lut import ChannelMap
from ._nodes import Activation, Convolution, Tensor

Sizes = Callable[[Tensor], int]  # a tensor's elements in a typical call

PASS = 12.0  # reading and writing an element, as an element-wise node does
_TRANSPOSITION = 25.0  # likewise, into another layout
_NODE = 1.5e5  # starting any node
_WEIGHT = 10.0  # fetching a weight from memory, once in each call
_IMAGE = 4.0  # a convolution's reading or writing of an element

_OUR_CALL = 4e5
_OUR_PRODUCT = 1.05
_OUR_SPARSE_PRODUCT = 0.15  # more, since a source that is loaded serves fewer results
# A multiply-add against that of a wide block, by the outputs that lie side by side in its own.
_WIDTHS, _SLOWDOWNS = (1, 2, 4, 8, 16), (3.0, 2.0, 1.3, 1.15, 1.0)
_SCATTERED = 1.3  # the most that it costs if they lie apart
_WINOGRAD = 0.7  # of the products of a filter that is 3 or 5 high, with the transforms
_DEPTHWISE, _OUR_DEPTHWISE = 3.0, 3.0

# The runtime keeps 2-D images in blocks of channels. Groups that do not fill those, other ranks and transposed layers
# are unfolded into a matrix.
_CHANNEL_BLOCK = 8
_UNFOLDING = 15.0  # for each element of that matrix
_FUSED_BY_RUNTIME = ("relu", "relu6", "leaky_relu")


def crossing_time(size: int) -> float:
    return _NODE + _TRANSPOSITION * size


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
    channel_map, window = own.channel_map, own.window
    if channel_map.input_counts.max() == 1 and channel_map.in_channels == channel_map.out_channels == len(channel_map):
        pairs = _OUR_DEPTHWISE * channel_map.pair_count
    else:
        product = _OUR_PRODUCT + _OUR_SPARSE_PRODUCT * (1 - channel_map.density)
        pairs = product * padded_pairs(channel_map, side_by_side=own.output_order is not None)
        if _has_transform(own):
            pairs *= _WINOGRAD
    images = sum(map(sizes, own.inputs + own.outputs))
    weights = channel_map.pair_count * window.taps
    return _OUR_CALL + pairs * window.taps * _positions(own, sizes) + _WEIGHT * weights + _IMAGE * images


def runtime_time(own: Convolution, sizes: Sizes) -> float:
    """Of the nodes that it stands for."""
    assert own.kernel is not None
    kernel, positions, results = own.kernel, _positions(own, sizes), sizes(own.outputs[0])
    weights, (inputs, outputs) = kernel.dense_size // kernel.groups, kernel.channels
    is_depthwise = kernel.groups == inputs == outputs > 1
    fills_blocks = not (inputs // kernel.groups % _CHANNEL_BLOCK or outputs // kernel.groups % _CHANNEL_BLOCK)
    is_blocked = own.window.rank == 2 and not (own.is_transposed or own.channels_last)
    is_blocked &= kernel.groups == 1 or is_depthwise or fills_blocks
    time = _NODE + weights * (positions * (_DEPTHWISE if is_depthwise else 1) + _WEIGHT)
    time += _IMAGE * sum(map(sizes, own.inputs + own.outputs))
    if not is_blocked and kernel.taps > 1:
        time += _UNFOLDING * kernel.taps * positions * (outputs if own.is_transposed else inputs)
    activation = own.taken.get("activation")
    passes = isinstance(activation, Activation) and activation.function not in _FUSED_BY_RUNTIME
    return time + (passes + ("add" in own.taken and not is_blocked)) * (_NODE + PASS * results)


def _positions(own: Convolution, sizes: Sizes) -> float:
    """At which it applies its filter."""
    if own.is_transposed:
        return sizes(own.inputs[0]) / own.channel_map.in_channels
    return sizes(own.outputs[0]) / own.channel_map.out_channels


def _has_transform(own: Convolution) -> bool:
    """Whether Winograd's algorithm will run, and gain."""
    window = own.window
    is_padded = window.padding == "same" or np.min(window.padding) > 0
    is_plain = window.filter_size in ((3, 3), (5, 5)) and max(window.strides + window.dilations) == 1
    return bool(is_plain and is_padded and own.channel_map.fan_in.mean() >= 16)
