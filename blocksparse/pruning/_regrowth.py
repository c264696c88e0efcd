"""Moves a map's weakest blocks to where the gradient is largest, as RigL (Evci et al., 2020) moves single weights."""

from collections.abc import Iterable, Sequence

import numpy as np

from ..lut import ChannelMap
from ..lut.integers import Ints
from ._tiles import Mask, Matrix, Tiles, held_pairs

_ROUNDS = 16  # of one update, between which the tiles of each channel are counted anew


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

    A tile counts for less the more others its channels have. Otherwise blocks crowd onto a few loud channels, and
    leave the rest of the layer's width unused. Short tiles stay, and so does the strongest tile of each output.
    """
    sizes, strength, pull = tiles.sizes(), tiles.sums(weights), tiles.sums(gradients)
    mask, is_whole = tiles.sums(held_pairs(channel_map)) > 0, sizes == sizes.max()
    may_go, may_come = mask & is_whole, ~mask & is_whole & (pull > 0) & np.isfinite(pull)
    may_go[np.where(mask, strength, -1).argmax(axis=0), np.arange(mask.shape[1])] = False
    count = min(round(share * mask.sum()), may_go.sum(), may_come.sum())
    if not count:
        return channel_map
    for moved in np.diff(np.linspace(0, count, min(count, _ROUNDS) + 1).round().astype(int)):
        going = np.argpartition(np.where(may_go, strength / _crowding(mask), np.inf), moved - 1, axis=None)[:moved]
        mask.flat[going] = may_go.flat[going] = False
        coming = np.argpartition(np.where(may_come, -pull / _crowding(mask), np.inf), moved - 1, axis=None)[:moved]
        mask.flat[coming], may_come.flat[coming] = True, False
    return tiles.channel_map(mask, merges=len(channel_map) < mask.sum())


def _crowding(mask: Mask) -> Matrix:
    """The other tiles of each tile's inputs, times those of its outputs."""
    return np.asarray((mask.sum(axis=1, keepdims=True) - mask + 0.25) * (mask.sum(axis=0) - mask + 0.25))


def carried(values: Matrix, old: ChannelMap, new: ChannelMap, start: float = 0) -> Matrix:
    """From the flat kernel of one map to that of another, with `start` for the new pairs."""
    by_pair = values.reshape(old.pair_count, -1)
    places = np.full((old.in_channels, old.out_channels), old.pair_count)
    places[old.pair_channels()] = np.arange(old.pair_count)
    return np.ravel(np.concatenate([by_pair, np.full_like(by_pair[:1], start)])[places[new.pair_channels()]])
