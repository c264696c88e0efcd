"""How far a NaN spreads on a GPU: to all that depends on it, and no further than in the dense layer with zeros."""

import numpy as np
import pytest

from blocksparse.core import UnavailableError
from blocksparse.lut import ChannelMap, Plan
from tests.cases import PASSES, make_plan
from tests.cuda.adapter import GpuPlan, on_kernels
from tests.oracle import answer

WINDOWS = [
    {"filter_size": (3, 3), "image_size": (9, 10)},
    {"filter_size": (1, 1), "image_size": (5, 7)},
    {"filter_size": (2, 5), "image_size": (9, 11), "strides": 2},
    {"filter_size": (3,), "image_size": (40,), "dilations": 3},
]


def reached(plan, pass_name, source, operand):
    """The results that have a term with one of the source's NaNs."""
    return answer(plan, pass_name, np.isnan(source), np.ones_like(operand)) > 0


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("pass_name", PASSES[:2])
@on_kernels("fma", "mma8", "mma32-sorted", "persistent", "depthwise")
def test_a_nan_stays_within_the_window(kernel, pass_name, window):
    rng = np.random.default_rng(0)
    channel_map = ChannelMap.depthwise(24) if kernel == "depthwise" else ChannelMap.random(24, 40, 4, 0.3, seed=0)
    plan = make_plan(channel_map, **window)
    dense = Plan(ChannelMap.grouped(channel_map.in_channels, channel_map.out_channels, 1), plan.geometry)
    source, weights = (
        rng.standard_normal(shape).astype(np.float16) for shape in GpuPlan(plan).shapes(pass_name, 3)[:2]
    )
    source[1].flat[rng.choice(source[1].size, 2)] = np.nan
    try:
        got = np.isnan(GpuPlan(plan).run(pass_name, source, weights))
    except UnavailableError:
        assert kernel == "depthwise" and window is not WINDOWS[0]  # it takes few shapes of filter
        return
    assert (reached(plan, pass_name, source, weights) <= got).all()
    assert (got <= reached(dense, pass_name, source, np.ones(dense.weight_count))).all()
