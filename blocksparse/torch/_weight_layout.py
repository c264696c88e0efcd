"""Where the blocks lie in a weight of PyTorch's shape, `(outputs, inputs of a group, *kernel_size)`."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..core._c_api import LINE_BYTES
from ..lut import ChannelMap

_MOST_STRIDES = 8

# A CUDA graph replays the addresses that it captured, and nothing tells when it is gone.
_captured: dict[int, Any] = {}


class Indices(NamedTuple):
    """The first two index the weight, in the order of the core's flat filter."""

    rows: Tensor
    columns: Tensor
    outside: Tensor  # true outside the blocks; it broadcasts over the taps


class Lines(NamedTuple):
    """The cache lines that hold the blocks' weights, as `bs_scattered` lists them."""

    numbers: NDArray[np.uint32]
    address: int  # of `numbers`
    array_bytes: int


def fits_groups(channel_map: ChannelMap, groups: int) -> bool:
    """Whether each block lies within one of so many equal groups."""
    if groups < 1 or channel_map.in_channels % groups or channel_map.out_channels % groups:
        return False
    if groups == 1:
        return True
    inputs, outputs = channel_map.pair_channels()
    return np.array_equal(inputs * groups // channel_map.in_channels, outputs * groups // channel_map.out_channels)


def natural_groups(channel_map: ChannelMap) -> int:
    """The `groups` of the stock convolution that has exactly these blocks, or else 1."""
    channels, groups = (channel_map.in_channels, channel_map.out_channels), len(channel_map)
    is_grouped = not any(count % groups for count in channels) and channel_map == ChannelMap.grouped(*channels, groups)
    return groups if is_grouped else 1


def from_flat(flat: Tensor, kernel_map: ChannelMap, kernel_size: tuple[int, ...], groups: int) -> Tensor:
    """The weight that computes what a flat filter does, in which blocks that overlap add up."""
    width = kernel_map.in_channels // groups
    inputs, outputs = (torch.as_tensor(side, device=flat.device) for side in kernel_map.pair_channels())
    weight = flat.new_zeros(kernel_map.out_channels, width, *kernel_size)
    return weight.index_put((outputs, inputs % width), flat.reshape(-1, *kernel_size), accumulate=True)


class WeightLayout:
    """
    Attributes:
        disjoint_map: The map's pairs, each in one block alone, since the weight has one filter for a pair.
        has_outside: Whether the weight has elements outside the blocks.
        is_flat_filter: Whether a contiguous weight is the core's flat filter as it is.
    """

    def __init__(self, kernel_map: ChannelMap, kernel_size: tuple[int, ...], groups: int) -> None:
        if not fits_groups(kernel_map, groups):
            raise ValueError(f"the blocks of {kernel_map} do not lie within {groups} equal groups; use groups=1")
        self.shape = kernel_map.out_channels, kernel_map.in_channels // groups, *kernel_size
        self.disjoint_map = kernel_map
        rows, columns = self._places()
        self._outside = np.ones(self.shape[:2], bool)
        self._outside[rows, columns] = False
        if np.count_nonzero(~self._outside) < kernel_map.pair_count:
            self.disjoint_map = self._without_overlaps(groups)
            rows, columns = self._places()
        self.has_outside = bool(self._outside.any())
        self.is_flat_filter = not self.has_outside and bool((np.diff(rows * self.shape[1] + columns) == 1).all())
        self._indices: dict[torch.device, Indices] = {}
        self._lines: dict[Any, Lines] = {}

    def indices_on(self, device: torch.device) -> Indices:
        """The first call for a GPU waits for a copy, so a module makes it as its weight arrives there."""
        is_capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        if (indices := self._indices.get(device)) is None:
            if is_capturing:
                raise RuntimeError("run a block-sparse convolution once on this GPU before capturing it in a graph")
            outside = self._outside.reshape(*self.shape[:2], *[1] * (len(self.shape) - 2))
            with torch.inference_mode(False):
                indices = Indices(*(torch.from_numpy(own).to(device) for own in (*self._places(), outside)))
            indices = self._indices.setdefault(device, indices)
        if is_capturing:
            _captured[id(indices)] = indices
        elif device.type == "cuda":
            for own in indices:
                own.record_stream(torch.cuda.current_stream(device))
        return indices

    def gather(self, weight: Tensor) -> Tensor:
        """The core's flat filter, from a weight of any strides."""
        if self.is_flat_filter:
            return weight.detach().contiguous()
        rows, columns, _ = self.indices_on(weight.device)
        return weight.detach()[rows, columns].contiguous()

    def scatter(self, flat: Tensor) -> Tensor:
        rows, columns, _ = self.indices_on(flat.device)
        weight = flat.new_zeros(self.shape)
        weight[rows, columns] = flat.view(-1, *self.shape[2:])
        return weight

    def lines_of(self, weight: Tensor) -> Lines:
        """For any weight of these strides and this size of element."""
        key = strides, size = weight.stride(), weight.element_size()
        if (lines := self._lines.get(key)) is None:
            array_bytes = size * (1 + int(np.dot(np.subtract(self.shape, 1), strides)))
            rows, columns = np.nonzero(~self._outside)
            starts, is_used = rows * strides[0] + columns * strides[1], np.zeros(array_bytes // LINE_BYTES + 1, bool)
            for tap in np.ndindex(self.shape[2:]):
                is_used[(starts + int(np.dot(tap, strides[2:]))) * size // LINE_BYTES] = True
            numbers = np.flatnonzero(is_used).astype(np.uint32)
            if len(self._lines) >= _MOST_STRIDES:
                self._lines.clear()
            lines = self._lines[key] = Lines(numbers, numbers.ctypes.data, array_bytes)
        return lines

    def _places(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        inputs, outputs = self.disjoint_map.pair_channels()
        return outputs, inputs % self.shape[1]

    def _without_overlaps(self, groups: int) -> ChannelMap:
        """Outputs that read the same inputs share a block."""
        (outputs, width), blocks = self.shape[:2], []
        for group, outside in enumerate(np.split(self._outside, groups)):
            if not outside.all():
                own = ChannelMap.from_kernel(~outside.T[None]).blocks
                blocks += [(np.add(ins, group * width), np.add(outs, group * len(outside))) for ins, outs in own]
        return ChannelMap(blocks, width * groups, outputs)
