"""What one convolution takes on the CPU with some map: estimated for a choice, and measured for a report."""

import statistics
import time

import numpy as np

from ..lut import ChannelMap, Plan, Window
from ..pruning._network import Convolution
from ..pruning._samples import BATCH
from . import CorePlan, PreparedWeights

_ROUNDS = 5


def _plan(convolution: Convolution, channel_map: ChannelMap) -> CorePlan:
    patches = convolution.patches
    window = Window(patches.size, patches.strides, patches.dilations, "same")
    image_size = tuple((np.array(convolution.output_size) * patches.strides).tolist())
    return CorePlan(Plan(channel_map, window.on(image_size)))


def cycles_with(convolution: Convolution, channel_map: ChannelMap) -> float:
    """By the cost model, since a timing would give another model in each run."""
    return _plan(convolution, channel_map)._estimated_cycles(BATCH * convolution.sums_shape[0])


def seconds_with(channel_map: ChannelMap, convolution: Convolution, batch: int) -> float:
    """On our kernels, with prepared weights, in float32."""
    plan, prepared, seconds = _plan(convolution, channel_map), PreparedWeights(), []
    images, weights, result = (
        np.ones(shape, np.float32) for shape in plan.shapes("fprop", batch * convolution.sums_shape[0], True)
    )
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        plan.run("fprop", images, weights, out=result, prepared=prepared)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def times_of(convolution: Convolution, channel_map: ChannelMap, batch: int) -> tuple[float, float]:
    """Dense, and with that map."""
    before = seconds_with(dense := convolution.kernel.own_map(), convolution, batch)
    return before, before if channel_map == dense else seconds_with(channel_map, convolution, batch)
