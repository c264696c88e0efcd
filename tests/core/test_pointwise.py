"""Pointwise convolution against the float64 answer. Only AVX2 has it, and elsewhere another algorithm stands in."""

import numpy as np
import pytest

from blocksparse.core import CorePlan, PreparedWeights
from blocksparse.lut import ChannelMap
from tests.cases import make_plan, pruned_map, random_epilogue
from tests.core.algorithms import check, forcing

pytestmark = forcing("pointwise")


def scattered_map(rng, inputs, outputs):
    """Blocks of any width that overlap, in no order, and leave some channels out."""
    sizes = rng.integers(1, [inputs + 1, min(outputs, 20) + 1], (rng.integers(1, 12), 2))
    return ChannelMap([(rng.permutation(inputs)[:i], rng.permutation(outputs)[:o]) for i, o in sizes], inputs, outputs)


@pytest.mark.parametrize("seed", range(40))
def test_any_map_and_image(isa, seed):
    rng, rank = np.random.default_rng(seed), seed % 3 + 1
    channel_map = [
        lambda: pruned_map(rng),
        lambda: scattered_map(rng, *rng.integers(1, 60, 2)),
        lambda: scattered_map(rng, rng.integers(257, 800), rng.integers(1, 40)),
        lambda: ChannelMap.random(264, 520, (1, 4), 0.1, seed),
    ][seed % 4]()
    strides, padding = 1 + seed % 5 // 3, rng.integers(0, 2 if seed % 7 < 3 else 1, (rank, 2))
    plan = CorePlan(
        make_plan(channel_map, (1,) * rank, rng.integers(2, 4 + 30 // rank**2, rank), padding, strides=strides)
    )
    for name in ("fprop", "bprop")[: 3 - strides]:
        text = check(plan, name, rng, batch=1 + seed % 3, fused=seed % 6 and random_epilogue(rng))
        assert ("by pointwise" in text) == (isa == "avx2")


@pytest.mark.parametrize("size", [7, 23])
def test_results_repeat_bit_for_bit_on_any_threads_and_one_packing(isa, size):
    plan, rng = (
        CorePlan(make_plan(ChannelMap.random(600, 256, (1, 4), 0.5), (1, 1), (size, size))),
        np.random.default_rng(0),
    )
    arrays, prepared = (
        [rng.standard_normal(shape, np.float32) for shape in plan.shapes("fprop", 1, True)[:2]],
        PreparedWeights(),
    )
    results = {plan.run("fprop", *arrays, threads=count, prepared=prepared).tobytes() for count in (1, 2, 7, 64)}
    assert results == {plan.run("fprop", *arrays, threads=3).tobytes()} and prepared.packings == 1


def test_a_nan_reaches_only_the_results_that_read_it(isa):
    plan = CorePlan(make_plan(ChannelMap([([0, 2], [1, 4, 6]), ([1, 2], [0, 5])], 4, 7), (1, 1), (5, 5)))
    image, weights, _ = (np.ones(shape, np.float32) for shape in plan.shapes("fprop", 1, True))
    image[..., 3] = image[0, 4, 4, 1] = np.nan
    assert np.argwhere(np.isnan(plan.run("fprop", image, weights))).tolist() == [[0, 4, 4, 0], [0, 4, 4, 5]]
