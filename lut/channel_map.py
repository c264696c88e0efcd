"""Which input channels feed which output channels."""

import reprlib
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from . import patterns
from .block_lists import Side, read_blocks
from .integers import Ints, expand, offsets

Block = tuple[tuple[int, ...], tuple[int, ...]]

_CONFIG_VERSION = 1


class ChannelMap:
    """An immutable list of blocks. Within a block `(inputs, outputs)`, every input feeds every output.

    Blocks may have any size, list channels in any order and overlap; where they overlap, their contributions add.
    A channel count defaults to the largest index plus one.

    >>> channel_map = ChannelMap([([0, 1], [0]), ([1, 2, 3], [1])])
    >>> channel_map.in_channels, channel_map.out_channels, channel_map.density
    (4, 2, 0.625)
    """

    _inputs: Side
    _outputs: Side

    def __init__(self, blocks: Any, in_channels: int | None = None, out_channels: int | None = None) -> None:
        if isinstance(blocks, ChannelMap):
            in_channels = blocks.in_channels if in_channels is None else in_channels
            out_channels = blocks.out_channels if out_channels is None else out_channels
            blocks = blocks.blocks
        inputs, outputs = read_blocks(blocks, in_channels, out_channels)
        for array in (inputs.channels, inputs.counts, outputs.channels, outputs.counts):
            array.flags.writeable = False
        self.__dict__.update(_inputs=inputs, _outputs=outputs)

    @classmethod
    def of(cls, channel_map: Any) -> "ChannelMap":
        """A `ChannelMap` as it is, or one made from a list of blocks."""
        return channel_map if isinstance(channel_map, ChannelMap) else cls(channel_map)

    @classmethod
    def grouped(cls, in_channels: int, out_channels: int, groups: int) -> "ChannelMap":
        """Separate groups of neighbouring channels, as in `Conv2D(groups=...)`. Uneven counts are shared out.

        >>> ChannelMap.grouped(4, 2, groups=2).blocks
        (((0, 1), (0,)), ((2, 3), (1,)))
        """
        return cls(patterns.grouped(in_channels, out_channels, groups), in_channels, out_channels)

    @classmethod
    def depthwise(cls, channels: int, multiplier: int = 1) -> "ChannelMap":
        """Each input feeds `multiplier` outputs of its own, as in `DepthwiseConv2D`.

        >>> ChannelMap.depthwise(2, multiplier=2).blocks
        (((0,), (0, 1)), ((1,), (2, 3)))
        """
        return cls(patterns.depthwise(channels, multiplier))

    @classmethod
    def shuffled(cls, in_channels: int, out_channels: int, groups: int) -> "ChannelMap":
        """Groups with a channel shuffle folded in: group g reads inputs g, g + groups, g + 2 * groups and so on.

        >>> ChannelMap.shuffled(4, 2, groups=2).blocks
        (((0, 2), (0,)), ((1, 3), (1,)))
        """
        return cls(patterns.shuffled(in_channels, out_channels, groups), in_channels, out_channels)

    @classmethod
    def banded(cls, in_channels: int, out_channels: int, block: Any, step: Any = None) -> "ChannelMap":
        """Overlapping windows of `block` = (inputs, outputs) channels along the diagonal.

        They lie `step` = (inputs, outputs) apart, half a block by default, or closer where that is needed for both
        sides to end together at their last channel.

        >>> ChannelMap.banded(4, 4, block=2).blocks
        (((0, 1), (0, 1)), ((1, 2), (1, 2)), ((2, 3), (2, 3)))
        """
        return cls(patterns.banded(in_channels, out_channels, block, step), in_channels, out_channels)

    @classmethod
    def random(cls, in_channels: int, out_channels: int, block: Any, density: float, seed: int = 0) -> "ChannelMap":
        """A random fraction `density` of the tiles of `block` = (inputs, outputs) channels. Every channel is connected.

        >>> ChannelMap.random(64, 64, block=(8, 8), density=0.25, seed=1).density
        0.25
        """
        return cls(patterns.random(in_channels, out_channels, block, density, seed), in_channels, out_channels)

    @classmethod
    def small_world(
        cls, in_channels: int, out_channels: int, block: Any, neighbors: int = 3, rewire: float = 0.2, seed: int = 0
    ) -> "ChannelMap":
        """Each output tile reads its `neighbors` nearest input tiles on a ring. Each of those links then moves to a
        random tile with probability `rewire`, except the ones on the diagonal, which keep every channel connected.

        >>> len(ChannelMap.small_world(64, 64, block=8, neighbors=3))
        24
        """
        blocks = patterns.small_world(in_channels, out_channels, block, neighbors, rewire, seed)
        return cls(blocks, in_channels, out_channels)

    @classmethod
    def from_mask(
        cls, mask: Any, block: Any = (1, 1), in_channels: int | None = None, out_channels: int | None = None
    ) -> "ChannelMap":
        """One block for each 1 in `mask`, input tiles by output tiles. Channel counts may cut the last tiles short.

        >>> ChannelMap.from_mask([[1, 0], [1, 0]], block=(1, 2))
        ChannelMap(2 blocks, 2 -> 4 channels, density 0.5)
        """
        return cls(*patterns.from_mask(mask, block, in_channels, out_channels))

    @classmethod
    def from_kernel(cls, kernel: Any, block: Any = None) -> "ChannelMap":
        """The blocks of a dense Keras kernel, `(*filter_size, inputs, outputs)`, that are not all zero.

        With `block` = (inputs, outputs) they are tiles of that size. Without, they hold exactly the non-zero pairs:
        outputs that read the same inputs share a block.

        >>> ChannelMap.from_kernel(np.array([[[1.0, 0.0, 2.0], [0.0, 3.0, 0.0]]])).blocks
        (((0,), (0, 2)), ((1,), (1,)))
        """
        return cls(*patterns.from_kernel(kernel, block))

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        def lists(side: Side) -> list[tuple[int, ...]]:
            channels = side.channels.tolist()
            return [tuple(channels[start:stop]) for start, stop in pairwise(offsets(side.counts).tolist())]

        return tuple(zip(lists(self._inputs), lists(self._outputs), strict=True))

    @property
    def in_channels(self) -> int:
        return self._inputs.size

    @property
    def out_channels(self) -> int:
        return self._outputs.size

    @property
    def density(self) -> float:
        """Weights and work as a fraction of the dense convolution's. A pair in two blocks counts twice."""
        return self.pair_count / (self.in_channels * self.out_channels)

    @property
    def input_counts(self) -> Ints:
        """The number of inputs of each block."""
        return self._inputs.counts

    @property
    def output_counts(self) -> Ints:
        """The number of outputs of each block."""
        return self._outputs.counts

    @cached_property
    def pair_offsets(self) -> Ints:
        """The first (input, output) pair of each block in the flat filter, and then the number of pairs."""
        first_pairs = offsets(self.input_counts * self.output_counts)
        first_pairs.flags.writeable = False
        return first_pairs

    @property
    def pair_count(self) -> int:
        return int(self.pair_offsets[-1])

    def pair_channels(self) -> tuple[Ints, Ints]:
        """The input and the output channel of every pair, in the order of the flat filter."""
        block, _ = expand(self.output_counts)
        row, place = expand(self.input_counts[block])
        return self._inputs.channels[offsets(self.input_counts)[block[row]] + place], self._outputs.channels[row]

    @property
    def fan_in(self) -> Ints:
        """How many pairs feed each output."""
        return _fan(self._outputs, self._inputs)

    @property
    def fan_out(self) -> Ints:
        """How many pairs each input feeds."""
        return _fan(self._inputs, self._outputs)

    @property
    def overlaps_inputs(self) -> bool:
        return bool(np.bincount(self._inputs.channels).max() > 1)

    @property
    def overlaps_outputs(self) -> bool:
        return bool(np.bincount(self._outputs.channels).max() > 1)

    def transposed(self) -> "ChannelMap":
        """The same blocks with inputs and outputs exchanged."""
        other = object.__new__(ChannelMap)
        other.__dict__.update(_inputs=self._outputs, _outputs=self._inputs)
        return other

    def to_config(self) -> dict[str, Any]:
        """The map as JSON-ready data. A list of evenly spaced channels is written as {"range": [start, stop, step]}."""
        return {
            "version": _CONFIG_VERSION,
            "in_channels": self.in_channels,
            "out_channels": self.out_channels,
            "blocks": [[_write_list(inputs), _write_list(outputs)] for inputs, outputs in self.blocks],
        }

    @classmethod
    def from_config(cls, config: Any) -> "ChannelMap":
        if not isinstance(config, dict) or "version" not in config:
            raise ValueError(f"the saved channel map is missing or damaged: got {reprlib.repr(config)}")
        if config["version"] != _CONFIG_VERSION:
            raise ValueError(
                f"the saved channel map has version {config['version']!r}, but this release reads version "
                f"{_CONFIG_VERSION}; upgrade blocksparse"
            )
        try:
            blocks = [[range(*c["range"]) if isinstance(c, dict) else c for c in block] for block in config["blocks"]]
            return cls(blocks, config["in_channels"], config["out_channels"])
        except (KeyError, TypeError) as problem:
            raise ValueError(f"the saved channel map is damaged: {problem!r}") from problem

    @cached_property
    def _key(self) -> tuple[int | bytes, ...]:
        return tuple(p if isinstance(p, int) else p.tobytes() for p in (*self._inputs, *self._outputs))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ChannelMap) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __len__(self) -> int:
        return len(self.input_counts)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"a ChannelMap is immutable; make a new one instead of setting {name!r}")

    def __reduce__(self) -> tuple[Any, ...]:
        return ChannelMap.from_config, (self.to_config(),)

    def __repr__(self) -> str:
        channels = f"{self.in_channels} -> {self.out_channels} channels"
        return f"ChannelMap({len(self)} blocks, {channels}, density {self.density:.3g})"


def _fan(side: Side, other: Side) -> Ints:
    return np.bincount(side.channels, np.repeat(other.counts, side.counts), side.size).astype(np.int64)


def _write_list(channels: tuple[int, ...]) -> list[int] | dict[str, list[int]]:
    if len(channels) > 3:
        step = channels[1] - channels[0]
        spaced = range(channels[0], channels[0] + step * len(channels), step)
        if channels == tuple(spaced):
            return {"range": [spaced.start, spaced.stop, step]}
    return list(channels)
