"""A layer's random data on the device, and the float64 answer to hold contenders to."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from ..answer import TOLERANCES, WrongResultError
from ..layers import Layer
from ..problem import Problem
from .device import Device, Tensor
from .faults import first_wrong_element
from .work import ELEMENT_BYTES

_MOST_SETS = 32


class Images(NamedTuple):
    x: Tensor
    dy: Tensor


class Case:
    """Images are channels last. There are enough sets of them that none is still in cache when its turn comes again."""

    def __init__(self, device: Device, layer: Layer, batch: int, dtype: str) -> None:
        self.device, self.layer, self.batch, self.dtype = device, layer, batch, dtype
        # It gives the weights. Large images are quicker to draw on the device.
        self.problem = Problem(layer, 1, dtype)
        x = (batch, *layer.image_size, layer.channel_map.in_channels)
        dy = (batch, *layer.output_size, layer.channel_map.out_channels)
        count = min(1 + math.ceil(2 * device.cache_bytes / (math.prod(x) * ELEMENT_BYTES)), _MOST_SETS)
        self.sets = [Images(*(device.empty(shape, dtype).normal_() for shape in (x, dy))) for _ in range(count)]
        self.answer = self._solve(self.sets[-1])

    def check(self, results: Mapping[str, Tensor]) -> float:
        """Takes the last set's results. Returns the worst error as a share of the largest element, or raises."""
        errors = []
        for name, result in results.items():
            wanted, limit = self.answer[name], TOLERANCES[self.dtype]
            if result.shape != wanted.shape:
                raise WrongResultError(f"{name} has shape {tuple(result.shape)}, not {tuple(wanted.shape)}")
            largest = wanted.abs().max()
            if wrong := first_wrong_element(result, wanted, limit * largest):
                raise WrongResultError(f"{name} has {wrong}")
            errors.append(float((result.to(wanted) - wanted).abs().max() / largest))
        return max(errors)

    def _solve(self, images: Images) -> dict[str, Tensor]:
        x, dy = images.x.double(), images.dy.double()
        kernel = torch.from_numpy(self.problem.kernel).to(x)
        if self.layer.transposed:
            dx, y, dkernel = _passes(self.layer, dy, kernel.mT, x)
            dkernel = dkernel.mT
        else:
            y, dx, dkernel = _passes(self.layer, x, kernel, dy)
        return {"y": y, "dx": dx, "dkernel": dkernel[..., torch.from_numpy(self.layer.links > 0).to(x.device)]}


def _passes(layer: Layer, x: Tensor, kernel: Tensor, dy: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One matrix product for each tap and pass, so that the answer owes nothing to cuDNN."""
    padded = torch.nn.functional.pad(x, [0, 0, *(side for axis in reversed(layer.padding) for side in axis)])
    y, dpadded, dkernel = torch.zeros_like(dy), torch.zeros_like(padded), torch.zeros_like(kernel)
    for tap in np.ndindex(layer.filter_size):
        window = [
            slice(index * layer.dilation, index * layer.dilation + (count - 1) * layer.stride + 1, layer.stride)
            for index, count in zip(tap, dy.shape[1:-1], strict=True)
        ]
        pixels = padded[:, *window].contiguous()
        y += pixels @ kernel[tap]
        dpadded[:, *window] += dy @ kernel[tap].mT
        dkernel[tap] = pixels.flatten(0, -2).mT @ dy.flatten(0, -2)
    inside = [slice(before, before + size) for (before, _), size in zip(layer.padding, x.shape[1:-1], strict=True)]
    return y, dpadded[:, *inside], dkernel
