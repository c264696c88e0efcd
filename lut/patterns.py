"""The lists of blocks behind `ChannelMap`'s constructors, which document them."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from .block_lists import Sides, check_counts, side_of_runs
from .integers import Ints, integer, integers, offsets
from .limits import MAX_CHANNELS


class _Tiling(NamedTuple):
    """The inputs and the outputs cut into tiles, the last of which may be short."""

    channels: tuple[int, ...]
    block: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(-(-size // length) for size, length in zip(self.channels, self.block, strict=True))

    def diagonal(self) -> tuple[Ints, Ints]:
        """The fewest tiles that touch every input and every output."""
        steps = np.arange(max(self.shape))
        return steps * self.shape[0] // len(steps), steps * self.shape[1] // len(steps)

    def blocks(self, input_tiles: Ints, output_tiles: Ints) -> Sides:
        """Output after output."""
        if not len(input_tiles):
            raise ValueError("a channel map needs at least one block, got none")
        starts = np.divmod(np.sort(output_tiles * self.shape[0] + input_tiles), self.shape[0])[::-1]
        for first, length in zip(starts, self.block, strict=True):
            first *= length
        counts = [
            np.minimum(size - first, length)
            for size, first, length in zip(self.channels, starts, self.block, strict=True)
        ]
        return _runs(self.channels, starts, counts)


def _runs(channels: Sequence[int], starts: Sequence[Ints], counts: Sequence[Ints], input_step: int = 1) -> Sides:
    """Each argument is a pair, for the inputs and the outputs."""
    check_counts(int(counts[0] @ counts[1]), int(counts[0].sum() + counts[1].sum()))
    return Sides(*map(side_of_runs, channels, starts, counts, (input_step, 1)))


def _shares(channels: Sequence[int], groups: Any) -> list[Ints]:
    """How many inputs each group has, and how many outputs. The first groups take what is left over."""
    groups = integer("groups", groups, 1, min(channels))
    return [size // groups + (np.arange(groups) < size % groups) for size in channels]


def _channels(in_channels: Any, out_channels: Any) -> tuple[int, int]:
    return integer("in_channels", in_channels, 1, MAX_CHANNELS), integer("out_channels", out_channels, 1, MAX_CHANNELS)


def _tiling(in_channels: Any, out_channels: Any, block: Any) -> _Tiling:
    channels = _channels(in_channels, out_channels)
    return _Tiling(channels, tuple(map(min, channels, integers("block", block, 2))))


def _fraction(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1, got {value!r}")
    return float(value)


def _generator(seed: Any) -> np.random.Generator:
    return np.random.default_rng(None if seed is None else integer("seed", seed, 0, 2**128))


def grouped(in_channels: int, out_channels: int, groups: int) -> Sides:
    channels = _channels(in_channels, out_channels)
    counts = _shares(channels, groups)
    return _runs(channels, [offsets(own)[:-1] for own in counts], counts)


def depthwise(channels: int, multiplier: int) -> Sides:
    channels = integer("channels", channels, 1, MAX_CHANNELS)
    return grouped(channels, channels * integer("multiplier", multiplier, 1, MAX_CHANNELS // channels), channels)


def shuffled(in_channels: int, out_channels: int, groups: int) -> Sides:
    channels = _channels(in_channels, out_channels)
    counts = _shares(channels, groups)
    return _runs(channels, [np.arange(groups), offsets(counts[1])[:-1]], counts, input_step=int(groups))


def banded(in_channels: int, out_channels: int, block: Any, step: Any) -> Sides:
    channels, block = _tiling(in_channels, out_channels, block)
    step = tuple(-(-length // 2) for length in block) if step is None else integers("step", step, 2)
    room = [size - length for size, length in zip(channels, block, strict=True)]
    if any(space and gap > length for space, gap, length in zip(room, step, block, strict=True)):
        raise ValueError(f"step {step} must not exceed block {block}, or channels between the windows are unconnected")
    moves = max(-(-space // gap) for space, gap in zip(room, step, strict=True))
    check_counts((moves + 1) * math.prod(block), (moves + 1) * sum(block))
    starts = [np.arange(moves + 1) * space // max(moves, 1) for space in room]
    return _runs(channels, starts, [np.full(moves + 1, length) for length in block])


def random(in_channels: int, out_channels: int, block: Any, density: float, seed: int) -> Sides:
    tiling, generator = _tiling(in_channels, out_channels, block), _generator(seed)
    rows, columns = tiling.shape
    count = round(_fraction("density", density) * rows * columns)
    if count < max(rows, columns):
        raise ValueError(
            f"density {density} gives {count} blocks of {tiling.block}, but connecting every channel takes "
            f"{max(rows, columns)}: use a density of at least {1 / min(rows, columns):.4g} or a smaller block"
        )
    check_counts(
        int(density * in_channels * out_channels), int(density * (columns * in_channels + rows * out_channels))
    )
    row, column = tiling.diagonal()
    cover = np.sort(generator.permutation(rows)[row] * columns + generator.permutation(columns)[column])
    # Draw the rest by their rank among the free tiles, then skip over the taken ones.
    rest = generator.choice(rows * columns - len(cover), count - len(cover), replace=False)
    rest += np.searchsorted(cover - np.arange(len(cover)), rest, side="right")
    return tiling.blocks(*np.divmod(np.concatenate([cover, rest]), columns))


def small_world(in_channels: int, out_channels: int, block: Any, neighbors: int, rewire: float, seed: int) -> Sides:
    tiling, generator, rewire = _tiling(in_channels, out_channels, block), _generator(seed), _fraction("rewire", rewire)
    rows, columns = tiling.shape
    neighbors = integer("neighbors", neighbors, -(-rows // columns), rows)
    check_counts(neighbors * tiling.block[0] * out_channels, neighbors * (columns * tiling.block[0] + out_channels))
    row, column = tiling.diagonal()
    input_tiles: list[int] = []
    for own in np.split(row, np.flatnonzero(np.diff(column)) + 1):
        ring = (own[0] - (neighbors - len(own)) // 2 + np.arange(neighbors)) % rows
        kept = ring[np.isin(ring, own) | (generator.random(neighbors) >= rewire)]
        drawn = generator.choice(rows, neighbors, replace=False)
        input_tiles += [*kept, *drawn[~np.isin(drawn, kept)][: neighbors - len(kept)]]
    return tiling.blocks(np.array(input_tiles), np.repeat(np.arange(columns), neighbors))


def from_mask(mask: Any, block: Any, in_channels: int | None, out_channels: int | None) -> tuple[Sides, int, int]:
    mask, block = np.asarray(mask), integers("block", block, 2)
    if mask.ndim != 2 or not mask.size:
        raise ValueError(f"mask must be a matrix of input tiles by output tiles, got shape {mask.shape}")
    strays = np.argwhere((mask != 0) & (mask != 1))
    if len(strays):
        raise ValueError(f"mask must hold only 0 and 1, got {mask.item(*strays[0])!r} at {strays[0].tolist()}")
    in_channels = mask.shape[0] * block[0] if in_channels is None else in_channels
    out_channels = mask.shape[1] * block[1] if out_channels is None else out_channels
    tiling = _tiling(in_channels, out_channels, block)
    if tiling.shape != mask.shape:
        raise ValueError(
            f"{tiling.channels} channels in blocks of {block} need a mask {tiling.shape}, got {mask.shape}"
        )
    check_counts(0, 2 * int(np.count_nonzero(mask)))
    return tiling.blocks(*np.nonzero(mask)), in_channels, out_channels


def from_kernel(kernel: Any, block: Any) -> tuple[Any, int, int]:
    kernel = np.asarray(kernel)
    if not 3 <= kernel.ndim <= 5 or kernel.dtype.kind in "OSU":
        raise ValueError(
            f"kernel must be numbers of shape (*filter_size, inputs, outputs), got {kernel.dtype} {kernel.shape}"
        )
    used = np.any(kernel != 0, axis=tuple(range(kernel.ndim - 2)))
    if not used.any():
        raise ValueError("kernel is all zero, and a channel map needs at least one block")
    in_channels, out_channels = used.shape
    if block is not None:
        for axis, length in enumerate(integers("block", block, 2)):
            used = np.logical_or.reduceat(used, np.arange(0, used.shape[axis], length), axis)
        return from_mask(used, block, in_channels, out_channels)
    readers: dict[bytes, list[int]] = {}
    for output in np.flatnonzero(used.any(axis=0)).tolist():
        readers.setdefault(used[:, output].tobytes(), []).append(output)
    return [(np.flatnonzero(used[:, outputs[0]]), outputs) for outputs in readers.values()], in_channels, out_channels
