"""2-D Winograd against the float64 answer, on each instruction set."""

import numpy as np
import pytest

from blocksparse.core import CorePlan
from blocksparse.lut import ChannelMap, Plan, Window
from tests.cases import PASSES, make_plan, random_epilogue
from tests.core.algorithms import LANES, acausal_padding, assert_accurate, check, forcing

pytestmark = forcing("winograd-2d")


def explained(plan, pass_name, batch=2, dtype="float32"):
    return plan.explain(pass_name, batch=batch, dtype=dtype, channels_last=True, threads=3)


def random_tiles(rng, channels, block):
    mask = rng.random(-(-channels // block)) < 0.6
    mask[0] = mask[:, 0] = True
    return ChannelMap.from_mask(mask, block, *channels)


@pytest.mark.parametrize("seed", range(24))
def test_random_layers(isa, seed):
    rng = np.random.default_rng(seed)
    channels, block = rng.integers(1, 70, 2), rng.choice([3, 15, 16, 17, 40], 2)
    channel_map = random_tiles(rng, channels, block) if seed % 4 else ChannelMap.banded(*channels, block)
    rank = 1 if seed % 5 == 0 else 2
    strides, dilations = (rng.integers(1, 3, rank), 1) if seed % 2 else (1, rng.integers(1, 4, rank))
    # Two taps are centred only if they are dilated.
    sizes = [3, 4, 5] if np.min(strides) == 2 else [2, 3, 3, 5] if np.min(dilations) > 1 else [3, 5]
    filter_size = rng.choice(sizes, rank)
    padding = acausal_padding(rng, Window(filter_size, strides, dilations))
    geometry = Window(filter_size, strides, dilations, padding).on(rng.integers(15, 400 if rank == 1 else 24, rank))
    plan, batch = CorePlan(Plan(channel_map, geometry)), int(rng.integers(1, 4))
    for pass_name in PASSES:
        # The parts of a strided forward pass add up in the result, which only float32 can hold.
        dtype = "float32" if seed % 2 and pass_name == "fprop" else ["float32", "float16", "bfloat16"][seed % 3]
        assert "2-D Winograd" in explained(plan, pass_name, batch, dtype)
        check(plan, pass_name, rng, dtype, batch, fused=seed % 4 < 2 and random_epilogue(rng))


@pytest.mark.parametrize("seed", range(8))
def test_folded_tiles(isa, seed):
    rng = np.random.default_rng(seed)
    half, tiles = LANES[isa] // 2, rng.integers(3, 12)
    # Neighbouring blocks never read the same sources, so each is half of a tile. Some read none.
    mask = np.triu(rng.random((tiles, tiles)) < 0.4) | np.eye(tiles, dtype=bool)
    mask[seed % tiles] = mask[:, seed % tiles] = False
    channel_map = ChannelMap.from_mask(mask, half)
    plan = CorePlan(make_plan(channel_map, (3, 3), rng.integers(4, 20, 2), "half", strides=1 + seed % 2))
    assert "folded" in explained(plan, "fprop")
    for pass_name in PASSES:
        check(plan, pass_name, rng, fused=True)


@pytest.mark.parametrize("size", [(1, 1), (1, 9), (2, 3), (3, 700)], ids=str)
def test_images_that_are_smaller_than_a_patch_or_longer_than_a_run_of_patches(isa, size):
    plan = CorePlan(make_plan(ChannelMap.grouped(20, 36, 2), (3, 3), size))
    for pass_name in PASSES:
        check(plan, pass_name, np.random.default_rng(0), fused=True)


@pytest.mark.parametrize(
    ("channels", "filter_size", "image_size", "batch"),
    [
        (8, 3, 16, 1),
        (32, 3, 56, 8),
        (64, 3, 14, 64),
        (64, 3, 16, 16),
        (512, 3, 14, 2),
        (1600, 3, 20, 1),
        (80, 5, 20, 4),
    ],
)
def test_the_error_on_long_sums(channels, filter_size, image_size, batch):
    rng = np.random.default_rng(0)
    plan = CorePlan(make_plan(ChannelMap.grouped(channels, 32, 1), (filter_size,) * 2, (image_size,) * 2))
    for pass_name in PASSES:
        assert "2-D Winograd" in explained(plan, pass_name, batch)
        assert_accurate(plan, pass_name, rng, batch)


@pytest.mark.parametrize("strides", [1, 2])
@pytest.mark.parametrize("pass_name", PASSES)
def test_results_repeat_bit_for_bit_on_any_number_of_threads(pass_name, strides):
    plan = CorePlan(make_plan(ChannelMap.random(96, 96, 16, 0.5), (3, 3), (28, 28), "half", strides=strides))
    assert "2-D Winograd" in explained(plan, pass_name, batch=3)
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, np.float32) for shape in plan.shapes(pass_name, 3, True)[:2]]
    assert len({plan.run(pass_name, *arrays, threads=count).tobytes() for count in (1, 2, 2, 7, 64)}) == 1


def test_a_nan_stays_in_its_sample_and_an_unconnected_one_reaches_nothing(isa):
    plan = CorePlan(make_plan(ChannelMap([([0, 2], [0, 1, 2])], in_channels=4), (3, 3), (7, 7)))
    image, weights, gradient = (np.ones(shape, np.float32) for shape in plan.shapes("fprop", 4, True))
    assert "2-D Winograd" in explained(plan, "fprop", batch=4)
    image[..., [1, 3]] = np.nan
    assert np.isfinite(plan.run("updat", image, gradient)).all()
    image[2, 6, 6, 0] = np.nan
    is_nan = np.isnan(plan.run("fprop", image, weights))
    assert is_nan[2, 5:, 5:].all()
    assert not is_nan[[0, 1, 3]].any()


@pytest.mark.parametrize(("dtype", "strides"), [("float64", 1), ("float16", 2), ("bfloat16", 2)])
def test_what_it_would_round_too_much_runs_directly(dtype, strides):
    plan = CorePlan(make_plan(ChannelMap.grouped(32, 32, 1), (3, 3), (14, 14), strides=strides))
    assert "2-D Winograd" not in explained(plan, "fprop", dtype=dtype)
    check(plan, "fprop", np.random.default_rng(0), dtype)
