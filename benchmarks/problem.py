"""What every contender is given and must hand back, in one framework-free form."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .layers import Layer

Array = NDArray[Any]

# A step is the forward pass and both gradients.
PASS_COUNTS = {"forward": 1, "step": 3}


@dataclass(frozen=True)
class Problem:
    """A layer with random data, the same in every process.

    The arrays are float32 and channels last; a contender converts them before it is timed.
    """

    layer: Layer
    batch: int = 8
    dtype: str = "float32"
    channels_first: bool = False

    @cached_property
    def x(self) -> Array:
        return _random(1, self.batch, *self.layer.image_size, self.layer.channel_map.in_channels)

    @cached_property
    def dy(self) -> Array:
        return _random(2, self.batch, *self.layer.output_size, self.layer.channel_map.out_channels)

    @cached_property
    def kernel(self) -> Array:
        """`(*filter_size, inputs, outputs)`, also for a transposed layer, and zero outside the blocks."""
        size, linked = self.layer.filter_size, self.layer.links > 0
        kernel = np.zeros((*size, *linked.shape), np.float32)
        kernel[..., linked] = _random(3, *size, int(linked.sum())) / math.sqrt(math.prod(size) * linked.sum(0).mean())
        return kernel

    def inside_blocks(self, kernel: Array) -> Array:
        """The entries of a kernel, or its gradient, that belong to the layer."""
        return kernel[..., self.layer.links > 0]


class Call(NamedTuple):
    """One contender's pass, ready to repeat.

    `run` is what is timed. `read` turns its result into `[y]` or `[y, dx, dkernel inside the blocks]`, laid out like
    the problem's arrays.
    """

    run: Callable[[], Any]
    read: Callable[[Any], list[Array]]


def _random(seed: int, *shape: int) -> Array:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)
