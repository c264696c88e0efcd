"""Chooses one layer's blocks by their effect on its outputs, and refits the weights that stay.

This is least squares under a constraint on the blocks. The alternating direction method of multipliers (ADMM) solves it
with a few matrix inverses for all outputs, while the density falls on a cubic schedule.
"""

from typing import NamedTuple

import numpy as np

from ._choice import Cut
from ._matrices import inverted
from ._observations import Observations
from ._pairing import pair_outputs
from ._quads import Block, held_quads, quad_tiles
from ._rounding import round_together
from ._samples import Array
from ._tiles import Mask, Tiles

# Relative to each input's variance. It pulls to the trained weights, which know more than we do.
_RIDGE = 0.03
_MOST_GAIN = 2
_DENSE_REFITS = 12


class Effort(NamedTuple):
    """ADMM's penalties, relative to each input's variance, and the rounds with each.

    A low one lets the blocks move, and a high one makes them settle.
    """

    penalties: tuple[float, ...]
    rounds: int
    falling: float  # the share of the rounds in which the density falls
    refits: int  # the steps of conjugate gradients afterwards


class Fit(NamedTuple):
    weights: Array  # ([tap][input], outputs), with zeros outside the blocks
    offsets: Array  # to add to the outputs
    cut: Cut | None  # None if the layer stays dense
    error: float  # the outputs' weighted mean square, over their variance
    steps: Array | None = None  # of each output's weights, if they are rounded


class Regression:
    """`weights` are the trained ones, and `importance` is what an error in each output counts."""

    def __init__(self, seen: Observations, weights: Array, importance: Array, inputs: int, ridge: float = 0) -> None:
        self._seen, self._importance = seen, importance.astype(np.float32)
        self._channels, self._ridge = (inputs, weights.shape[1]), max(ridge, _RIDGE)
        gram = seen.rows.T @ seen.rows / np.float32(len(seen.rows))
        # An input that these samples hardly stir may yet stir for others.
        variances = gram.diagonal().clip(0)
        self._scales = np.sqrt(variances + (0.01 * variances.mean() or 1))[:, None]
        self._trained = weights.astype(np.float32) * self._scales
        self._gram = gram / self._scales / self._scales.T
        self._gram[np.diag_indices(len(weights))] += self._ridge
        self._cross = (
            seen.rows.T @ seen.targets / np.float32(len(seen.rows)) / self._scales + self._ridge * self._trained
        )
        self._inverses: dict[float, Array] = {}

    def is_finite(self) -> bool:
        return bool(np.isfinite(self._gram).all() and np.isfinite(self._cross).all())

    def fit(self, density: float, block: Block, regroups: bool, effort: Effort, rounds: bool = False) -> Fit:
        """If it `rounds`, the weights are those of int8. An int8 block that is all zeros stays so."""
        if isinstance(block, str):
            tiles, may_stay = quad_tiles(self._trained, self._channels[0]), held_quads(self._trained, self._channels[0])
        else:
            tiles, may_stay = Tiles.of_neighbours(self._channels, block), np.array(True)
        mask, weights = np.ones(tiles.sizes().shape, bool), self._trained
        if density < 1:
            if regroups and not isinstance(block, str):
                singles = Tiles.of_neighbours(self._channels, (block[0], 1))
                tiles = Tiles(tiles.inputs, pair_outputs(self._strength(weights, singles), block[1], density))
            mask, weights = self._choose(tiles, density, effort)
        is_kept = self._spread(tiles, mask) & may_stay
        weights = self._refit(weights * is_kept, is_kept, effort.refits if density < 1 else _DENSE_REFITS)
        error = self._error(weights - self._trained) / (self._error(self._trained) or 1)

        # Least squares shrinks the outputs, and a ReLU would turn that into silence.
        variances = _dots(weights, self._gram @ weights - self._ridge * weights)
        gains = np.sqrt(_ratios(self._seen.variances, variances)).clip(1, _MOST_GAIN)
        weights, steps = weights * gains.astype(np.float32) / self._scales, None
        if rounds:
            self._inverses.clear()
            weights, steps = round_together(weights, is_kept, self._gram, self._scales)
        offsets = self._seen.target_means - self._seen.input_means @ weights
        return Fit(weights, offsets, Cut(tiles, mask) if density < 1 else None, error, steps)

    def losses(self, densities: Array) -> Array:
        """The strength of the int8 blocks that each density would drop, were nothing refitted."""
        strength = self._strength(self._trained, quad_tiles(self._trained, self._channels[0]))
        lost = np.append(0, np.cumsum(np.sort(strength, axis=None)))
        return np.asarray(np.interp((1 - densities) * strength.size, np.arange(len(lost)), lost))

    def _choose(self, tiles: Tiles, density: float, effort: Effort) -> tuple[Mask, Array]:
        penalties = [penalty for penalty in effort.penalties for _ in range(effort.rounds)]
        weights, owed = self._trained, np.zeros_like(self._trained)  # `owed` is the multipliers
        for done, penalty in enumerate(penalties, 1):
            wanted = weights + owed / penalty
            share = density + (1 - density) * max(1 - done / len(penalties) / effort.falling, 0) ** 3
            mask = _largest(self._strength(wanted, tiles), share)
            kept = wanted * self._spread(tiles, mask)
            owed = penalty * (wanted - kept)
            weights = self._inverse(penalty) @ (self._cross + penalty * kept - owed)
        return mask, kept

    def _inverse(self, penalty: float) -> Array:
        if penalty not in self._inverses:
            self._inverses.clear()
            self._inverses[penalty] = inverted(self._gram, penalty)
        return self._inverses[penalty]

    def _strength(self, weights: Array, tiles: Tiles) -> Array:
        energy = np.square(weights).reshape(-1, len(tiles.inputs), weights.shape[1]).sum(axis=0) * self._importance
        return np.asarray(tiles.sums(energy) / tiles.sizes())

    def _spread(self, tiles: Tiles, mask: Mask) -> Mask:
        return np.tile(tiles.pairs(mask), (len(self._gram) // len(tiles.inputs), 1))

    def _refit(self, weights: Array, is_kept: Mask, rounds: int) -> Array:
        """Conjugate gradients, for all the outputs at once."""
        direction = residual = (self._cross - self._gram @ weights) * is_kept
        for _ in range(rounds):
            change, length = (self._gram @ direction) * is_kept, _dots(residual, residual)
            step = _ratios(length, _dots(direction, change))
            weights, residual = weights + step * direction, residual - step * change
            direction = residual + _ratios(_dots(residual, residual), length) * direction
        return weights

    def _error(self, difference: Array) -> float:
        return float(_dots(difference, self._gram @ difference) @ self._importance)


def _largest(strength: Array, share: float) -> Mask:
    count, mask = max(int(share * strength.size), 1), np.zeros(strength.shape, bool)
    mask.flat[np.argpartition(-strength, count - 1, axis=None)[:count]] = True
    return mask


def _dots(first: Array, second: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->j", first, second))


def _ratios(above: Array, below: Array) -> Array:
    return np.asarray(np.divide(above, below, out=np.zeros_like(above), where=below > 1e-30))
