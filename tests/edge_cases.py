"""Odd input that every back end must get right. `make` turns a `Plan` into something with the `run` of `CorePlan`."""

import numpy as np

from blocksparse.lut import ChannelMap, Plan, Window
from tests.cases import DTYPES, check_pass, make_plan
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
    "stride with dilation": lambda: make_plan(dense(3, 4), (3, 3), (8, 8), "valid", strides=2, dilations=2),
    "1-D groups with stride": lambda: make_plan(ChannelMap.grouped(4, 16, 2), 3, 9, strides=2),
    "2-D groups with stride": lambda: make_plan(ChannelMap.grouped(4, 16, 2), (3, 3), (9, 8), strides=2),
    "3-D groups with stride": lambda: make_plan(ChannelMap.grouped(4, 16, 2), (3, 3, 3), (5, 6, 7), strides=2),
    "one position": lambda: make_plan(ChannelMap.random(64, 64, 4, 0.3), (3, 3), (1, 1)),
}

# A plan, its input and filter, and the exact output.
KNOWN_ANSWERS = {
    "stride beyond the filter": lambda: (
        make_plan(dense(1, 1), (1, 1), (4, 4), strides=2),
        np.arange(1, 17),
        1,
        [1, 3, 9, 11],
    ),
    "same padding": lambda: (make_plan(dense(1, 1), (3, 3), (2, 2), strides=2), 1, np.arange(9), [8]),
    "half padding": lambda: (make_plan(dense(1, 1), (3, 3), (2, 2), "half", strides=2), 1, np.arange(9), [24]),
    "negative padding crops": lambda: (make_plan(dense(1, 1), 1, 6, [(-5, 1)]), np.arange(1, 7), 1, [6, 0]),
    "negative padding leaves nothing": lambda: (
        Plan(dense(4, 4), Window((17, 13), (25, 24), padding=[(-4, -4)] * 2).on((16, 7), (1, 1))),
        1,
        3,
        [432] * 4,
    ),
    "half-precision sums": lambda: (make_plan(dense(512, 1), 1, 1), 256, np.repeat([1, -1], 256), [0]),
}
NAN_POSITIONS = [(0, 0), (3, 6), (6, 0), (6, 6)]


def check_known_answer(make, name):
    plan, *values, want = KNOWN_ANSWERS[name]()
    plan = make(plan)
    shapes = plan.shapes("fprop", 1)[:2]
    image, weights = (np.resize(np.float16(value), shape) for value, shape in zip(values, shapes, strict=True))
    assert plan.run("fprop", image, weights).ravel().tolist() == want


def check_empty_batch(make):
    plan = make(make_plan(dense(5, 3), (5, 6), (6, 8), "valid"))
    assert check_pass(plan, "fprop", np.random.default_rng(0), batch=0).shape == (0, 2, 3, 3)
    assert check_pass(plan, "updat", np.random.default_rng(0), batch=0).tolist() == [0] * 450


def check_more_than_65536_tiles(make, pass_name, dtype="float32"):
    plan = make(make_plan(dense(1, 1), (1, 2), (2900, 2900)))
    assert len(plan.plan.mpq_tiles) > 65536
    check_pass(plan, pass_name, np.random.default_rng(0), dtype, batch=1)


def check_nan(make, channels_last, position, dtype="float32", in_channels=4):
    """A NaN reaches what depends on it and no other sample, and nothing at all from an input in no block."""
    plan = make(make_plan(ChannelMap([([0, 2], [0, 1, 2])], in_channels=in_channels), (3, 3), (7, 7)))
    rng = np.random.default_rng(0)
    image, weights, gradient = (rng.standard_normal(shape).astype(DTYPES[dtype]) for shape in plan.shapes("fprop", 4))
    laid_out = (lambda a: a) if channels_last else (lambda a: np.moveaxis(a, -1, 1).copy())
    spot = np.zeros(image.shape)
    spot[2, *position, 2] = 1

    image[..., [1, *range(3, in_channels)]] = np.nan
    assert np.isfinite(plan.run("updat", laid_out(image), laid_out(gradient), channels_last=channels_last)).all()
    image[spot > 0] = np.nan
    got = np.isnan(plan.run("fprop", laid_out(image), weights, activation="relu", channels_last=channels_last))
    np.testing.assert_array_equal(got, laid_out(answer(plan.plan, "fprop", spot, np.ones_like(weights)) > 0))


def check_every_half_value(make, dtype):
    """Each is read exactly, and its products are rounded to the nearest."""
    values = np.arange(2**16, dtype=np.uint16).view(DTYPES[dtype])
    plan = make(make_plan([([0], [0])], 1, len(values)))
    for weight in np.array([1, 1.5, 0.3337, 1.0078125, 1000], DTYPES[dtype]):
        got = plan.run("fprop", values.reshape(1, -1, 1), np.array([weight]))
        with np.errstate(all="ignore"):
            want = (values.astype(np.float32) * np.float32(weight)).astype(DTYPES[dtype])
            np.testing.assert_array_equal(got.ravel().astype(np.float32), want.astype(np.float32))
