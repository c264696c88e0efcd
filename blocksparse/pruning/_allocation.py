"""Spreads density and block size over the layers, by what each choice costs in time and in error."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..lut import ChannelMap
from ._quads import INT8_BLOCK
from ._samples import Array
from ._tiles import Tiles

TRIAL_DENSITIES = (0.5, 0.25)
# Between 0.7 and dense, no block is faster than the dense layer.
_DENSITIES = np.linspace(0.05, 0.7, 66)
# The int8 kernels gain from any block that goes. The first is the dense layer.
QUAD_DENSITIES = np.append(1, np.linspace(0.05, 0.95, 91))
# The budget is one of operations. With time alone as their price, ResNet-50's estimated error grows by a quarter.
_TIME_SHARE = 0.4
# The more blocks go, the less those that stay can make up for them.
_LOSS_POWER = 1.35
_LEAST_SENSITIVITY = 0.25  # of the typical layer's
# Pruning is deep where the layers' mean is nearer the lower trial density than the higher.
_DEEP_DENSITY = sum(TRIAL_DENSITIES) / 2
# With fewer, whole tiles fall well short of most densities. Only the first shape is offered then.
_LEAST_TILES = 64


class Shape(NamedTuple):
    block: Any  # inputs and outputs, or INT8_BLOCK
    regroups: bool


class Options(NamedTuple):
    """One layer's. The first is the dense layer, and each shape's follow in the order of their densities."""

    shapes: Sequence[Shape]
    densities: Array
    errors: Array  # the outputs' squared error
    cycles: Array
    dense_operations: float


def options_of(
    channels: Sequence[int],
    operations: float,
    errors: dict[Shape, float],
    growth: float,
    cycles_with: Callable[[ChannelMap], float],
) -> Options:
    """`errors` are those at the first trial density. The first shape's is `growth` times as large at the second.

    The other shapes were not tried there, so they are not offered below the first density.
    """
    high, low = TRIAL_DENSITIES
    slope = math.log(max(growth * ((1 - high) / (1 - low)) ** 2, 1)) / (high - low)
    curve = ((1 - _DENSITIES) / (1 - high)) ** 2 * np.exp(slope * (high - _DENSITIES))
    curves = np.outer(list(errors.values()), curve)
    for own, shape in list(zip(curves, errors, strict=True))[1:]:
        is_coarse = math.prod(channels) < _LEAST_TILES * math.prod(shape.block)
        own[is_coarse | (high - _DENSITIES > 1e-9)] = np.inf
    cycles = [np.array([cycles_with(ChannelMap.grouped(channels[0], channels[1], 1))])]
    for shape in errors:
        most, least = (cycles_with(_sample_map(channels, shape, density)) for density in TRIAL_DENSITIES)
        cycles.append(least + max(most - least, 0) * (_DENSITIES - low) / (high - low))
    return Options(
        [next(iter(errors)), *(shape for shape in errors for _ in _DENSITIES)],
        np.append(1, np.tile(_DENSITIES, len(errors))),
        np.append(0, curves),
        np.concatenate(cycles),
        operations,
    )


def with_least_sensitivity(errors: Sequence[float], own_errors: Sequence[float], operations: Sequence[int]) -> Array:
    """Raises the outputs' errors for the layers whose own errors seem not to reach them.

    A few samples may never show what such a layer is for. Most of a detector's outputs say that there is no object, and
    would say so without its last layers. The typical layer is the median by operations.

    >>> with_least_sensitivity([8, 4, 0.001], own_errors=[1, 0.5, 0.5], operations=[10, 10, 1]).tolist()
    [8.0, 4.0, 1.0]
    """
    sensitivities = np.divide(errors, np.maximum(own_errors, 1e-30))
    typical = np.quantile(sensitivities, 0.5, weights=operations, method="inverted_cdf")
    return np.asarray(np.maximum(errors, _LEAST_SENSITIVITY * typical * np.array(own_errors)))


def quad_options(operations: float, error: float, losses: Array, cycles: float) -> Options:
    """`error` is that at the first trial density, and grows with the `losses` at each of `QUAD_DENSITIES`."""
    at_trial = np.interp(TRIAL_DENSITIES[0], QUAD_DENSITIES[1:], losses[1:])
    errors = error * (losses / (at_trial or losses.max() or 1)) ** _LOSS_POWER
    return Options(
        [Shape(INT8_BLOCK, False)] * len(errors), QUAD_DENSITIES, errors, cycles * QUAD_DENSITIES, operations
    )


def _sample_map(channels: Sequence[int], shape: Shape, density: float) -> ChannelMap:
    tiles, rng = Tiles.of_neighbours(channels, shape.block), np.random.default_rng(0)
    ranks = rng.permutation(tiles.sizes().size).reshape(tiles.sizes().shape)
    return tiles.channel_map(ranks < density * ranks.size, merges=True)


def candidates(layers: Sequence[Options], density: float) -> list[list[tuple[float, Shape]]]:
    """The spreads that are worth fitting.

    Trials prune one layer at a time, so they cannot see that later layers repair an early one's error, while nothing
    repairs the last ones'. In deep pruning that can starve those so badly that one density for all does better.
    """
    found, even = spread(layers, density), [(density, own.shapes[0]) for own in layers]
    return [found, even] if len(layers) > 1 and _DENSITIES[0] < density < _DEEP_DENSITY else [found]


def spread(layers: Sequence[Options], density: float) -> list[tuple[float, Shape]]:
    """From all layers dense, takes the step that adds least error for what it saves, until the operations fit."""
    errors, cycles = np.array([own.errors for own in layers]), np.array([own.cycles for own in layers])
    operations = np.array([own.densities * own.dense_operations for own in layers])
    prices = (1 - _TIME_SHARE) * operations / operations[:, 0].sum() + _TIME_SHARE * cycles / cycles[:, 0].sum()
    places, rows = np.zeros(len(layers), int), np.arange(len(layers))

    def change_in(table: Array) -> Array:
        return np.asarray(table - table[rows, places][:, None])

    def take_least(scores: Array) -> None:
        row, place = np.unravel_index(scores.argmin(), scores.shape)
        places[row] = place

    def room() -> float:
        return float(density * operations[:, 0].sum() - operations[rows, places].sum())

    while room() < 0 and (is_smaller := change_in(operations) < 0).any():
        saved = -change_in(prices)
        if (is_smaller & (saved > 0)).any():
            take_least(np.where(is_smaller & (saved > 0), change_in(errors) / np.maximum(saved, 1e-12), np.inf))
        else:
            take_least(np.where(is_smaller, change_in(errors), np.inf))
    # The last step may have been a long one. What it left over goes back a little at a time, in the same blocks.
    while True:
        is_next = (np.arange(errors.shape[1]) == places[:, None] + 1) & (change_in(operations) > 0)
        if not (fits := is_next & (change_in(operations) <= room())).any():
            break
        take_least(np.where(fits, change_in(errors) / np.maximum(change_in(prices), 1e-12), np.inf))
    return [(float(own.densities[place]), own.shapes[place]) for own, place in zip(layers, places, strict=True)]
