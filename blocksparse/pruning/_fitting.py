"""Chooses one layer's blocks by their effect on its outputs, and refits the weights that stay.

This is least squares under a constraint on the blocks. The alternating direction method of multipliers (ADMM) solves it
with one matrix inverse for all outputs, while the density falls on a cubic schedule.
"""

from typing import NamedTuple

import numpy as np

from ._observations import Observations
from ._samples import Array
from ._tiles import Mask, Tiles

# Both are relative to each input's variance. The ridge pulls to the trained weights, which know more than we do.
_RIDGE, _PENALTY = 0.03, 0.5
_MOST_GAIN = 2


class Fit(NamedTuple):
    weights: Array  # ([tap][input], outputs), with zeros outside the blocks
    offsets: Array  # to add to the outputs
    mask: Mask  # of the tiles
    error: float  # the outputs' weighted mean square, over their variance


class Regression:
    """`weights` are the trained ones, and `importance` is what an error in each output counts."""

    def __init__(self, seen: Observations, weights: Array, importance: Array, tiles: Tiles) -> None:
        self._seen, self._importance, self._tiles = seen, importance.astype(np.float32), tiles
        self._taps = len(weights) // len(tiles.inputs)
        gram = seen.rows.T @ seen.rows / np.float32(len(seen.rows))
        # An input that these samples hardly stir may yet stir for others.
        variances = gram.diagonal().clip(0)
        self._scales = np.sqrt(variances + (0.01 * variances.mean() or 1))[:, None]
        self._trained = weights.astype(np.float32) * self._scales
        self._gram = gram / self._scales / self._scales.T
        self._gram[np.diag_indices(len(weights))] += _RIDGE
        self._cross = seen.rows.T @ seen.targets / np.float32(len(seen.rows)) / self._scales + _RIDGE * self._trained
        self._inverse: Array | None = None

    def is_finite(self) -> bool:
        return bool(np.isfinite(self._gram).all() and np.isfinite(self._cross).all())

    def fit(self, density: float, rounds: int) -> Fit:
        mask, weights = np.ones(self._tiles.sizes().shape, bool), self._trained
        if density < 1:
            mask, weights = self._choose(density, rounds)
        weights = self._refit(weights, self._spread(mask), rounds // 2)
        error = self._error(weights - self._trained) / (self._error(self._trained) or 1)

        # Least squares shrinks the outputs, and a ReLU would turn that into silence.
        variances = _dots(weights, self._gram @ weights - _RIDGE * weights)
        gains = np.sqrt(_ratios(self._seen.variances, variances)).clip(1, _MOST_GAIN)
        weights = weights * gains.astype(np.float32) / self._scales
        return Fit(weights, self._seen.target_means - self._seen.input_means @ weights, mask, error)

    def _choose(self, density: float, rounds: int) -> tuple[Mask, Array]:
        if self._inverse is None:
            self._inverse = np.linalg.inv(self._gram + np.float32(_PENALTY) * np.eye(len(self._gram), dtype=np.float32))
        weights, owed = self._trained, np.zeros_like(self._trained)
        for done in range(1, rounds + 1):
            wanted = weights + owed
            mask = self._strongest(wanted, density + (1 - density) * max(1 - done / (0.75 * rounds), 0) ** 3)
            kept = wanted * self._spread(mask)
            owed = wanted - kept
            weights = self._inverse @ (self._cross + _PENALTY * (kept - owed))
        return mask, kept

    def _strongest(self, weights: Array, density: float) -> Mask:
        energy = np.square(weights).reshape(self._taps, len(self._tiles.inputs), -1).sum(axis=0) * self._importance
        strength = self._tiles.neighbouring_sums(energy) / self._tiles.sizes()
        count = max(int(density * strength.size), 1)
        mask = np.zeros(strength.shape, bool)
        mask.flat[np.argpartition(-strength, count - 1, axis=None)[:count]] = True
        return mask

    def _spread(self, mask: Mask) -> Mask:
        return np.tile(self._tiles.pairs(mask), (self._taps, 1))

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


def _dots(first: Array, second: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->j", first, second))


def _ratios(above: Array, below: Array) -> Array:
    return np.asarray(np.divide(above, below, out=np.zeros_like(above), where=below > 1e-30))
