"""What one convolution takes on the CPU with some map: estimated for a choice, and measured for a report."""

import statistics
import time
from collections.abc import Sequence

import numpy as np

from ..lut import ChannelMap, Plan, Window
from ._plan import CorePlan, PreparedWeights

_ROUNDS = 5


def _plan(channel_map: ChannelMap, window: Window, output_size: Sequence[int]) -> CorePlan:
    padded = Window(window.filter_size, window.strides, window.dilations, "same")
    return CorePlan(Plan(channel_map, padded.on(np.multiply(output_size, window.strides).tolist())))


def cycles(channel_map: ChannelMap, window: Window, output_size: Sequence[int], batch: int) -> float:
    """By the cost model, since a timing would give another model in each run."""
    return _plan(channel_map, window, output_size)._estimated_cycles(batch)


def seconds(channel_map: ChannelMap, window: Window, output_size: Sequence[int], batch: int) -> float:
    """On our kernels, with prepared weights, in float32."""
    plan, prepared, times = _plan(channel_map, window, output_size), PreparedWeights(), []
    images, weights, result = (np.ones(shape, np.float32) for shape in plan.shapes("fprop", batch, True))
    weights[::2] = -1  # a filter of one sign would get plain sums
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        plan.run("fprop", images, weights, out=result, prepared=prepared)
        times.append(time.perf_counter() - start)
    return statistics.median(times)
