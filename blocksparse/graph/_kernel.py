"""A convolution's weights, seen by pairs of channels."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..lut import ChannelMap
from ..lut.integers import integer

Mask = NDArray[np.bool_]


class Kernel:
    """The weights of a dense or grouped convolution.

    Args:
        weights: `(*filter_size, inputs of a group, outputs)`.
        groups: How many equal groups the channels form.
        name: The layer's, for error messages.

    Attributes:
        channels: (inputs, outputs) of the whole layer.
        taps: The number of weights that join an input to an output.
    """

    def __init__(self, weights: ArrayLike, groups: int = 1, name: str = "") -> None:
        array, self.groups, self.name = np.asarray(weights), integer("groups", groups, 1), name
        if array.ndim < 2 or not array.size or array.shape[-1] % self.groups:
            raise ValueError(
                f"weights must be (*filter_size, inputs of a group, outputs) with the outputs in {self.groups} equal "
                f"groups, got shape {array.shape}"
            )
        *filter_size, group_inputs, outputs = array.shape
        self.taps: int = math.prod(filter_size)
        self.channels: tuple[int, int] = group_inputs * self.groups, outputs
        self._weights = array.reshape(self.taps, group_inputs, outputs)

    @property
    def dense_size(self) -> int:
        """The number of weights that it would have without groups."""
        return math.prod(self.channels) * self.taps

    def matrix(self) -> NDArray[Any]:
        """([tap][input of a group], outputs)."""
        return self._weights.reshape(-1, self.channels[1])

    def own_map(self) -> ChannelMap:
        return ChannelMap.grouped(*self.channels, self.groups)

    def nonzero_pairs(self) -> Mask:
        return self._spread(np.asarray((self._weights != 0).any(axis=0)))

    def energy(self) -> NDArray[np.float32]:
        """The sum of squares of each pair's filter, on a scale that neither overflows nor vanishes."""
        weights = self._weights.astype(np.float64)
        largest = np.abs(weights).max()
        if not np.isfinite(largest):
            raise ValueError(f"layer {self.name!r} cannot be pruned, since its kernel holds {largest}")
        return self._spread(np.square(weights / (largest or 1)).sum(axis=0).astype(np.float32))

    def within_groups(self, pairs: Mask) -> Mask:
        """From (inputs, outputs) to the last two axes of the weights."""
        groups = np.arange(self.groups)
        blocks = pairs.reshape(self.groups, self.channels[0] // self.groups, self.groups, -1)[groups, :, groups]
        return blocks.swapaxes(0, 1).reshape(-1, self.channels[1])

    def filters_of(self, inputs: NDArray[Any], outputs: NDArray[Any]) -> NDArray[Any]:
        """(pairs, taps), without the dense kernel, which is far larger than a layer of many groups."""
        group, place = np.divmod(inputs, self.channels[0] // self.groups)
        by_tap = self._weights[:, place, outputs]
        by_tap[:, group != outputs // (self.channels[1] // self.groups)] = 0
        return by_tap.T

    def _spread(self, by_group: NDArray[Any]) -> NDArray[Any]:
        """From (inputs of a group, outputs) to (inputs, outputs)."""
        whole, groups = np.zeros(self.channels, by_group.dtype), np.arange(self.groups)
        blocks = by_group.reshape(len(by_group), self.groups, -1).swapaxes(0, 1)
        whole.reshape(self.groups, len(by_group), self.groups, -1)[groups, :, groups] = blocks
        return whole
