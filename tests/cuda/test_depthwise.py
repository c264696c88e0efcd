"""The depthwise kernels against the float64 answer."""

import numpy as np
import pytest

from blocksparse import core
from blocksparse.lut import ChannelMap, Plan
from tests.cases import PASSES, make_plan, random_epilogue, random_geometry
from tests.cuda.adapter import GpuPlan

pytestmark = pytest.mark.usefixtures("few_multiprocessors")
DTYPES = ("float16", "bfloat16", "float32")


@pytest.fixture(autouse=True)
def unforced_afterwards():
    yield
    core.force_cuda_kernel(None)


def check_candidates(plan, pass_name, rng, dtype, batch, ranks=range(4), fused=True):
    """Returns how many there were."""
    count = 0
    for rank in ranks:
        core.force_cuda_kernel(f"depthwise:{rank}")
        try:
            plan.choice(pass_name, dtype, batch)
        except core.UnavailableError:
            break
        plan.check(pass_name, rng, dtype, batch, fused=fused)
        count += 1
    return count


@pytest.mark.parametrize(
    "seed", [*range(18), *(pytest.param(seed, marks=pytest.mark.large) for seed in range(18, 400))]
)
def test_random_layers_whose_blocks_come_in_any_order(seed):
    rng, runs = np.random.default_rng(seed), 0
    while runs < len(PASSES):
        channels = rng.permutation(8 * int(rng.integers(1, 12)))
        plan = GpuPlan(Plan(ChannelMap([([c], [c]) for c in channels]), random_geometry(rng)))
        for pass_name in PASSES:
            batch = int(rng.integers(1, 4))
            runs += check_candidates(plan, pass_name, rng, DTYPES[seed % 3], batch, [0], random_epilogue(rng))


# Between them they have every height of a stack, both sides of a group, slabs that are not full, segments and phases.
LAYERS = {
    "3x3": make_plan(ChannelMap.depthwise(152), (3, 3), (15, 5)),
    "5x5": make_plan(ChannelMap.depthwise(40), (5, 5), (8, 9)),
    "7x7": make_plan(ChannelMap.depthwise(16), (7, 7), (9, 8)),
    "strided": make_plan(ChannelMap.depthwise(24), (3, 3), (17, 6), strides=2),
    "dilated": make_plan(ChannelMap.depthwise(8), (3, 2), (17, 6), dilations=(2, 3)),
    "causal": make_plan(ChannelMap.depthwise(400), (4,), (30,), "causal"),
    "volume": make_plan(ChannelMap.depthwise(8), (2, 3, 2), (3, 7, 5)),
    "pointwise": make_plan(ChannelMap.depthwise(8), (1, 1), (5, 3)),
}


@pytest.mark.parametrize("pass_name", PASSES)
@pytest.mark.parametrize("name", LAYERS)
def test_every_candidate(name, pass_name):
    dtype = DTYPES[list(LAYERS).index(name) % 3]
    assert check_candidates(GpuPlan(LAYERS[name]), pass_name, np.random.default_rng(0), dtype, batch=2) > 0


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("pass_name", PASSES)
def test_the_cost_model_sends_a_depthwise_layer_here(pass_name, dtype):
    plan = core.CorePlan(make_plan(ChannelMap.depthwise(96), (3, 3), (56, 56)))
    assert plan.explain_cuda(pass_name, batch=32, dtype=dtype).kernel == "depthwise"


@pytest.mark.parametrize(
    "blocks",
    [
        [([c], [7 - c]) for c in range(8)],
        [([c % 7], [c % 7]) for c in range(8)],
        [([0, 1], [0, 1]), *(([c], [c]) for c in range(4, 8))],
    ],
)
def test_other_maps_with_as_many_pairs_are_refused(blocks):
    core.force_cuda_kernel("depthwise")
    with pytest.raises(core.UnavailableError, match="each channel must feed itself"):
        GpuPlan(make_plan(ChannelMap(blocks, 8, 8), (3,), (9,))).choice("fprop", "float16", batch=1)
