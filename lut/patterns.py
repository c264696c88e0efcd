"""The lists of blocks behind `ChannelMap`'s constructors, which document them."""

import math
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from .block_lists import check_counts
from .integers import Ints, integer, integers
from .limits import MAX_CHANNELS

Blocks = list[tuple[Any, Any]]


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

    def blocks(self, input_tiles: Ints, output_tiles: Ints) -> Blocks:
        def channels(side: int, tiles: Ints) -> list[Ints]:
            every, length = np.arange(self.channels[side]), self.block[side]
            return [every[tile * length : (tile + 1) * length] for tile in tiles.tolist()]

        order = np.lexsort((input_tiles, output_tiles))
        return list(zip(channels(0, input_tiles[order]), channels(1, output_tiles[order]), strict=True))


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


def grouped(in_channels: int, out_channels: int, groups: int) -> Blocks:
    channels = _channels(in_channels, out_channels)
    groups = integer("groups", groups, 1, min(channels))
    return list(zip(*(np.array_split(np.arange(size), groups) for size in channels), strict=True))


def depthwise(channels: int, multiplier: int) -> Blocks:
    channels = integer("channels", channels, 1, MAX_CHANNELS)
    return grouped(channels, channels * integer("multiplier", multiplier, 1, MAX_CHANNELS // channels), channels)


def shuffled(in_channels: int, out_channels: int, groups: int) -> Blocks:
    blocks = grouped(in_channels, out_channels, groups)
    return [(range(group, in_channels, groups), outputs) for group, (_, outputs) in enumerate(blocks)]


def banded(in_channels: int, out_channels: int, block: Any, step: Any) -> Blocks:
    channels, block = _tiling(in_channels, out_channels, block)
    step = tuple(-(-length // 2) for length in block) if step is None else integers("step", step, 2)
    room = [size - length for size, length in zip(channels, block, strict=True)]
    if any(space and gap > length for space, gap, length in zip(room, step, block, strict=True)):
        raise ValueError(f"step {step} must not exceed block {block}, or channels between the windows are unconnected")
    moves = max(-(-space // gap) for space, gap in zip(room, step, strict=True))
    check_counts((moves + 1) * math.prod(block), (moves + 1) * sum(block))

    def window(side: int, move: int) -> range:
        start = move * room[side] // max(moves, 1)
        return range(start, start + block[side])

    return [(window(0, move), window(1, move)) for move in range(moves + 1)]


def random(in_channels: int, out_channels: int, block: Any, density: float, seed: int) -> Blocks:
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


def small_world(in_channels: int, out_channels: int, block: Any, neighbors: int, rewire: float, seed: int) -> Blocks:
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


def from_mask(mask: Any, block: Any, in_channels: int | None, out_channels: int | None) -> tuple[Blocks, int, int]:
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
    return tiling.blocks(*np.nonzero(mask)), in_channels, out_channels


def from_kernel(kernel: Any, block: Any) -> tuple[Blocks, int, int]:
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
