"""Finds the layers whose groups, or blocks of zeros, make them faster with nothing lost."""

from collections.abc import Sequence

from ..lut import ChannelMap
from ._cost import PAYS, cost, is_wide, pays, pays_as_one_call
from ._graph import Graph
from ._kernel import Kernel


def find_zeros(graph: Graph, block: Sequence[int]) -> Graph:
    """For each stock layer that has a kernel, and is not replaced yet. A reason that it has for staying is kept."""
    changes = {}
    for own in graph.convolutions:
        if own.kernel and not (own.is_replaced or own.is_ours):
            channel_map = lossless_map(own.kernel, block)
            reason = why_no_gain(own.kernel, channel_map, own.usual_positions, "too few blocks of zeros")
            changes[own] = own.left_alone(own.skipped or reason) if reason else own.with_blocks(channel_map)
    return graph.replacing(changes)


def lossless_map(kernel: Kernel, block: Sequence[int]) -> ChannelMap:
    """The cheapest map that holds every weight but zeros."""
    own, used = kernel.own_map(), kernel.nonzero_pairs()[None]
    if not 0 < used.sum() <= PAYS * own.pair_count:
        return own
    best = min(ChannelMap.from_kernel(used, block), ChannelMap.from_kernel(used), key=cost)
    return best if pays(best, own) else own


def why_no_gain(kernel: Kernel, channel_map: ChannelMap, positions: int | None, if_too_dense: str) -> str | None:
    """Why a layer with these blocks would be no faster than the stock one. `positions` is as `usual_positions`."""
    if kernel.groups == 1 and not is_wide(kernel):
        return f"only {kernel.channels[0]} input channels"
    if kernel.groups == 1 and not pays(channel_map, kernel.own_map()):
        return if_too_dense
    return None if pays_as_one_call(kernel, channel_map, positions) else "too small to gain time"
