"""Odd input, on each instruction set."""

import numpy as np
import pytest

from blocksparse.core import CorePlan
from blocksparse.lut import ChannelMap, Plan, Window
from tests.cases import PASSES, check_pass, make_plan
from tests.oracle import answer


def dense(inputs, outputs):
    return ChannelMap.grouped(inputs, outputs, 1)


ODD_LAYERS = {
    "70,000 inputs": lambda: make_plan(dense(70_000, 2), 1, 3),
    "70,000 outputs": lambda: make_plan(dense(2, 70_000), 1, 3),
    "70,000 blocks on one output": lambda: make_plan([([c], [0]) for c in range(70_000)], 1, 2),
    "7x7 on 900 inputs": lambda: make_plan(dense(900, 3), (7, 7), (8, 8)),
    "huge stride": lambda: make_plan(dense(3, 2), (3, 3), (9, 9), strides=2**31 - 1),
    "huge dilation": lambda: make_plan(dense(3, 2), (3, 2), (9, 9), dilations=(2**30 - 1, 2**31 - 2)),
    "huge stride and padding": lambda: make_plan(dense(3, 2), 2, 9, [(2**30, 2**30)], strides=2**30, dilations=2**30),
    "no tap in the image": lambda: Plan(dense(3, 2), Window(2, padding=[(-9, 0)]).on(5, output_size=4)),
    "patches": lambda: make_plan(dense(3, 20), (16, 16), (48, 50), "valid", strides=16),
    "long filter": lambda: make_plan(dense(2, 3), 301, 400),
    "one position": lambda: make_plan(ChannelMap.random(64, 64, 4, 0.3), (3, 3), (1, 1)),
}


@pytest.mark.parametrize("name", ODD_LAYERS)
def test_odd_layers(isa, name):
    plan, rng = CorePlan(ODD_LAYERS[name]()), np.random.default_rng(0)
    for pass_name in PASSES:
        for channels_last in (True, False):
            check_pass(plan, pass_name, rng, channels_last=channels_last, fused=True)


def test_an_image_of_more_than_65536_tiles():
    plan = CorePlan(make_plan(dense(1, 1), (1, 2), (2900, 2900)))
    assert len(plan.plan.mpq_tiles) > 65536
    for pass_name in PASSES:
        check_pass(plan, pass_name, np.random.default_rng(0), batch=1)


def test_an_empty_batch():
    plan = CorePlan(make_plan(dense(5, 3), (5, 6), (6, 8), "valid"))
    assert check_pass(plan, "fprop", np.random.default_rng(0), batch=0).shape == (0, 2, 3, 3)
    assert check_pass(plan, "updat", np.random.default_rng(0), batch=0).tolist() == [0] * 450


def test_half_precision_sums_are_float32(isa):
    plan = CorePlan(make_plan(dense(512, 1), 1, 1))
    weights = np.repeat([1, -1], 256).astype(np.float16)
    assert plan.run("fprop", np.full((1, 1, 512), 256, np.float16), weights).item() == 0


@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize("position", [(0, 0), (3, 6), (6, 0), (6, 6)])
def test_a_nan_reaches_what_depends_on_it_and_no_other_sample(isa, channels_last, position):
    plan = CorePlan(make_plan(ChannelMap([([0, 2], [0, 1, 2])], in_channels=4), (3, 3), (7, 7)))
    rng = np.random.default_rng(0)
    image, weights, gradient = (rng.standard_normal(shape, np.float32) for shape in plan.shapes("fprop", 4, True))
    laid_out = (lambda a: a) if channels_last else (lambda a: np.moveaxis(a, -1, 1).copy())
    spot = np.zeros_like(image)
    spot[2, *position, 2] = 1

    image[..., [1, 3]] = np.nan  # in no block
    assert np.isfinite(plan.run("updat", laid_out(image), laid_out(gradient), channels_last=channels_last)).all()
    image[spot > 0] = np.nan
    got = np.isnan(plan.run("fprop", laid_out(image), weights, relu=True, channels_last=channels_last))
    np.testing.assert_array_equal(got, laid_out(answer(plan.plan, "fprop", spot, np.ones_like(weights)) > 0))


@pytest.mark.parametrize("pass_name", PASSES)
def test_scratch_does_not_grow_with_the_batch_or_the_image(pass_name):
    for batch, size in [(8, 512), (8000, 512), (8, 4096)]:
        plan = CorePlan(make_plan(ChannelMap.grouped(64, 64, 8), (3, 3), (size, size)))
        text = plan.explain(pass_name, batch=batch, dtype="float32", channels_last=True, threads=2)
        assert int(text.split()[-4]) < 32 << 20, text
