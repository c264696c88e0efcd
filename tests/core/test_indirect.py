"""Indirect convolution against the float64 answer, on each instruction set."""

import numpy as np
import pytest

from blocksparse.core import CorePlan
from blocksparse.lut import ChannelMap, Plan
from tests.cases import PASSES, check_pass, make_plan, random_epilogue, random_geometry
from tests.core.algorithms import LANES, forcing, has_dot_products

pytestmark = forcing("indirect")


def explained(plan, pass_name, dtype="float32"):
    return plan.explain(pass_name, batch=2, dtype=dtype, channels_last=True, threads=2)


@pytest.mark.parametrize("seed", range(30))
def test_wide_tiles(isa, seed):
    rng = np.random.default_rng(seed)
    channels, block = rng.integers(1, 140, 2), rng.choice([3, 15, 16, 17, 40, 70], 2)
    mask = rng.random(-(-channels // block)) < 0.6
    mask.flat[0] = True
    channel_map = ChannelMap.from_mask(mask, block, *channels) if seed % 3 else ChannelMap.banded(*channels, block)
    plan, batch = CorePlan(Plan(channel_map, random_geometry(rng))), int(rng.integers(1, 6))
    for pass_name in PASSES:
        assert seed % 3 or "wide tiles" in explained(plan, pass_name)
        check_pass(plan, pass_name, rng, batch=batch, fused=seed % 2 and random_epilogue(rng), threads=3)


@pytest.mark.parametrize("seed", range(16))
def test_runs_of_feeds(isa, seed):
    rng = np.random.default_rng(seed)
    mask = rng.random((128 if seed == 1 else 5, 3)) < 0.5  # one has pixels of a whole page
    mask.flat[0], mask[:, 1] = True, mask[:, 1] & bool(seed % 4)
    channel_map = ChannelMap.from_mask(mask, (8, 64)) if seed % 8 < 6 else ChannelMap.grouped(3, 64, 1)
    one_tap = make_plan(channel_map, (1, 1), rng.integers(1, 15, 2), strides=1 + seed % 3 // 2)
    plan = CorePlan(one_tap if seed % 2 else Plan(channel_map, random_geometry(rng)))
    assert "of runs" in explained(plan, "fprop")
    check_pass(plan, "fprop", rng, batch=1 + seed % 3, fused=random_epilogue(rng), threads=3)
    if seed % 2 == 0:
        plan = CorePlan(Plan(channel_map.transposed(), random_geometry(rng)))
        assert "of runs" in explained(plan, "bprop")
        check_pass(plan, "bprop", rng, batch=2, fused=random_epilogue(rng), threads=3)


@pytest.mark.parametrize("seed", range(12))
def test_bfloat16_dot_products(seed):
    rng = np.random.default_rng(seed)
    channels, block = 2 * rng.integers(1, 70, 2), rng.choice([2, 16, 18, 40, 70], 2)
    mask = np.eye(*-(-channels // block), dtype=bool)
    plan = CorePlan(Plan(ChannelMap.from_mask(mask, block, *channels), random_geometry(rng)))
    for pass_name in PASSES:
        assert ("dot products" in explained(plan, pass_name, "bfloat16")) == has_dot_products()
        check_pass(
            plan,
            pass_name,
            rng,
            "bfloat16",
            int(rng.integers(1, 6)),
            fused=seed % 2 and random_epilogue(rng),
            threads=3,
        )


@pytest.mark.parametrize("blocks", [[([1, 2], range(20))], [([0, 1, 2], range(20))], [([0, 1], range(20))] * 2])
def test_sources_that_do_not_pair_up_get_no_dot_products(blocks):
    plan = CorePlan(make_plan(blocks, (3, 3), (5, 5)))
    assert "dot products" not in explained(plan, "fprop", "bfloat16")
    check_pass(plan, "fprop", np.random.default_rng(0), "bfloat16")


@pytest.mark.parametrize("seed", range(30))
def test_diagonal_tiles(isa, seed):
    rng = np.random.default_rng(seed)
    group = min(2 ** (seed % 5), LANES[isa])
    firsts = np.arange(0, rng.integers(16, 90), group)
    blocks = [(first + rng.permutation(group), first + rng.permutation(group)) for first in rng.permutation(firsts)]
    plan, dtype = CorePlan(Plan(blocks, random_geometry(rng))), ["float32", "float16", "bfloat16"][seed % 3]
    for pass_name in PASSES:
        assert "diagonal tiles" in explained(plan, pass_name, dtype)
        check_pass(
            plan, pass_name, rng, dtype, int(rng.integers(1, 6)), fused=seed % 2 and random_epilogue(rng), threads=3
        )


@pytest.mark.parametrize("seed", range(18))
def test_sliding_tiles(isa, seed):
    rng, rank, stride = np.random.default_rng(seed), seed // 6 + 1, seed % 2 + 1
    filter_size, image = (*rng.integers(1, 4, rank - 1), 3 + seed % 3 * 2), (*rng.integers(3, 6, rank - 1), 9 + seed)
    image = (2000,) if seed == 0 else image  # one row, which tasks must share
    padding = [rng.integers(0, 4, 2) for _ in image]
    plan = CorePlan(make_plan(ChannelMap.depthwise(16 + 3 * seed), filter_size, image, padding, strides=stride))
    for pass_name in ("fprop", "bprop")[: 3 - stride]:
        dtype = rng.choice(["float32", "float16", "bfloat16"])
        assert "sliding" in explained(plan, pass_name, dtype)
        check_pass(plan, pass_name, rng, dtype, 1 + seed % 2, fused=seed % 4 and random_epilogue(rng), threads=3)


@pytest.mark.parametrize("seed", range(12))
def test_joined_taps(isa, seed):
    rng, rank = np.random.default_rng(seed), seed % 3 + 1
    filter_size, image = rng.integers(2, 6, rank), rng.integers(5, 12, rank)
    padding, channel_map = rng.integers(0, 7, (rank, 2)), ChannelMap.grouped(seed + 1, 6 + 6 * seed, 1)
    plan = CorePlan(make_plan(channel_map, filter_size, image, padding, strides=1 + seed % 2))
    for pass_name in ("fprop", "updat"):
        assert "joined taps" in explained(plan, pass_name)
        for dtype in ("float32", "bfloat16"):
            check_pass(plan, pass_name, rng, dtype, fused=seed % 2 and random_epilogue(rng), threads=3)


@pytest.mark.parametrize("channel_map", [ChannelMap.grouped(72, 72, 18), ChannelMap.grouped(96, 144, 3)], ids=repr)
def test_results_repeat_bit_for_bit_on_any_number_of_threads(channel_map):
    plan, rng = CorePlan(make_plan(channel_map, (3, 3), (37, 41), strides=(1, 2))), np.random.default_rng(0)
    for pass_name in PASSES:
        assert "on 2 threads" in explained(plan, pass_name)
        arrays = [rng.standard_normal(shape, np.float32) for shape in plan.shapes(pass_name, 3, True)[:2]]
        assert len({plan.run(pass_name, *arrays, threads=count).tobytes() for count in (1, 2, 2, 7, 64)}) == 1


@pytest.mark.parametrize("blocks", [[([0, 2], range(20))], [([c], [c]) for c in range(20) if c != 1]])
def test_a_nan_in_an_input_that_is_in_no_block_reaches_nothing(isa, blocks):
    plan = CorePlan(make_plan(ChannelMap(blocks, 20, 20), (3, 3), (5, 5)))
    image, weights, gradient = (np.ones(shape, np.float32) for shape in plan.shapes("fprop", 2, True))
    image[..., 1] = np.nan
    assert "indirect" in explained(plan, "fprop")
    assert np.isfinite(plan.run("fprop", image, weights)).all()
    assert np.isfinite(plan.run("updat", image, gradient)).all()
