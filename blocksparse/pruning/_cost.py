"""When a sparser map is worth having, by an estimate of the time on the CPU."""

from collections.abc import Sequence

import numpy as np

from ..lut import ChannelMap
from ._kernel import Kernel

# A change pays if it leaves at most this share of a layer's cost.
PAYS = 0.8
# The kernels take as long over a block with fewer outputs as over one with this many.
_LEAST_OUTPUTS = 4
# With fewer inputs, as in an RGB stem, the time goes into moving the images.
_LEAST_INPUTS = 8


def cost(channel_map: ChannelMap) -> float:
    """As a share of the dense convolution's time."""
    work = channel_map.input_counts @ np.maximum(channel_map.output_counts, _LEAST_OUTPUTS)
    return float(work / (channel_map.in_channels * max(channel_map.out_channels, _LEAST_OUTPUTS)))


def pays(new: ChannelMap, old: ChannelMap) -> bool:
    return cost(new) <= PAYS * cost(old)


def is_wide(kernel: Kernel) -> bool:
    """Whether it has enough inputs to gain from pruning."""
    return kernel.channels[0] >= _LEAST_INPUTS


def lossless_map(kernel: Kernel, block: Sequence[int]) -> ChannelMap:
    """The cheapest map that holds every weight but zeros."""
    own, used = kernel.own_map(), kernel.nonzero_pairs()[None]
    if not 0 < used.sum() <= PAYS * own.pair_count:
        return own
    best = min(ChannelMap.from_kernel(used, block), ChannelMap.from_kernel(used), key=cost)
    return best if pays(best, own) else own
