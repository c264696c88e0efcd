"""Prunes a whole network with a few hundred unlabelled samples and no training.

1. Gradients tell what an error in each channel does to the outputs.
2. Each layer is pruned on trial to two densities, which gives the slope of its own error.
3. One trial at a time goes into the network, which shows how much of that error reaches the outputs.
4. The operations that may stay go to the layers where they remove most error.
5. Layer after layer is fitted, from what the pruned ones before it give to what the dense one gave.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ._choice import Choice
from ._fitting import Effort, Fit, Regression
from ._network import Convolution, Hook, Network
from ._observations import Observations
from ._samples import Array
from ._sensitivity import importances, output_errors
from ._sweep import Sweep

MOST_SAMPLES = 512
DEFAULT_BLOCK = (1, 4)  # wider ones lose far more for little speed, and narrower ones are no faster than dense layers
_GRADIENT_SAMPLES, _GAINS_SHARE = 64, 0.1
_TRIAL_DENSITIES, _TRIAL_EFFORT, _TRIAL_ROWS, _TRIAL_SAMPLES = (0.5, 0.25), Effort((1.0,), 8), 12_000, 16
_EFFORT, _ROWS = Effort((0.3, 0.6, 1.2), 8), 40_000
# A product in a narrow block takes about 1.4 times as long as a dense one, so the densities in the gap gain nothing.
_DENSITIES = np.append(np.linspace(0.05, 0.7, 66), 1)


class Calibrated(NamedTuple):
    choice: Choice
    weights: Array  # ([tap][input], outputs)
    offsets: Array  # to add to the sums
    error: float  # of the layer's outputs, as a share of their standard deviation


def calibrate(
    network: Network,
    convolutions: Sequence[Convolution],
    samples: Array,
    density: float | Mapping[Convolution, float],
    block: Sequence[int],
    regroups: bool,
    advance: Callable[[], Any] = lambda: None,
) -> dict[Convolution, Calibrated]:
    """`density` is the share of these convolutions' operations that stays, or each one's own.

    They have been surveyed, and come in the order of their calls. Calls `advance` twice for each.
    """
    if not convolutions:
        return {}
    by_gradient = importances(network, convolutions, samples[:_GRADIENT_SAMPLES])

    def regression(own: Convolution, seen: Observations) -> Regression:
        # A channel that these few samples never turn on still counts by its gain.
        parts = [np.nan_to_num(part, posinf=0) for part in (by_gradient[own], own.tail.gains.astype(float) ** 2)]
        measured, assumed = (part / (part @ seen.variances or 1) for part in parts)
        importance = (1 - _GAINS_SHARE) * measured + _GAINS_SHARE * assumed
        found = Regression(seen, own.kernel.matrix(), importance, own.kernel.channels[0])
        if not found.is_finite():
            raise ValueError(f"layer {own.kernel.name!r} meets a NaN or an infinity on these samples")
        return found

    def hook_of(own: Convolution, fit: Fit) -> Hook:
        return network.hook(own, fit.weights, own.along_channels(fit.offsets))

    trials: dict[Convolution, Hook] = {}
    growths: dict[Convolution, float] = {}

    def try_out(own: Convolution, seen: Observations) -> None:
        found = regression(own, seen)
        denser, sparser = (found.fit(share, block, regroups, _TRIAL_EFFORT) for share in _TRIAL_DENSITIES)
        trials[own], growths[own] = hook_of(own, denser), sparser.error / denser.error if denser.error > 0 else 1
        advance()

    if isinstance(density, Mapping):
        densities = density
        for _ in convolutions:
            advance()
    else:
        Sweep(network, convolutions, samples, _TRIAL_ROWS).run(try_out)
        errors = output_errors(network, trials, samples[:_TRIAL_SAMPLES])
        curves = np.array([_error_curve(errors[own], growths[own]) for own in trials])
        costs = np.array([own.kernel.dense_size * own.positions for own in trials], float)
        densities = dict(zip(trials, spread(curves, costs, density), strict=True))
        trials.clear()

    results: dict[Convolution, Calibrated] = {}

    def fit(own: Convolution, seen: Observations) -> Hook:
        found = regression(own, seen).fit(densities[own], block, regroups, _EFFORT)
        choice = Choice(own.kernel.own_map(), why_dense="its operations are worth more than others'")
        if densities[own] < 1:
            energy = found.tiles.quick_sums(own.kernel.energy())
            norm_kept = math.sqrt(energy[found.mask].sum() / energy.sum()) if energy.any() else 1.0
            regrouped = bool((np.diff(found.tiles.outputs) < 0).any())
            choice = Choice(found.tiles.channel_map(found.mask, merges=True), norm_kept, regrouped=regrouped)
        results[own] = Calibrated(choice, found.weights, found.offsets, math.sqrt(max(found.error, 0)))
        advance()
        return hook_of(own, found)

    Sweep(network, convolutions, samples, _ROWS).run(fit)
    return results


def share_of(density: float, taken_operations: int | None, all_operations: int | None) -> float:
    """The layers that are pruned make up for those that are not, where it is known how much those cost."""
    return 1 - (1 - density) * all_operations / taken_operations if taken_operations and all_operations else density


def _error_curve(error: float, growth: float) -> Array:
    """The outputs' squared error at each of _DENSITIES, as `(1 - density)^2 * exp(-slope * density)`."""
    high, low = _TRIAL_DENSITIES
    slope = math.log(max(growth * ((1 - high) / (1 - low)) ** 2, 1)) / (high - low)
    return np.asarray(error * ((1 - _DENSITIES) / (1 - high)) ** 2 * np.exp(slope * (high - _DENSITIES)))


def spread(curves: Array, costs: Array, density: float) -> list[float]:
    """Each layer's density. From all of them dense, it takes the step that adds least error for what it saves."""
    places, layers = np.full(len(costs), len(_DENSITIES) - 1), np.arange(len(costs))
    while costs @ _DENSITIES[places] > density * costs.sum() and places.any():
        lower = np.maximum(places - 1, 0)
        saved = costs * (_DENSITIES[places] - _DENSITIES[lower])
        added = curves[layers, lower] - curves[layers, places]
        places[np.divide(added, saved, out=np.full(len(costs), np.inf), where=saved > 0).argmin()] -= 1
    return [float(share) for share in _DENSITIES[places]]
