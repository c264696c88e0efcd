"""Prunes a whole network with a few hundred unlabelled samples and no training.

1. Each layer is pruned on trial to two densities, which gives the slope of its own error.
2. One trial at a time goes into the network, which shows how much of that error reaches the outputs.
3. The operations that may stay go to the layers where they remove most error.
4. Layer after layer is fitted, from what the pruned ones before it give to what the dense one gave.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from ._choice import Choice
from ._cost import PAYS
from ._fitting import Fit, Regression
from ._kernel import Kernel
from ._moments import Example, Moments, Patches
from ._samples import Array, in_batches
from ._tiles import Tiles

MOST_SAMPLES = 512
DEFAULT_BLOCK = (1, 4)  # wider ones lose far more, and narrower ones are no faster than dense layers
MOST_FEEDS = 16384  # inputs times taps, whose covariance takes 1 GB
_TRIAL_DENSITIES, _TRIAL_ROUNDS, _TRIAL_ROWS, _TRIAL_SAMPLES = (0.5, 0.25), 8, 16_000, 16
_ROUNDS, _ROWS = 32, 60_000
_DENSITIES = np.append(np.linspace(0.05, PAYS, 76), 1)


@dataclass(eq=False)
class Convolution:
    """A dense one. `importance` is what an error in each output counts, as by the gain of a batch norm after it."""

    kernel: Kernel
    patches: Patches
    positions: int  # of one sample's output
    importance: Array
    has_offsets: bool  # a bias or a batch norm, to take a change of the outputs' means


class Network(Protocol):
    """A framework's copy of a model, whose weights may change."""

    convolutions: Sequence[Convolution]

    def predict(self, batch: Array) -> Array:
        """All the outputs, as a row for each sample."""

    def change(self, convolution: Convolution, fit: Fit | None) -> None:
        """None restores the trained weights."""

    def sweep(self, samples: Array, fit: Callable[[Convolution, Iterator[Example]], Fit | None]) -> None:
        """Goes through the convolutions in order, and changes each before the next sees its outputs."""


class Calibrated(NamedTuple):
    choice: Choice
    error: float  # of the layer's outputs, as a share of their standard deviation


def calibrate(
    network: Network,
    samples: Array,
    density: float | Mapping[Convolution, float],
    block: Sequence[int],
    advance: Callable[[], Any] = lambda: None,
) -> dict[Convolution, Calibrated]:
    """`density` is the share of these convolutions' operations that stays, or each one's own.

    Calls `advance` three times for each convolution.
    """

    def tiles_of(convolution: Convolution) -> Tiles:
        return Tiles.of_neighbours(convolution.kernel.channels, block)

    def regression(convolution: Convolution, examples: Iterable[Example], rows: int) -> Regression:
        share = min(rows / (len(samples) * convolution.positions), 1)
        moments = Moments(convolution.patches, examples, share, convolution.has_offsets)
        if not (np.isfinite(moments.gram).all() and np.isfinite(moments.cross).all()):
            raise ValueError(f"layer {convolution.kernel.name!r} meets a NaN or an infinity on these samples")
        return Regression(moments, convolution.kernel.matrix(), convolution.importance, tiles_of(convolution))

    trials: dict[Convolution, tuple[Fit, float]] = {}

    def try_out(convolution: Convolution, examples: Iterator[Example]) -> None:
        own = regression(convolution, examples, _TRIAL_ROWS)
        denser, sparser = (own.fit(share, _TRIAL_ROUNDS) for share in _TRIAL_DENSITIES)
        trials[convolution] = denser, sparser.error / denser.error if denser.error > 0 else 1
        advance()

    if isinstance(density, Mapping):
        densities = density
        for _ in range(2 * len(network.convolutions)):
            advance()
    else:
        network.sweep(samples, try_out)
        curves = _error_curves(network, samples[:_TRIAL_SAMPLES], trials, advance)
        costs = [own.kernel.dense_size * own.positions for own in trials]
        densities = dict(zip(trials, spread(curves, np.array(costs, float), density), strict=True))
        trials.clear()

    results: dict[Convolution, Calibrated] = {}

    def fit(convolution: Convolution, examples: Iterator[Example]) -> Fit:
        share, tiles = densities[convolution], tiles_of(convolution)
        found = regression(convolution, examples, _ROWS).fit(share, _ROUNDS)
        choice = Choice(convolution.kernel.own_map(), why_dense="its operations are worth more than others'")
        if share < 1:
            energy = tiles.neighbouring_sums(convolution.kernel.energy())
            norm_kept = math.sqrt(energy[found.mask].sum() / energy.sum()) if energy.any() else 1.0
            choice = Choice(tiles.channel_map(found.mask, merges=True), norm_kept)
        results[convolution] = Calibrated(choice, math.sqrt(max(found.error, 0)))
        advance()
        return found

    network.sweep(samples, fit)
    return results


def _error_curves(
    network: Network, samples: Array, trials: Mapping[Convolution, tuple[Fit, float]], advance: Callable[[], Any]
) -> Array:
    """For each layer and each of _DENSITIES, the outputs' squared error: `(1 - density)^2 * exp(-slope * density)`."""

    def outputs() -> Array:
        return np.concatenate([network.predict(batch) for batch in in_batches(samples)], dtype=np.float64)

    dense, curves, (high, low) = outputs(), [], _TRIAL_DENSITIES
    for convolution, (trial, growth) in trials.items():
        network.change(convolution, trial)
        error = np.square(outputs() - dense).mean()
        network.change(convolution, None)
        slope = math.log(max(growth * ((1 - high) / (1 - low)) ** 2, 1)) / (high - low)
        curves.append(error * ((1 - _DENSITIES) / (1 - high)) ** 2 * np.exp(slope * (high - _DENSITIES)))
        advance()
    return np.array(curves)


def spread(curves: Array, costs: Array, density: float) -> list[float]:
    """Each layer's density. From all of them dense, it takes the step that adds least error for what it saves."""
    places, layers = np.full(len(costs), len(_DENSITIES) - 1), np.arange(len(costs))
    while costs @ _DENSITIES[places] > density * costs.sum() and places.any():
        lower = np.maximum(places - 1, 0)
        saved = costs * (_DENSITIES[places] - _DENSITIES[lower])
        added = curves[layers, lower] - curves[layers, places]
        places[np.divide(added, saved, out=np.full(len(costs), np.inf), where=saved > 0).argmin()] -= 1
    return [float(share) for share in _DENSITIES[places]]
