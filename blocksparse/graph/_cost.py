"""When a sparser map is worth having, by an estimate of the time on the CPU."""

import numpy as np

from ..lut import ChannelMap
from ._kernel import Kernel

# A change pays if it leaves at most this share of a layer's cost.
PAYS = 0.8
# The same for an estimate of the whole time, which needs a margin only for its own error.
PAYS_IN_TIME = 0.85
# The kernels take as long over a block with fewer outputs as over one with this many.
_LEAST_OUTPUTS = 4
# With fewer inputs, as in an RGB stem, the time goes into moving the images.
_LEAST_INPUTS = 8
# The rest is in multiply-adds of a dense kernel, of which a core does about 50 in a nanosecond.
# Moving one float32 to or from memory, at about 10 GB/s.
_MOVE = 20
# A multiply-add of a sparse kernel, which reuses what it loads less often.
_SPARSE_PRODUCT = 1.15
# What a call through Python takes beyond a framework's own, about 40 microseconds of two cores.
_CALL = 4e6
# The share of the time of a framework's grouped convolution that our kernels save on the same groups.
_GROUPED_GAIN = 0.25
# The float32 in a cache line, which is read whole.
_LINE = 16


def cost(channel_map: ChannelMap) -> float:
    """As a share of the dense convolution's time."""
    work = channel_map.input_counts @ np.maximum(channel_map.output_counts, _LEAST_OUTPUTS)
    return float(work / (channel_map.in_channels * max(channel_map.out_channels, _LEAST_OUTPUTS)))


def pays(new: ChannelMap, old: ChannelMap) -> bool:
    return cost(new) <= PAYS * cost(old)


def pays_as_one_call(kernel: Kernel, channel_map: ChannelMap, positions: int | None) -> bool:
    """Whether a layer that is called on its own, beats the stock one on so many positions.

    Pruning spares products, but not the moving of the images, which is most of a narrow layer's time. Nor does it
    spare much of the reading of the weights, since each call also checks them. On small images the call itself counts.
    """
    if positions is None:
        return True
    weights, images = kernel.dense_size // kernel.groups, _MOVE * positions * sum(kernel.channels)
    dense = images + weights * (positions + _MOVE)
    if kernel.groups > 1:
        return _GROUPED_GAIN * dense + (weights - channel_map.pair_count * kernel.taps) * positions >= _CALL
    products = weights * cost(channel_map) * (_SPARSE_PRODUCT * positions + _MOVE)
    return images + products + _MOVE * _weights_checked(kernel, channel_map) + _CALL <= PAYS_IN_TIME * dense


def _weights_checked(kernel: Kernel, channel_map: ChannelMap) -> int:
    """Those of a dense weight that share a cache line with a block's."""
    inputs, outputs = channel_map.pair_channels()
    lines = np.bincount((outputs * kernel.channels[0] + inputs) * kernel.taps // _LINE)
    return max(channel_map.pair_count * kernel.taps, _LINE * int(np.count_nonzero(lines)))


def is_wide(kernel: Kernel) -> bool:
    """Whether it has enough inputs to gain from pruning."""
    return kernel.channels[0] >= _LEAST_INPUTS
