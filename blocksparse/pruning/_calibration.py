"""Prunes a whole network, and rounds it to 8 bits, with a few hundred unlabelled samples and no training.

1. Gradients, or an estimate of them, tell what an error in each channel does to the outputs.
2. Each layer is pruned on trial, which shows how its own error goes with the density and the block.
3. One trial at a time goes into the network, which shows how much of that error reaches the outputs.
4. The operations that may stay go to the layers where they remove most error for their time.
5. Layer after layer is fitted, from what the pruned and rounded ones before it give to what the dense one gave. In deep
   pruning that is done again with one density for all, and the result whose outputs move less is kept.
"""

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from ..graph import int8_time
from ..lut import ChannelMap
from ._allocation import (
    QUAD_DENSITIES,
    TRIAL_DENSITIES,
    Options,
    Shape,
    candidates,
    options_of,
    quad_options,
    spread,
    with_least_sensitivity,
)
from ._fitting import Effort, Fit, Regression
from ._network import Hook, Hooks, Layer, Network
from ._observations import Observations
from ._quads import INT8_BLOCK, QUAD, Block
from ._rounding import Rounding
from ._samples import Array, enough
from ._sensitivity import importances, joint_errors, output_errors
from ._sweep import Sweep

MOST_SAMPLES = 512
# Narrower blocks are no faster than dense layers. Wide ones lose about twice as much, and are faster only if their
# outputs fill a vector side by side.
NARROW_BLOCK, _WIDE_BLOCK = (1, 4), (1, 16)
_GRADIENT_SAMPLES, _GAINS_SHARE = 64, 0.1
_TRIAL_ROWS, _TRIAL_SAMPLES, _ROWS = 12_000, 16, 40_000
_TRIAL_EFFORT, _EFFORT = Effort((1.0,), 8, 0.5, 4), Effort((0.3, 0.6, 1.2), 8, 0.5, 12)
# Fine blocks settle sooner.
_QUAD_TRIAL_EFFORT, _QUAD_EFFORT = Effort((0.5,), 5, 0.2, 2), Effort((0.35, 0.7), 10, 0.3, 5)
_COMPARED_SAMPLES = 64
_RIDGE_PER_FEED = 0.3  # for each observation: the fewer there are of those, the more the trained weights count


class Version(NamedTuple):
    fits: dict[Layer, Fit]
    hooks: Hooks  # that of a `Rounding` is its `Range`


