"""A channel map in a `state_dict`. It is a tensor, so that `weights_only` and safetensors take it.

Version 1 is int32: the version, the rank, the kernel's size, the numbers of inputs, outputs and blocks, each block's
count of inputs, each one's count of outputs, and then all their inputs and all their outputs.
"""

import numpy as np
import torch

from ..lut import ChannelMap

_VERSION = 1


def write(channel_map: ChannelMap, kernel_size: tuple[int, ...]) -> torch.Tensor:
    inputs, outputs = channel_map._inputs, channel_map._outputs
    head = [_VERSION, len(kernel_size), *kernel_size, inputs.size, outputs.size, len(channel_map)]
    parts = head, inputs.counts, outputs.counts, inputs.channels, outputs.channels
    return torch.from_numpy(np.concatenate(parts, dtype=np.int32))


def read(saved: torch.Tensor) -> tuple[ChannelMap, tuple[int, ...]]:
    if not isinstance(saved, torch.Tensor) or saved.dtype != torch.int32 or saved.dim() != 1 or len(saved) < 2:
        raise ValueError("the saved channel map is damaged: it must stay a vector of int32, so never convert its dtype")
    words = saved.cpu().numpy().astype(np.int64)
    if words[0] != _VERSION:
        raise ValueError(f"the saved channel map has version {words[0]}, but this release reads {_VERSION}; upgrade")
    try:
        kernel_size, (in_channels, out_channels, count), rest = np.split(words[2:], [words[1], words[1] + 3])
        counts, channels = np.split(rest, [2 * count])
        if counts.sum() != len(channels):
            raise ValueError(f"it lists {len(channels)} of {counts.sum()} channels")
        lists = np.split(channels, np.cumsum(counts)[:-1])
        blocks = list(zip(lists[:count], lists[count:], strict=True))
        return ChannelMap(blocks, in_channels, out_channels), tuple(kernel_size.tolist())
    except ValueError as problem:
        raise ValueError(f"the saved channel map is damaged: {problem}") from problem
