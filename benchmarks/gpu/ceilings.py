"""The most that this GPU moves and multiplies, measured on random data."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .device import Device


class Ceilings(NamedTuple):
    bytes_per_second: float  # read and written
    flops_per_second: float


def measure(device: Device, dtype: str) -> Ceilings:
    def seconds(work: Callable[[], Any]) -> float:
        work()
        return device.seconds(device.capture(work)[0])

    source, copy = (device.empty([device.copy_bytes // 4], "float32").normal_() for _ in range(2))
    size = device.matrix_size
    left, right, product = (device.empty([size, size], dtype).normal_() for _ in range(3))
    return Ceilings(
        2 * device.copy_bytes / seconds(lambda: copy.copy_(source)),
        2 * size**3 / seconds(lambda: torch.matmul(left, right, out=product)),
    )
