"""Chooses one layer's blocks by their effect on its outputs, and refits the weights that stay.

This is least squares under a constraint on the blocks. The alternating direction method of multipliers (ADMM) solves it
with a few matrix inverses for all outputs, while the density falls on a cubic schedule.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ._choice import Cut
from ._observations import Observations
from ._pairing import pair_outputs
from ._samples import Array
from ._tiles import Mask, Tiles

# Relative to each input's variance. It pulls to the trained weights, which know more than we do.
_RIDGE = 0.03
_MOST_GAIN = 2


class Effort(NamedTuple):
    """ADMM's penalties, relative to each input's variance, and the rounds with each.

    A low one lets the blocks move, and a high one makes them settle.
    """

    penalties: tuple[float, ...]
    rounds: int


class Fit(NamedTuple):
    weights: Array  # ([tap][input], outputs), with zeros outside the blocks
    offsets: Array  # to add to the outputs
    cut: Cut | None  # None if the layer stays dense
    error: float  # the outputs' weighted mean square, over their variance


class Regression:
    """`weights` are the trained ones, and `importance` is what an error in each output counts."""

    def __init__(self, seen: Observations, weights: Array, importance: Array, inputs: int) -> None:
        self._seen, self._importance = seen, importance.astype(np.float32)
        self._channels, self._taps = (inputs, weights.shape[1]), len(weights) // inputs
        gram = seen.rows.T @ seen.rows / np.float32(len(seen.rows))
        # An input that these samples hardly stir may yet stir for others.
        variances = gram.diagonal().clip(0)
        self._scales = np.sqrt(variances + (0.01 * variances.mean() or 1))[:, None]
        self._trained = weights.astype(np.float32) * self._scales
        self._gram = gram / self._scales / self._scales.T
        self._gram[np.diag_indices(len(weights))] += _RIDGE
        self._cross = seen.rows.T @ seen.targets / np.float32(len(seen.rows)) / self._scales + _RIDGE * self._trained
        self._inverses: dict[float, Array] = {}

    def is_finite(self) -> bool:
        return bool(np.isfinite(self._gram).all() and np.isfinite(self._cross).all())

    def fit(self, density: float, block: Sequence[int], regroups: bool, effort: Effort) -> Fit:
        tiles = Tiles.of_neighbours(self._channels, block)
        mask, weights = np.ones(tiles.sizes().shape, bool), self._trained
        if density < 1:
            if regroups:
                singles = Tiles.of_neighbours(self._channels, (block[0], 1))
                tiles = Tiles(tiles.inputs, pair_outputs(self._strength(weights, singles), block[1], density))
            mask, weights = self._choose(tiles, density, effort)
        weights = self._refit(weights, self._spread(tiles, mask), len(effort.penalties) * effort.rounds // 2)
        error = self._error(weights - self._trained) / (self._error(self._trained) or 1)

        # Least squares shrinks the outputs, and a ReLU would turn that into silence.
        variances = _dots(weights, self._gram @ weights - _RIDGE * weights)
        gains = np.sqrt(_ratios(self._seen.variances, variances)).clip(1, _MOST_GAIN)
        weights = weights * gains.astype(np.float32) / self._scales
        offsets = self._seen.target_means - self._seen.input_means @ weights
        return Fit(weights, offsets, Cut(tiles, mask) if density < 1 else None, error)

    def _choose(self, tiles: Tiles, density: float, effort: Effort) -> tuple[Mask, Array]:
        penalties = [penalty for penalty in effort.penalties for _ in range(effort.rounds)]
        weights, owed = self._trained, np.zeros_like(self._trained)  # `owed` is the multipliers
        for done, penalty in enumerate(penalties, 1):
            wanted = weights + owed / penalty
            share = density + (1 - density) * max(1 - 2 * done / len(penalties), 0) ** 3
            mask = _largest(self._strength(wanted, tiles), share)
            kept = wanted * self._spread(tiles, mask)
            owed = penalty * (wanted - kept)
            weights = self._inverse(penalty) @ (self._cross + penalty * kept - owed)
        return mask, kept

    def _inverse(self, penalty: float) -> Array:
        if penalty not in self._inverses:
            self._inverses.clear()
            self._inverses[penalty] = np.linalg.inv(self._gram + penalty * np.eye(len(self._gram), dtype=np.float32))
        return self._inverses[penalty]

    def _strength(self, weights: Array, tiles: Tiles) -> Array:
        energy = np.square(weights).reshape(self._taps, *self._channels).sum(axis=0) * self._importance
        return np.asarray(tiles.sums(energy) / tiles.sizes())

    def _spread(self, tiles: Tiles, mask: Mask) -> Mask:
        return np.tile(tiles.pairs(mask), (self._taps, 1))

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