@dataclass
class Calibration:
    """Calls `advance` twice for each convolution.

    Attributes:
        convolutions: Those to fit. They have been surveyed, and come in the order of their calls.
        prunable: Those among them that may lose blocks.
        block: Without one, each convolution gets its own along with its density.
        roundings: A convolution that reads one of these is rounded too.
        fixed: The hooks of layers that change without a fit.
    """

    network: Network
    convolutions: Sequence[Layer]
    prunable: Sequence[Layer]
    samples: Array
    block: Block | None
    regroups: bool
    cycles_with: Callable[[Layer, ChannelMap], float]
    advance: Callable[[], Any]
    roundings: Collection[Rounding]
    fixed: Hooks

    def fit(self, density: float | Mapping[Layer, float]) -> Version:
        """`density` is the share of the prunable convolutions' operations that stays, or each one's own."""
        if self.convolutions:
            _ = self._importances  # before a sweep holds its samples, and a step has been intercepted
        if isinstance(density, Mapping) or not self.prunable:
            spreads = [[(density[own], self._shape) for own in self.prunable]]  # type: ignore[index]
            for _ in self.convolutions:
                self.advance()
        else:
            spreads = candidates(self._options, density)
        fits_done, effort = itertools.count(1), _QUAD_EFFORT if self.block == INT8_BLOCK else _EFFORT

        def fitted(wanted: Mapping[Layer, tuple[float, Shape]]) -> Version:
            fits: dict[Layer, Fit] = {}

            def fit(own: Layer, seen: Observations) -> Hook:
                share, (block, regroups) = wanted.get(own, (1, self._shape))
                rounds = any(own.node.inputs[:1] == rounding.outputs for rounding in self.roundings)
                fits[own] = self._regression(own, seen).fit(share, block, regroups, effort, rounds)
                if next(fits_done) % len(spreads) == 0:
                    self.advance()
                return self._hook(own, fits[own])

            sweep = Sweep(self.network, self.convolutions, self.samples, _ROWS)
            return Version(fits, sweep.run(fit, self.fixed, self.roundings))

        versions = [fitted(dict(zip(self.prunable, own, strict=True))) for own in spreads]
        if len(versions) == 1:
            return versions[0]
        errors = joint_errors(self.network, [own.hooks for own in versions], self.samples[:_COMPARED_SAMPLES])
        return versions[int(errors.argmin())]

    def error_at(self, density: float) -> float:
        """What the trials expect of the outputs' squared change."""
        if not self.prunable:
            return 0
        chosen = zip(self._options, spread(self._options, density), strict=True)
        return sum(float(own.errors[own.densities == share].min()) for own, (share, _) in chosen)

    @property
    def _shape(self) -> Shape:
        return Shape(self.block or NARROW_BLOCK, self.regroups)

    @cached_property
    def _importances(self) -> dict[Layer, Array]:
        return importances(self.network, self.convolutions, self.samples[:_GRADIENT_SAMPLES])

    @cached_property
    def _options(self) -> list[Options]:
        (high, low), first, is_quads = TRIAL_DENSITIES, self._shape, self.block == INT8_BLOCK
        shapes = [first] if self.block else [first, Shape(_WIDE_BLOCK, regroups=False)]
        trials: dict[Layer, Hook] = {}
        trial_errors: dict[Layer, float] = {}
        own_errors: dict[Layer, Any] = {}  # of each shape, and then of the first at the lower density

        def try_out(own: Layer, seen: Observations) -> None:
            found = self._regression(own, seen)
            tried = [(high, first)] if is_quads else [*((high, shape) for shape in shapes), (low, first)]
            fits = [
                found.fit(share, *shape, _QUAD_TRIAL_EFFORT if is_quads else _TRIAL_EFFORT) for share, shape in tried
            ]
            trials[own], trial_errors[own] = self._hook(own, fits[0]), fits[0].error
            ratios = [fit.error / fits[0].error if fits[0].error > 0 else 1 for fit in fits]
            own_errors[own] = found.losses(QUAD_DENSITIES) if is_quads else ratios
            self.advance()

        # Fine blocks fit their own samples far better than others, so those that judge them are kept apart.
        apart = min(enough(self.samples, _TRIAL_SAMPLES), len(self.samples) // 4) if is_quads else 0
        Sweep(self.network, self.prunable, self.samples[apart:], _TRIAL_ROWS).run(try_out)
        options, errors_of = [], output_errors(self.network, trials, self.samples[: apart or _TRIAL_SAMPLES])
        if is_quads:
            work = [own.kernel.dense_size * own.positions for own in errors_of]
            floored = with_least_sensitivity([*errors_of.values()], [trial_errors[own] for own in errors_of], work)
            errors_of = dict(zip(errors_of, floored.tolist(), strict=True))
        for own, error in errors_of.items():
            operations = own.kernel.dense_size * own.positions
            if is_quads:
                quads, outputs = math.ceil(own.kernel.channels[0] / QUAD) * own.kernel.taps, own.kernel.channels[1]
                cycles = int8_time(quads * outputs, 0, 0, own.positions)  # the rest of its time does not change
                options.append(quad_options(operations, error, own_errors[own], cycles))
            else:
                *ratios, growth = own_errors[own]
                errors = {shape: error * ratio for shape, ratio in zip(shapes, ratios, strict=True)}
                cycles_with = partial(self.cycles_with, own)
                options.append(options_of(own.kernel.channels, operations, errors, growth, cycles_with))
        return options

    def _regression(self, own: Layer, seen: Observations) -> Regression:
        # A channel that these few samples never turn on still counts by its gain.
        parts = [np.nan_to_num(part, posinf=0) for part in (self._importances[own], own.gains.astype(float) ** 2)]
        measured, assumed = (part / (part @ seen.variances or 1) for part in parts)
        importance = (1 - _GAINS_SHARE) * measured + _GAINS_SHARE * assumed
        rows, feeds = seen.rows.shape
        ridge = _RIDGE_PER_FEED * feeds / rows if self.block == INT8_BLOCK or not self.network.has_gradients else 0
        found = Regression(seen, own.kernel.matrix(), importance, own.kernel.channels[0], ridge)
        if not found.is_finite():
            raise ValueError(f"layer {own.kernel.name!r} meets a NaN or an infinity on these samples")
        return found

    def _hook(self, own: Layer, fit: Fit) -> Hook:
        return self.network.hook(own, fit.weights, own.along_channels(fit.offsets))
