"""Between a layer's flat kernel and Keras's dense layout, `(*kernel_size, inputs, outputs)`."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from keras import ops
from numpy.typing import NDArray

from ...lut import ChannelMap
from ...lut.integers import Ints
from ...lut.limits import MAX_WEIGHTS


class Blocks(NamedTuple):
    """All that gives each weight of a flat kernel its place."""

    channel_map: ChannelMap
    kernel_size: tuple[int, ...]

    @classmethod
    def of(cls, channel_map: ChannelMap, kernel_size: Any) -> "Blocks":
        sizes = tuple(np.atleast_1d(kernel_size).tolist())
        return cls(channel_map, sizes[:1] if len(set(sizes)) == 1 else sizes)  # 3 and (3, 3) are the same

    @property
    def sizes(self) -> tuple[Any, ...]:
        """What a move of the blocks leaves as it is."""
        own = self.channel_map
        return own.in_channels, own.out_channels, own.pair_count, self.kernel_size


class KernelLayout:
    def __init__(self, channel_map: ChannelMap, kernel_size: tuple[int, ...]) -> None:
        self.channel_map, self.blocks = channel_map, Blocks.of(channel_map, kernel_size)
        self.taps = math.prod(kernel_size)
        self.size = channel_map.pair_count * self.taps
        self.dense_shape = (*kernel_size, channel_map.in_channels, channel_map.out_channels)
        if self.size > MAX_WEIGHTS:
            raise ValueError(
                f"the map's {channel_map.pair_count} pairs with kernel_size {kernel_size} make {self.size} weights, "
                f"and the limit is {MAX_WEIGHTS}"
            )

    @property
    def repeats_pairs(self) -> bool:
        """Whether several blocks hold the same (input, output) pair."""
        return bool(self._holders.max() > 1)

    def to_dense(self, flat: Any) -> Any:
        """Zero outside the blocks, and the sum where blocks hold the same pair."""
        by_pair = ops.reshape(flat, [-1, self.taps])
        by_cell = ops.segment_sum(by_pair, self._cells, math.prod(self.dense_shape[-2:]))
        return ops.reshape(ops.transpose(by_cell), self.dense_shape)

    def to_flat(self, dense: Any) -> Any:
        """Drops what lies outside the blocks, and shares a pair equally among the blocks that hold it."""
        return self._shared(ops.transpose(ops.take(ops.reshape(dense, [self.taps, -1]), self._cells, axis=1)))

    def product_to_flat(self, left: Any, right: Any) -> Any:
        """`to_flat(left @ right)`, without the dense kernel, which can be far larger than the layer."""
        inputs, outputs = self.channel_map.pair_channels()
        by_input = ops.transpose(ops.reshape(left, [self.taps, *left.shape[-2:]]), [1, 0, 2])
        # On PyTorch, `take` has an ONNX export only for the rows of a matrix.
        rows = ops.take(ops.reshape(by_input, [self.channel_map.in_channels, -1]), inputs, axis=0)
        by_pair = ops.reshape(rows, [len(inputs), self.taps, -1])
        return self._shared(ops.sum(by_pair * ops.take(ops.transpose(right), outputs, axis=0)[:, None], -1))

    def pairs_outside(self, dense: NDArray[Any]) -> Ints:
        """The (input, output) pairs that are in no block, yet not zero in `dense`."""
        used = (dense != 0).reshape(self.taps, -1).any(axis=0)
        used[self._cells] = False
        return np.argwhere(used.reshape(self.dense_shape[-2:]))

    def _shared(self, by_pair: Any) -> Any:
        if self.repeats_pairs:
            by_pair = by_pair / ops.convert_to_tensor(self._holders[:, None].astype(float), by_pair.dtype)
        return ops.reshape(by_pair, [-1])

    @cached_property
    def _cells(self) -> Ints:
        """Each pair's place in the dense inputs × outputs matrix."""
        inputs, outputs = self.channel_map.pair_channels()
        return inputs.astype(np.int64) * self.channel_map.out_channels + outputs

    @cached_property
    def _holders(self) -> Ints:
        """For each pair, how many blocks hold it."""
        _, cell, counts = np.unique(self._cells, return_inverse=True, return_counts=True)
        return counts[cell]
