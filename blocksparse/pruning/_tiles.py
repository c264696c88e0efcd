"""Cuts a matrix of energies, inputs by outputs, into tiles and picks the strongest."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..graph._kernel import Mask as Mask
from ..lut import ChannelMap
from ..lut.integers import Ints

Matrix = NDArray[Any]


class Tiles(NamedTuple):
    """The tile of each input, and of each output."""

    inputs: Ints
    outputs: Ints

    @classmethod
    def of_neighbours(cls, channels: Sequence[int], block: Sequence[int]) -> "Tiles":
        return cls(*(np.arange(count) // size for count, size in zip(channels, block, strict=True)))

    def sums(self, matrix: Matrix) -> Matrix:
        return sum_along(sum_along(matrix, self.inputs, 0), self.outputs, 1).astype(np.float64)

    def is_regrouped(self) -> bool:
        return any((np.diff(side) < 0).any() for side in self)

    def sizes(self) -> Matrix:
        return np.outer(np.bincount(self.inputs), np.bincount(self.outputs))

    def pairs(self, mask: Mask) -> Mask:
        return mask[self.inputs][:, self.outputs]

    def channel_map(self, mask: Mask, merges: bool = False) -> ChannelMap:
        """A block for each tile, or if it `merges` one for all the tiles of the same outputs."""
        inputs, outputs = ([np.flatnonzero(side == tile) for tile in range(side.max() + 1)] for side in self)
        if merges:
            blocks = [
                (np.flatnonzero(kept[self.inputs]), own)
                for kept, own in zip(mask.T, outputs, strict=True)
                if kept.any()
            ]
        else:
            blocks = [(inputs[row], outputs[column]) for column, row in np.argwhere(mask.T)]
        return ChannelMap(blocks, len(self.inputs), len(self.outputs))


def held_pairs(channel_map: ChannelMap) -> Mask:
    pairs = np.zeros((channel_map.in_channels, channel_map.out_channels), bool)
    pairs[channel_map.pair_channels()] = True
    return pairs


def sum_along(matrix: Matrix, tile_of_channel: Ints, axis: int) -> Matrix:
    if (np.diff(tile_of_channel) == 1).all():
        return matrix
    starts = np.flatnonzero(np.diff(np.sort(tile_of_channel), prepend=-1))
    return np.add.reduceat(matrix.take(np.argsort(tile_of_channel, kind="stable"), axis), starts, axis)


def strongest(energies: Sequence[Matrix], weights: Sequence[Matrix], budget: float) -> list[Mask]:
    """The tiles to keep within a budget of weights, given each layer's tiles' energies and numbers of weights.

    Each output keeps its strongest tile, whatever the budget. Layers differ in scale, and a batch norm may undo any.
    So a tile counts by how much it adds to the energy that its own layer has kept so far.
    """
    scores = []
    for energy, count in zip(energies, weights, strict=True):
        strength = energy / count
        order = np.argsort(-strength, axis=None, kind="stable")
        kept = np.empty(energy.shape)
        kept.flat[order] = np.cumsum(energy.flat[order])
        score = np.divide(strength * count.sum(), kept, out=np.zeros(energy.shape), where=energy > 0)
        score[strength.argmax(axis=0), np.arange(energy.shape[1])] = np.inf
        scores.append(score)
    score, count = (np.concatenate([matrix.ravel() for matrix in matrices]) for matrices in (scores, weights))
    order, is_kept = np.argsort(-score, kind="stable"), np.empty(len(score), bool)
    is_kept[order] = np.cumsum(count[order]) <= round(budget)
    is_kept = (is_kept & (score > 0)) | np.isinf(score)
    parts = np.split(is_kept, np.cumsum([energy.size for energy in energies])[:-1])
    return [part.reshape(energy.shape) for part, energy in zip(parts, energies, strict=True)]
