"""Memory formats: whether the channels lie first or last, in a tensor whose shape lists them first."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._prims_common import suggest_memory_format

from ..lut import Window


def stock_is_channels_last(
    images: torch.Tensor, weight: torch.Tensor, window: Window, groups: int, transposed: bool
) -> bool:
    """The format of the result of PyTorch's own convolution, on which a model's `view` may depend."""
    if all(suggest_memory_format(own) == torch.contiguous_format for own in (images, weight)):
        return False
    if images.dim() < 5 or images.device.type != "cpu":
        return True
    # Its "slow" kernels for volumes put the channels first. It has no public way to ask which would run.
    padding = (0, 0, 0) if transposed else window.dilated_size  # any that fits
    geometry = window.strides, padding, window.dilations, transposed, (0, 0, 0), groups
    return not torch._C._select_conv_backend(images, weight, None, *geometry).name.startswith("Slow")


def is_channels_last(images: torch.Tensor) -> bool:
    return bool(images.dim() > 2 and images.stride(1) == 1 and not images.is_contiguous())


def in_format(images: torch.Tensor, channels_last: bool) -> torch.Tensor:
    """Copies only what is not dense in that order already. PyTorch has no such format for sequences."""
    if not channels_last or images.dim() < 3:
        return images.contiguous()
    if images.dim() == 4:
        return images.contiguous(memory_format=torch.channels_last)
    return images.movedim(1, -1).contiguous().movedim(-1, 1)


def dense_strides(shape: Sequence[Any], channels_last: bool) -> tuple[Any, ...]:
    order = [0, *range(2, len(shape)), 1] if channels_last and len(shape) > 2 else range(len(shape))
    strides, step = [1] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * torch.sym_max(shape[axis], 1)
    return tuple(strides)
