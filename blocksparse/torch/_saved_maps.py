"""A channel map in a `state_dict`. It is a tensor, so that `weights_only` and safetensors take it.

Version 2 is int32: the version, the weight's `groups`, the rank, the kernel's size, the numbers of inputs, outputs and
blocks, each block's count of inputs, each one's count of outputs, and then all their inputs and all their outputs.
Version 1 has no `groups`, and goes with a flat weight: block after block, where blocks that overlap add up.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..lut import ChannelMap

_VERSION = 2


class SavedMap(NamedTuple):
    channel_map: ChannelMap
    kernel_size: tuple[int, ...]
    groups: int | None  # None if the weight is flat


def write(channel_map: ChannelMap, kernel_size: tuple[int, ...], groups: int) -> torch.Tensor:
    return torch.from_numpy(words_of(channel_map, kernel_size, groups))


def words_of(channel_map: ChannelMap, kernel_size: tuple[int, ...], groups: int) -> NDArray[np.int32]:
    inputs, outputs = channel_map._inputs, channel_map._outputs
    head = [_VERSION, groups, len(kernel_size), *kernel_size, inputs.size, outputs.size, len(channel_map)]
    parts = head, inputs.counts, outputs.counts, inputs.channels, outputs.channels
    return np.concatenate(parts, dtype=np.int32)


def read(saved: torch.Tensor) -> SavedMap:
    if not isinstance(saved, torch.Tensor) or saved.dtype != torch.int32 or saved.dim() != 1 or len(saved) < 3:
        raise ValueError("the saved channel map is damaged: it must stay a vector of int32, so never convert its dtype")
    return read_words(saved.cpu().numpy())


def read_words(saved: NDArray[np.int32]) -> SavedMap:
    words = saved.astype(np.int64)
    if words[0] not in (1, _VERSION):
        raise ValueError(f"the saved channel map has version {words[0]}, but this release reads {_VERSION}; upgrade")
    groups, words = (None, words[1:]) if words[0] == 1 else (int(words[1]), words[2:])
    try:
        kernel_size, (in_channels, out_channels, count), rest = np.split(words[1:], [words[0], words[0] + 3])
        counts, channels = np.split(rest, [2 * count])
        if counts.sum() != len(channels):
            raise ValueError(f"it lists {len(channels)} of {counts.sum()} channels")
        lists = np.split(channels, np.cumsum(counts)[:-1])
        blocks = list(zip(lists[:count], lists[count:], strict=True))
        return SavedMap(ChannelMap(blocks, in_channels, out_channels), tuple(kernel_size.tolist()), groups)
    except ValueError as problem:
        raise ValueError(f"the saved channel map is damaged: {problem}") from problem
