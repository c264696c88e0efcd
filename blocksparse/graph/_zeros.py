"""Finds the layers whose groups, or blocks of zeros, make them faster with nothing lost."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..lut import ChannelMap
from ._cost import PAYS, cost, is_wide, pays, pays_as_one_call
from ._graph import Graph
from ._kernel import Kernel
from ._times import padded_pairs

# So many neighbouring outputs may share a list of inputs, in which stray zeros then count as weights.
_TILE_WIDTHS = (16, 8, 4, 1)


def find_zeros(graph: Graph, block: Sequence[int]) -> Graph:
    """For each stock layer that has a kernel, and is not replaced yet. A reason that it has for staying is kept."""
    changes = {}
    for own in graph.convolutions:
        if own.kernel and not (own.is_replaced or own.is_ours):
            channel_map = lossless_map(own.kernel, block)
            reason = why_no_gain(own.kernel, channel_map, own.usual_positions, "too few blocks of zeros")
            changes[own] = own.left_alone(own.skipped or reason) if reason else own.with_blocks(channel_map)
    return graph.replacing(changes)


def find_any_zeros(graph: Graph) -> Graph:
    """Gives each layer that has a kernel its fastest map, whatever the shape of its blocks and the order of channels.

    All of them are then marked as replaced, dense ones too. `choose_regions` takes that back where it does not pay.
    """
    changes = {}
    for own in graph.convolutions:
        if own.kernel and not own.is_ours:
            channel_map = _fastest_map(own.kernel, own.channel_map)
            is_regrouped = padded_pairs(channel_map, side_by_side=True) < padded_pairs(channel_map)
            changes[own] = replace(own.with_blocks(channel_map), is_regrouped=is_regrouped)
    return graph.replacing(changes)


def _fastest_map(kernel: Kernel, own: ChannelMap) -> ChannelMap:
    if not 0 < np.count_nonzero(kernel.matrix().reshape(kernel.taps, -1).any(axis=0)) < own.pair_count:
        return own
    used, maps = kernel.nonzero_pairs(), [own]
    for width in _TILE_WIDTHS:
        tiles = np.logical_or.reduceat(used, np.arange(0, used.shape[1], width), axis=1)
        pairs = tiles.repeat(width, axis=1)[:, : used.shape[1]]
        if np.count_nonzero(pairs) < min(other.pair_count for other in maps):
            maps.append(ChannelMap.from_kernel(pairs[None]))
    return min(maps, key=lambda other: padded_pairs(other) + padded_pairs(other, side_by_side=True))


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
