"""Prunes a whole network with a few hundred unlabelled samples and no training.

1. Gradients tell what an error in each channel does to the outputs.
2. Each layer is pruned on trial, which shows how its own error goes with the density and the block.
3. One trial at a time goes into the network, which shows how much of that error reaches the outputs.
4. The operations that may stay go to the layers where they remove most error for their time.
5. Layer after layer is fitted, from what the pruned ones before it give to what the dense one gave. In deep
   pruning that is done again with one density for all, and the result whose outputs move less is kept.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..lut import ChannelMap
from ._allocation import TRIAL_DENSITIES, Shape, candidates, options_of
from ._fitting import Effort, Fit, Regression
from ._network import Hook, Layer, Network
from ._observations import Observations
from ._samples import Array
from ._sensitivity import importances, joint_errors, output_errors
from ._sweep import Sweep

MOST_SAMPLES = 512
# Narrower blocks are no faster than dense layers. Wide ones lose about twice as much, and are faster only if their
# outputs fill a vector side by side.
NARROW_BLOCK, _WIDE_BLOCK = (1, 4), (1, 16)
_GRADIENT_SAMPLES, _GAINS_SHARE = 64, 0.1
_TRIAL_EFFORT, _TRIAL_ROWS, _TRIAL_SAMPLES = Effort((1.0,), 8), 12_000, 16
_EFFORT, _ROWS = Effort((0.3, 0.6, 1.2), 8), 40_000
_COMPARED_SAMPLES = 64


def calibrate(
    network: Network,
    convolutions: Sequence[Layer],
    samples: Array,
    density: float | Mapping[Layer, float],
    block: Sequence[int] | None,
    regroups: bool,
    cycles_with: Callable[[Layer, ChannelMap], float],
    advance: Callable[[], Any] = lambda: None,
) -> dict[Layer, Fit]:
    """`density` is the share of these convolutions' operations that stays, or each one's own.

    They have been surveyed, and come in the order of their calls. Without a `block`, each gets its own along with its
    density. Calls `advance` twice for each.
    """
    if not convolutions:
        return {}
    by_gradient = importances(network, convolutions, samples[:_GRADIENT_SAMPLES])

    def regression(own: Layer, seen: Observations) -> Regression:
        # A channel that these few samples never turn on still counts by its gain.
        parts = [np.nan_to_num(part, posinf=0) for part in (by_gradient[own], own.gains.astype(float) ** 2)]
        measured, assumed = (part / (part @ seen.variances or 1) for part in parts)
        importance = (1 - _GAINS_SHARE) * measured + _GAINS_SHARE * assumed
        found = Regression(seen, own.kernel.matrix(), importance, own.kernel.channels[0])
        if not found.is_finite():
            raise ValueError(f"layer {own.kernel.name!r} meets a NaN or an infinity on these samples")
        return found

    def hook_of(own: Layer, fit: Fit) -> Hook:
        return network.hook(own, fit.weights, own.along_channels(fit.offsets))

    first = Shape(tuple(block or NARROW_BLOCK), regroups)
    shapes = [first] if block else [first, Shape(_WIDE_BLOCK, regroups=False)]
    trials: dict[Layer, Hook] = {}
    own_errors: dict[Layer, list[float]] = {}  # of each shape, and then of the first at the lower density

    def try_out(own: Layer, seen: Observations) -> None:
        found, (high, low) = regression(own, seen), TRIAL_DENSITIES
        tried = [*((high, shape) for shape in shapes), (low, first)]
        fits = [found.fit(share, *shape, _TRIAL_EFFORT) for share, shape in tried]
        trials[own] = hook_of(own, fits[0])
        own_errors[own] = [fit.error / fits[0].error if fits[0].error > 0 else 1 for fit in fits]
        advance()

    if isinstance(density, Mapping):
        spreads = [{own: (density[own], first) for own in convolutions}]
        for _ in convolutions:
            advance()
    else:
        Sweep(network, convolutions, samples, _TRIAL_ROWS).run(try_out)
        options = []
        for own, error in output_errors(network, trials, samples[:_TRIAL_SAMPLES]).items():
            *ratios, growth = own_errors[own]
            errors = {shape: error * ratio for shape, ratio in zip(shapes, ratios, strict=True)}
            operations = own.kernel.dense_size * own.positions
            options.append(options_of(own.kernel.channels, operations, errors, growth, partial(cycles_with, own)))
        spreads = [dict(zip(trials, own, strict=True)) for own in candidates(options, density)]
        trials.clear()

    fits_done = itertools.count(1)

    def fitted(wanted: Mapping[Layer, tuple[float, Shape]]) -> dict[Layer, Fit]:
        results: dict[Layer, Fit] = {}

        def fit(own: Layer, seen: Observations) -> Hook:
            share, shape = wanted[own]
            results[own] = regression(own, seen).fit(share, *shape, _EFFORT)
            if next(fits_done) % len(spreads) == 0:
                advance()
            return hook_of(own, results[own])

        Sweep(network, convolutions, samples, _ROWS).run(fit)
        return results

    versions = [fitted(wanted) for wanted in spreads]
    if len(versions) == 1:
        return versions[0]
    hooks = [{own: hook_of(own, result) for own, result in version.items()} for version in versions]
    return versions[int(joint_errors(network, hooks, samples[:_COMPARED_SAMPLES]).argmin())]
