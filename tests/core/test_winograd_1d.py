"""1-D Winograd against the float64 answer, on each instruction set."""

import numpy as np
import pytest

from blocksparse.core import CorePlan
from blocksparse.lut import ChannelMap, Plan, Window
from tests.cases import PASSES, make_plan, random_epilogue, random_map
from tests.core.algorithms import acausal_padding, assert_accurate, check, forcing

pytestmark = forcing("winograd-1d")


def explained(plan, pass_name, batch=2, dtype="float32", channels_last=True):
    return plan.explain(pass_name, batch=batch, dtype=dtype, channels_last=channels_last, threads=2)


@pytest.mark.parametrize("seed", range(30))
def test_random_layers(isa, seed):
    rng = np.random.default_rng(seed)
    volume = seed % 4 == 0
    filter_size = (
        rng.choice([1, 3]),
        3 if volume else rng.choice([3, 3, 5]),
        rng.choice([1, 3]),
    )[not volume :]
    image_size = (rng.integers(3, 5), rng.integers(7, 34), rng.integers(6, 20))[not volume :]
    dilations = (1, 1, rng.integers(1, 3))[not volume :]
    window = Window(filter_size, 1, dilations, acausal_padding(rng, Window(filter_size, 1, dilations)))
    plan = CorePlan(Plan(random_map(rng), window.on(image_size)))
    dtype, batch = ["float32", "float16", "bfloat16"][seed % 3], int(rng.integers(1, 4))
    for pass_name in PASSES:
        for channels_last in (True, False):
            fused = seed % 2 and random_epilogue(rng)
            assert "1-D Winograd" in check(plan, pass_name, rng, dtype, batch, channels_last, fused=fused)


@pytest.mark.parametrize(
    ("size", "filter_size", "image_size", "channels"),
    [
        ("F(4, 3)", (3, 31), (4, 512), 64),
        ("F(7, 3)", (3, 7), (7, 512), 16),
        ("F(8, 3)", (3, 3), (8, 512), 14),
        ("F(5, 5)", (5, 11), (5, 512), 16),
    ],
)
def test_the_error_on_long_sums(size, filter_size, image_size, channels):
    rng = np.random.default_rng(0)
    plan = CorePlan(make_plan(ChannelMap.grouped(channels, 32, 1), filter_size, image_size))
    assert size in explained(plan, "fprop")
    for pass_name in PASSES:
        assert_accurate(plan, pass_name, rng, batch=2)


@pytest.mark.parametrize("pass_name", PASSES)
def test_results_repeat_bit_for_bit_on_any_number_of_threads(pass_name):
    plan = CorePlan(make_plan(ChannelMap.random(128, 128, 16, 0.5), (3, 3), (28, 28)))
    assert "Winograd" in explained(plan, pass_name, batch=4)
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, np.float32) for shape in plan.shapes(pass_name, 4, True)[:2]]
    assert len({plan.run(pass_name, *arrays, threads=count).tobytes() for count in (1, 2, 2, 7, 64)}) == 1


def test_a_nan_stays_in_its_sample_and_an_unconnected_one_reaches_nothing(isa):
    plan = CorePlan(make_plan(ChannelMap([([0, 2], [0, 1, 2])], in_channels=4), (3, 3), (7, 7)))
    image, weights, gradient = (np.ones(shape, np.float32) for shape in plan.shapes("fprop", 4, True))
    image[..., [1, 3]] = np.nan
    assert np.isfinite(plan.run("updat", image, gradient)).all()
    image[2, 6, 6, 0] = np.nan
    is_nan = np.isnan(plan.run("fprop", image, weights))
    assert is_nan[2, 5:, 5:].all()
    assert not is_nan[[0, 1, 3]].any()


def test_float64_is_never_transformed():
    assert "Winograd" not in explained(CorePlan(make_plan([([0], [0])], (3, 3), (14, 14))), "fprop", dtype="float64")
