"""The promises in docs/reference/numerics.md: whichever algorithm runs, the result is that of a convolution."""

import numpy as np
import pytest

from blocksparse.core import CorePlan
from blocksparse.lut import ChannelMap
from tests.cases import DTYPES, PASSES, make_plan, pruned_map, random_map
from tests.causality import CAUSAL_LAYERS, causal_plan, check_causality
from tests.core.algorithms import ALGORITHMS, on_algorithms
from tests.oracle import answer

WINOGRAD = ("winograd-1d", "winograd-2d")
each_pass = pytest.mark.parametrize("pass_name", PASSES)


def random_arrays(plan, pass_name, rng, dtype="float32"):
    return [rng.standard_normal(shape).astype(DTYPES[dtype]) for shape in plan.shapes(pass_name, 2)[:2]]


@on_algorithms(None, *WINOGRAD)
@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize("name", CAUSAL_LAYERS)
def test_the_future_never_reaches_the_past(name, channels_last):
    plan, time = causal_plan(name, 32)
    check_causality(CorePlan(plan), time, channels_last=channels_last)


@pytest.mark.parametrize(
    ("filter_size", "strides", "image_size"),
    [(3, 1, 128), ((3, 3), 1, (16, 16)), ((3, 3), 2, (56, 56))],
    ids=["a centred sequence", "a centred image", "a stride that stops short of the padding"],
)
def test_what_cannot_be_time_keeps_its_transform(filter_size, strides, image_size):
    plan = CorePlan(make_plan(ChannelMap.grouped(128, 128, 1), filter_size, image_size, "half", strides=strides))
    assert "Winograd" in plan.explain("fprop", batch=8, dtype="float32")


@on_algorithms(None, *ALGORITHMS)
@pytest.mark.parametrize("pass_name", ["fprop", "bprop"])
def test_a_nan_or_an_infinity_reaches_only_what_depends_on_it(isa, pass_name):
    rng = np.random.default_rng(0)
    for turn in range(12):
        channel_map = (pruned_map, random_map)[turn % 2](rng)
        size, strides = rng.integers(5, 12, 2), 1 + (turn % 5 == 4)
        plan = CorePlan(make_plan(channel_map, (3, 3), size, "half", strides=strides))
        source, weights = random_arrays(plan, pass_name, rng, ("float32", "float32", "bfloat16")[turn % 3])
        marks = np.zeros(source.shape)
        marks.flat[rng.integers(source.size, size=2)] = 1
        source[marks > 0] = rng.choice([np.nan, np.inf, -np.inf])
        reached = answer(plan.plan, pass_name, marks, np.ones(weights.shape)) > 0
        result = plan.run(pass_name, source, weights).astype(np.float64)
        np.testing.assert_array_equal(~np.isfinite(result), reached, str(plan.plan.channel_map))
        want = answer(plan.plan, pass_name, np.where(marks, 0, source), weights)
        np.testing.assert_allclose(result[~reached], want[~reached], rtol=1e-2, atol=1e-2)


@on_algorithms(*WINOGRAD)
@each_pass
@pytest.mark.parametrize("value", [np.inf, -3e38], ids=["infinity", "a number that overflows in a transform"])
def test_an_extreme_value_anywhere_gives_the_plain_sums(pass_name, value):
    plan, rng = CorePlan(make_plan(ChannelMap.grouped(16, 16, 1), (3, 3), (9, 9))), np.random.default_rng(0)
    assert "Winograd" in plan.explain(pass_name, batch=2, dtype="float32")
    source, operand = random_arrays(plan, pass_name, rng)
    for row, column in np.ndindex(9, 9):
        spoilt = source.copy()
        spoilt[1, row, column, 3] = value
        got, want = (plan.run(pass_name, spoilt, operand / 8, algorithm=name) for name in ("auto", "direct"))
        np.testing.assert_array_equal(np.where(np.isfinite(got), 0, got), np.where(np.isfinite(want), 0, want))


