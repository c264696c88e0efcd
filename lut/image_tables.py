"""The part of a plan that depends on the image's size. src/core/image_derive.cc derives the same words at run time.

A pass computes results from sources: outputs from inputs (`mpq_*`), or input gradients from output gradients
(`dhw_*`). Along one axis, the results that a tap connects to the image are evenly spaced, and so are their sources.
One row for each tap, a run, therefore gives the source or "none" for every position, however long the axis is.
Results that are equal modulo the step between them form a phase and share their taps: no tile spends work on holes.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from .geometry import Axis, Geometry
from .integers import Ints, expand, offsets
from .layouts import LAYOUTS
from .limits import MAX_PHASES
from .magic import magic
from .packing import Words
from .zorder import z_order

TILE_POSITIONS = 128
_FOLDED_IMAGE_POSITIONS = 4096  # larger images waste too little at their edges to need several samples in a tile
_FOLDED_SAMPLES = 8


class _Runs(NamedTuple):
    """For each tap and `i < count`: result `first_result + i * result_step` reads `first_source + i * source_step`."""

    result_size: int
    source_size: int
    result_step: int
    source_step: int
    first_result: Ints
    first_source: Ints
    counts: Ints

    def reversed(self) -> "_Runs":
        sizes, steps = (self.source_size, self.result_size), (self.source_step, self.result_step)
        return _Runs(*sizes, *steps, self.first_source, self.first_result, self.counts)

    @property
    def phase_length(self) -> int:
        return -(-self.result_size // self.result_step)

    @property
    def reach(self) -> int:
        """How many steps a tile's sources extend past its results."""
        shifts = (self.first_source // self.source_step - self.first_result // self.result_step)[self.counts > 0]
        return int(np.ptp(shifts)) if shifts.size else 0


def image_tables(geometry: Geometry) -> dict[str, Words]:
    forward = [_forward_runs(axis) for axis in geometry.axes]
    depth, height, width = (axis.filter_size for axis in geometry.axes)
    return {
        "magic_trs": _magic_table("magic_trs", [depth * height * width, height * width, width]),
        **_direction_tables("mpq", forward),
        **_direction_tables("dhw", [runs.reversed() for runs in forward]),
    }


def _forward_runs(axis: Axis) -> _Runs:
    shift = np.arange(axis.filter_size) * axis.dilation - axis.pad_before
    first = np.maximum(-(shift // axis.stride), 0)
    last = np.minimum((axis.input_size - 1 - shift) // axis.stride, axis.output_size - 1)
    counts = np.maximum(last - first + 1, 0)
    lands = counts > 0
    step = min(axis.stride, axis.input_size)  # a longer stride leaves one position in a run, whatever its size
    if step > MAX_PHASES:
        raise ValueError(
            f"a stride must be at most {MAX_PHASES} on an axis longer than that, got {axis.stride} on {axis.input_size}"
        )
    return _Runs(
        axis.output_size, axis.input_size, 1, step, first * lands, (first * axis.stride + shift) * lands, counts
    )


def _direction_tables(prefix: str, axes: list[_Runs]) -> dict[str, Words]:
    tile, samples = _tile_shape([runs.phase_length for runs in axes], [runs.reach for runs in axes])
    tile_counts = [-(-runs.phase_length // length) for runs, length in zip(axes, tile, strict=True)]
    phases = [runs.first_result % runs.result_step for runs in axes]
    taps = [np.argsort(phase, kind="stable") for phase in phases]
    runs_in_phase = [np.bincount(phase, minlength=runs.result_step) for phase, runs in zip(phases, axes, strict=True)]

    def by_phase(field: str) -> Ints:
        return np.concatenate([getattr(runs, field)[order] for runs, order in zip(axes, taps, strict=True)])

    sizes = ("result_size", "source_size", "result_step", "source_step")
    divisors = [*tile, *tile_counts, *(runs.result_step for runs in axes)]
    return {
        f"{prefix}_axes": LAYOUTS[f"{prefix}_axes"].pack(
            **{field: [getattr(runs, field) for runs in axes] for field in sizes},
            filter_size=[len(order) for order in taps],
            tile_length=tile,
            tile_samples=[samples] * 3,
        ),
        f"{prefix}_lut": LAYOUTS[f"{prefix}_lut"].pack(
            tap=np.concatenate(taps),
            first_result=by_phase("first_result"),
            first_source=by_phase("first_source"),
            count=by_phase("counts"),
        ),
        f"{prefix}_phases": LAYOUTS[f"{prefix}_phases"].pack(first_run=offsets(np.concatenate(runs_in_phase))),
        f"{prefix}_tiles": LAYOUTS[f"{prefix}_tiles"].pack(tile=z_order(*np.indices(tile_counts).reshape(3, -1))),
        f"{prefix}_magic": _magic_table(f"{prefix}_magic", divisors),
    }


def _magic_table(name: str, divisors: list[int]) -> Words:
    _, multipliers, shifts = zip(*map(magic, divisors), strict=True)
    return LAYOUTS[name].pack(divisor=divisors, multiplier=multipliers, shift=shifts)


@cache
def _tile_shapes() -> Ints:
    """Every (depth, height, width) that fits a tile, in lexical order."""
    depth = np.arange(1, TILE_POSITIONS + 1)
    of_depth, height = expand(TILE_POSITIONS // depth)
    of_plane, width = expand(TILE_POSITIONS // (depth[of_depth] * (height + 1)))
    return np.stack([depth[of_depth[of_plane]], height[of_plane] + 1, width + 1], axis=1)


def _tile_shape(lengths: list[int], reaches: list[int]) -> tuple[list[int], int]:
    """The tile, and the samples folded into it, that cost least in idle lanes and in halo."""
    shapes = _tile_shapes()
    shapes = shapes[(shapes <= lengths).all(axis=1)]
    tiles = (-(-np.array(lengths) // shapes)).prod(axis=1)
    most_samples = _FOLDED_SAMPLES if math.prod(lengths) <= _FOLDED_IMAGE_POSITIONS else 1
    samples = np.minimum(TILE_POSITIONS // shapes.prod(axis=1), np.where(tiles == 1, TILE_POSITIONS, most_samples))
    footprint = (shapes + np.minimum(reaches, 3 * shapes)).prod(axis=1)
    # A lane costs twice what a source position does. Folding pays a little extra, as a batch may not fill it.
    cost = tiles * (2 * TILE_POSITIONS + samples * footprint) * (63 + samples) // samples
    best = np.argmin(cost)
    return shapes[best].tolist(), int(samples[best])
