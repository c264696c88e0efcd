"""Moves a map's weakest blocks to where the gradient is largest, as RigL (Evci et al., 2020) moves single weights."""

from collections.abc import Iterable, Sequence

import numpy as np

from ..lut import ChannelMap
from ..lut.integers import Ints
from ._tiles import Matrix, Tiles, held_pairs


def grid_of(channel_map: ChannelMap) -> Tiles:
    """The tiles that its blocks are made of. On a side where blocks overlap in part, those are single channels."""
    inputs, outputs = zip(*channel_map.blocks, strict=True)
    return Tiles(_tile_of_each(inputs, channel_map.in_channels), _tile_of_each(outputs, channel_map.out_channels))


def _tile_of_each(lists: Iterable[Sequence[int]], channels: int) -> Ints:
    distinct = sorted({tuple(sorted(own)) for own in lists})
    if np.bincount(np.concatenate(distinct)).max() > 1:
        return np.arange(channels)
    tiles = np.full(channels, -1)
    for tile, own in enumerate(distinct):
        tiles[list(own)] = tile
    unused = np.flatnonzero(tiles < 0)
    tiles[unused] = len(distinct) + np.arange(len(unused)) // max(map(len, distinct))
    return tiles


def regrown(channel_map: ChannelMap, tiles: Tiles, weights: Matrix, gradients: Matrix, share: float) -> ChannelMap:
    """A map of as many pairs. `weights` and `gradients` are sums of squares, inputs by outputs.

    Short tiles stay where they are, and so does the strongest tile of each output.
    """
    sizes, strength, pull = tiles.sizes(), tiles.sums(weights), tiles.sums(gradients)
    mask, is_whole = tiles.sums(held_pairs(channel_map)) > 0, sizes == sizes.max()
    may_go, may_come = mask & is_whole, ~mask & is_whole & (pull > 0) & np.isfinite(pull)
    may_go[np.where(mask, strength, -1).argmax(axis=0), np.arange(mask.shape[1])] = False
    count = min(round(share * mask.sum()), may_go.sum(), may_come.sum())
    if not count:
        return channel_map
    mask.flat[np.argsort(np.where(may_go, strength, np.inf), axis=None, kind="stable")[:count]] = False
    mask.flat[np.argsort(np.where(may_come, -pull, np.inf), axis=None, kind="stable")[:count]] = True
    return tiles.channel_map(mask, merges=len(channel_map) < mask.sum())


def carried(values: Matrix, old: ChannelMap, new: ChannelMap) -> Matrix:
    """From the flat kernel of one map to that of another, with zeros for the new pairs."""
    by_pair = values.reshape(old.pair_count, -1)
    places = np.full((old.in_channels, old.out_channels), old.pair_count)
    places[old.pair_channels()] = np.arange(old.pair_count)
    return np.ravel(np.concatenate([by_pair, np.zeros_like(by_pair[:1])])[places[new.pair_channels()]])