@on_algorithms(*WINOGRAD)
@each_pass
def test_finite_values_are_computed_once(isa, pass_name):
    """A second run would leave the bits of plain sums. Scratch starts as NaN, which the check must never see."""
    rng, runs = np.random.default_rng(1), 0
    while runs < 12:
        plan = CorePlan(make_plan((pruned_map, random_map)[runs % 2](rng), (3, 3), rng.integers(4, 20, 2)))
        if "Winograd" in plan.explain(pass_name, batch=2, dtype="float32"):
            arrays, runs = random_arrays(plan, pass_name, rng), runs + 1
            assert (plan.run(pass_name, *arrays) != plan.run(pass_name, *arrays, algorithm="direct")).any()


@on_algorithms(None, *WINOGRAD)
@each_pass
def test_direct_keeps_zeros_and_signs(pass_name):
    plan, rng = CorePlan(make_plan(ChannelMap.grouped(32, 32, 2), (3, 3), (14, 14))), np.random.default_rng(0)
    source, operand = (np.abs(array) for array in random_arrays(plan, pass_name, rng))
    source *= rng.random(source.shape) < 0.002
    result = plan.run(pass_name, source, operand, algorithm="direct")
    np.testing.assert_array_equal(np.sign(result), np.sign(answer(plan.plan, pass_name, source, operand)))


DISTRIBUTIONS = {
    "normal": lambda x, _: x,
    "after a ReLU": lambda x, _: np.maximum(x, 0),
    "nearly constant": lambda x, _: 1 + x / 100,
    "with outliers": lambda x, rng: x * np.where(rng.random(x.shape) < 0.01, np.float32(1e6), 1),
}


@on_algorithms(*WINOGRAD)
@each_pass
def test_the_bound_on_each_element(isa, pass_name):
    rng = np.random.default_rng(2)
    for _ in range(20):
        taps, inputs, size = rng.choice([3, 3, 5]), rng.choice([1, 2, 16, 48]), rng.integers(6, 30)
        plan = CorePlan(make_plan(ChannelMap.grouped(inputs, 16, 1), (taps, taps), (size, size), "half"))
        kinds = rng.choice(list(DISTRIBUTIONS), 2)
        source, operand = (
            DISTRIBUTIONS[k](a, rng) for k, a in zip(kinds, random_arrays(plan, pass_name, rng), strict=True)
        )
        largest = np.abs(source).max(axis=(1, 2))  # by sample and channel
        if pass_name == "updat":
            magnitude = np.repeat(np.abs(operand).sum(axis=(1, 2)).T @ largest, taps * taps)
        else:
            weights = np.abs(operand).reshape(16, inputs, -1).sum(axis=2)
            magnitude = (largest @ (weights.T if pass_name == "fprop" else weights))[:, None, None]
        error = np.abs(plan.run(pass_name, source, operand) - answer(plan.plan, pass_name, source, operand))
        assert (error <= 1e-4 * magnitude).all(), (kinds, plan.explain(pass_name, batch=2, dtype="float32"))


@each_pass
def test_the_case_and_the_tolerance_of_openais_test(isa, pass_name):
    blocks = [(range(8 * b, 8 * b + 16), range(16 * b, 16 * b + 32)) for b in range(8)]
    plan, rng = CorePlan(make_plan(blocks, (3, 3), (8, 8), "valid")), np.random.default_rng(0)
    arrays = [rng.uniform(-1, 1, shape).astype(np.float32) for shape in plan.shapes(pass_name, 28)[:2]]
    *arrays, want = (
        np.ascontiguousarray(np.moveaxis(array, -1, 1)) if array.ndim > 1 else array
        for array in (*arrays, answer(plan.plan, pass_name, *arrays))
    )
    np.testing.assert_allclose(plan.run(pass_name, *arrays, channels_last=False), want, rtol=1e-4, atol=1e-4)


def test_an_unknown_algorithm_is_named():
    with pytest.raises(ValueError, match='algorithm must be "auto" or "direct", got \'winograd\''):
        CorePlan(make_plan([([0], [0])], 1, 1)).explain("fprop", batch=1, dtype="float32", algorithm="winograd")
