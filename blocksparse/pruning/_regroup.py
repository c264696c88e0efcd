"""Puts channels that use the same connections into the same tile, so that fewer tiles hold more of a layer's energy."""

from collections.abc import Sequence

import numpy as np

from ..lut.integers import Ints
from ._tiles import Mask, Matrix, Tiles, strongest, sum_along

_MOST_ROUNDS = 6


def kept_share(energy: Matrix, tiles: Tiles, density: float) -> tuple[float, Mask]:
    sums = tiles.sums(energy)
    (mask,) = strongest([sums], [tiles.sizes()], density * energy.size)
    return float(sums[mask].sum() / (sums.sum() or 1)), mask


def regroup(energy: Matrix, block: Sequence[int], density: float) -> Tiles:
    """The better of two searches: from tiles of similar channels, and from tiles of equally strong ones."""
    sides = (energy, block[0]), (energy.T, block[1])
    starts = [Tiles(*(start(*side) for side in sides)) for start in (_by_similarity, _by_strength)]
    _, tiles = max((_refine(energy, start, density) for start in starts), key=lambda found: found[0])
    return Tiles(*map(_in_order_of_first_channel, tiles))


def recover(pairs: Mask, block: Sequence[int]) -> Tiles | None:
    """The tiles that an earlier pruning with this block size used, if the pairs that it left show any."""
    sides = []
    for rows, size in (pairs, block[0]), (pairs.T, block[1]):
        alike: dict[bytes, list[int]] = {}
        for index, row in enumerate(rows):
            alike.setdefault(row.tobytes(), []).append(index)
        tiles = [own[first : first + size] for own in alike.values() for first in range(0, len(own), size)]
        if len(tiles) > -(-len(rows) // size):
            return None
        sides.append(np.empty(len(rows), np.int64))
        for number, channels in enumerate(sorted(tiles)):
            sides[-1][channels] = number
    return Tiles(*sides)


def _by_strength(rows: Matrix, size: int) -> Ints:
    return np.argsort(np.argsort(-rows.sum(axis=1), kind="stable")) // size


def _by_similarity(rows: Matrix, size: int) -> Ints:
    """The strongest free row takes those free rows that point most nearly its way."""
    if size == 1:
        return np.arange(len(rows))
    magnitudes = np.sqrt(rows)
    directions = magnitudes / np.maximum(np.linalg.norm(magnitudes, axis=1, keepdims=True), 1e-20)
    free, tile_of_row = np.argsort(-rows.sum(axis=1), kind="stable"), np.empty(len(rows), np.int64)
    for tile in range(-(-len(rows) // size)):
        nearest = np.argsort(-(directions @ directions[free[0]])[free], kind="stable")[:size]
        tile_of_row[free[nearest]] = tile
        free = np.delete(free, nearest)
    return tile_of_row


def _refine(energy: Matrix, tiles: Tiles, density: float) -> tuple[float, Tiles]:
    """In turn: picks the tiles to keep, moves outputs to where most of them is kept, and then inputs."""
    share, mask = kept_share(energy, tiles, density)
    for _ in range(_MOST_ROUNDS):
        outputs = _assign(sum_along(energy, tiles.inputs, 0).T @ mask, tiles.outputs)
        inputs = _assign(sum_along(energy, outputs, 1) @ mask.T, tiles.inputs)
        new_share, mask = kept_share(energy, Tiles(inputs, outputs), density)
        if new_share < share + 1e-3:
            break
        share, tiles = new_share, Tiles(inputs, outputs)
    return share, tiles


def _assign(gains: Matrix, current: Ints) -> Ints:
    """Channels apply to their best tile that has room, which takes those that gain most over their mean."""
    room = np.bincount(current)
    if room.max() == 1:
        return current
    advantages = gains - gains.mean(axis=1, keepdims=True)
    # Without a price, the tile with the most kept neighbours would be every channel's first choice.
    advantages -= advantages.mean(axis=0)
    assigned, free = np.empty_like(current), np.arange(len(current))
    while len(free):
        wishes = np.where(room > 0, advantages[free], -np.inf).argmax(axis=1)
        order = np.lexsort((-advantages[free, wishes], wishes))
        free, wishes = free[order], wishes[order]
        is_taken = np.arange(len(free)) - np.searchsorted(wishes, wishes) < room[wishes]
        assigned[free[is_taken]] = wishes[is_taken]
        room -= np.bincount(wishes[is_taken], minlength=len(room))
        free = free[~is_taken]
    return max(current, assigned, key=lambda tiles: gains[np.arange(len(gains)), tiles].sum())


def _in_order_of_first_channel(tile_of_channel: Ints) -> Ints:
    _, firsts = np.unique(tile_of_channel, return_index=True)
    numbers: Ints = np.argsort(np.argsort(firsts))[tile_of_channel]
    return numbers
