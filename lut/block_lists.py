"""Reads a user's list of blocks into flat arrays, or says which block is wrong and why."""

import reprlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from .integers import Ints, expand, integer, is_sequence, offsets
from .limits import MAX_CHANNELS, MAX_LISTED_CHANNELS, MAX_WEIGHTS


class Side(NamedTuple):
    """The inputs or the outputs of a map: how many there are, every block's list end to end, and the lists' lengths."""

    size: int
    channels: Ints
    counts: Ints


class Sides(NamedTuple):
    """Blocks that are known to be sound. A list of millions of them would take gigabytes as Python's objects."""

    inputs: Side
    outputs: Side


def side_of_runs(size: int, starts: Ints, counts: Ints, step: int = 1) -> Side:
    """Each block lists `counts` channels from its start on, `step` apart."""
    channels = np.repeat(starts - step * offsets(counts)[:-1], counts)
    channels += np.arange(0, step * len(channels), step)
    return Side(size, channels, counts)


def read_blocks(blocks: Any, in_channels: Any, out_channels: Any) -> tuple[Side, Side]:
    if isinstance(blocks, Sides):
        return blocks
    if not isinstance(blocks, Iterable) or isinstance(blocks, str | bytes | dict | set | frozenset):
        raise ValueError(f"blocks must be a list of (inputs, outputs) pairs, got {reprlib.repr(blocks)}")
    # Lengths come first, since a few ranges can stand for gigabytes of channels.
    measured, pairs, listed = [], 0, 0
    for number, block in enumerate(blocks):
        if not is_sequence(block) or len(block) != 2:
            raise ValueError(f"block {number} must be a pair (inputs, outputs), got {reprlib.repr(block)}")
        input_count, output_count = _length(block[0], number, "input"), _length(block[1], number, "output")
        pairs, listed = pairs + input_count * output_count, listed + input_count + output_count
        check_counts(pairs, listed)
        measured.append((block[0], block[1]))
    if not measured:
        raise ValueError("a channel map needs at least one block, got none")
    inputs = [_read_list(block[0], number, "input") for number, block in enumerate(measured)]
    outputs = [_read_list(block[1], number, "output") for number, block in enumerate(measured)]
    return _read_side(inputs, "input", "in_channels", in_channels), _read_side(
        outputs, "output", "out_channels", out_channels
    )


def check_counts(pairs: int, listed: int) -> None:
    if pairs > MAX_WEIGHTS:
        raise ValueError(f"the blocks hold {pairs} or more (input, output) pairs, and the limit is {MAX_WEIGHTS}")
    if listed > MAX_LISTED_CHANNELS:
        raise ValueError(f"the blocks list {listed} or more channels in all, and the limit is {MAX_LISTED_CHANNELS}")


def _length(channels: Any, block: int, kind: str) -> int:
    if not is_sequence(channels):
        raise ValueError(f"block {block}: the {kind}s must be a list of channels, got {reprlib.repr(channels)}")
    if len(channels[:1]) == 0 or len(channels[MAX_CHANNELS : MAX_CHANNELS + 1]):  # len() overflows on a huge range
        raise ValueError(f"block {block} must have 1 to {MAX_CHANNELS} {kind}s, got {reprlib.repr(channels)}")
    return len(channels)


def _read_list(channels: Any, block: int, kind: str) -> Ints:
    if isinstance(channels, range) and 0 <= min(ends := (channels[0], channels[-1])) <= max(ends) < MAX_CHANNELS:
        return np.arange(channels.start, channels.stop, channels.step) if len(channels) > 1 else np.array(ends[:1])
    if hasattr(channels, "__array__"):
        array = np.asarray(channels)
        if array.ndim == 1 and array.dtype.kind == "i":
            return array
        channels = array.tolist()
    # NumPy would turn a boolean into a number, and a huge number into a float.
    if set(map(type, channels)) != {int} or not 0 <= min(channels) <= max(channels) < MAX_CHANNELS:
        channels = [integer(f"block {block}: each {kind}", channel, 0, MAX_CHANNELS - 1) for channel in channels]
    return np.array(channels)


def _read_side(lists: list[Ints], kind: str, size_name: str, size: Any) -> Side:
    channels = np.concatenate(lists, dtype=np.int64)
    counts = np.fromiter(map(len, lists), np.int64)
    block, _ = expand(counts)
    limit = MAX_CHANNELS if size is None else integer(size_name, size, 1, MAX_CHANNELS)
    outside = np.flatnonzero((channels < 0) | (channels >= limit))
    if outside.size:
        why = "" if size is None else f" since {size_name} is {limit}"
        at = outside[0]
        raise ValueError(f"block {block[at]}: each {kind} must be from 0 to {limit - 1}{why}, got {channels[at]}")
    keys = np.sort(block * limit + channels)
    repeats = keys[1:][keys[1:] == keys[:-1]]
    if repeats.size:
        number, channel = divmod(int(repeats[0]), limit)
        raise ValueError(f"block {number} lists {kind} {channel} twice; a channel may appear once in a list")
    return Side(int(channels.max()) + 1 if size is None else limit, channels, counts)
