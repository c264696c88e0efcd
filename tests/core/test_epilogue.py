"""activation(scale * sum + bias + residual), at every place that stores results."""

import itertools

import numpy as np
import pytest

from blocksparse.core import CorePlan
from blocksparse.lut import ChannelMap
from tests.cases import DTYPES, Epilogue, make_plan
from tests.core.algorithms import ALGORITHMS, check
from tests.core.test_call import call_of, execute
from tests.oracle import ACTIVATIONS

# 19 and 21 channels leave a short last vector, or a last diagonal tile that overlaps. With a stride, the input
# gradient's results lie apart, and 2-D Winograd's forward pass adds up four subfilters in the result.
UNEVEN, HALVES = ChannelMap.grouped(19, 21, 1), ("float32", "float16", "bfloat16")
STORE_SITES = {
    "direct, channels last": ("direct-packed", UNEVEN, 2, True, DTYPES),
    "direct, channels first": ("direct-packed", UNEVEN, 2, False, DTYPES),
    "1-D Winograd, channels last": ("winograd-1d", UNEVEN, 1, True, HALVES),
    "1-D Winograd, channels first": ("winograd-1d", UNEVEN, 1, False, HALVES),
    "wide tiles": ("indirect", UNEVEN, 2, True, ["float32"]),
    "diagonal tiles": ("indirect", ChannelMap.depthwise(19), 2, True, HALVES),
    "2-D Winograd": ("winograd-2d", UNEVEN, 1, True, HALVES),
    "2-D Winograd with subfilters": ("winograd-2d", UNEVEN, 2, True, ["float32"]),
}
# Each part alone, and then all of them with each activation.
EPILOGUES = [Epilogue(scale=True), Epilogue(bias=True), Epilogue(residual=True), Epilogue(activation="silu")] + [
    Epilogue(True, True, True, activation, wide_vectors=number % 2 == 0)
    for number, activation in enumerate(ACTIVATIONS)
]
on_store_sites = pytest.mark.parametrize(
    ("algorithm", "channel_map", "strides", "channels_last", "dtypes"),
    STORE_SITES.values(),
    ids=STORE_SITES,
    indirect=["algorithm"],
)


@on_store_sites
def test_each_part_and_each_activation(isa, algorithm, channel_map, strides, channels_last, dtypes):
    plan, rng = CorePlan(make_plan(channel_map, (3, 3), (9, 11), strides=strides)), np.random.default_rng(0)
    for fused, dtype in zip(EPILOGUES, itertools.cycle(dtypes)):
        for pass_name in ("fprop", "bprop"):
            assert ALGORITHMS[algorithm] in check(plan, pass_name, rng, dtype, 2, channels_last, threads=1, fused=fused)


@on_store_sites
def test_the_result_may_be_the_residual(isa, algorithm, channel_map, strides, channels_last, dtypes):
    layer, rng = make_plan(channel_map, (3, 3), (9, 11), strides=strides), np.random.default_rng(0)
    for pass_name, has_nan in itertools.product(("fprop", "bprop"), (False, True)):
        plan = CorePlan(layer)
        source, weights, both = (rng.standard_normal(s, "f4") for s in plan.shapes(pass_name, 2, channels_last))
        source.flat[0] = np.nan if has_nan else 0  # after which a transform runs again
        want = plan.run(pass_name, source, weights, residual=both, channels_last=channels_last)
        execute(call_of(pass_name, channels_last, source=source, operand=weights, result=both, residual=both), layer)
        np.testing.assert_array_equal(both, want)


@pytest.mark.parametrize("algorithm", ["indirect", "pointwise"], indirect=True)
@pytest.mark.parametrize("pixels", [1, 7, 13, 99])
def test_the_result_of_one_tap_may_be_the_residual(isa, algorithm, pixels):
    layer, rng = make_plan(ChannelMap.grouped(16, 64, 1), (1,), (pixels,)), np.random.default_rng(0)
    source, weights, both = (rng.standard_normal(s, "f4") for s in CorePlan(layer).shapes("fprop", 1, True))
    want = source.astype("f8") @ weights.reshape(64, 16).T + both
    execute(call_of("fprop", True, source=source, operand=weights, result=both, residual=both), layer)
    np.testing.assert_allclose(both, want, atol=1e-5)


@on_store_sites
def test_a_nan_in_the_residual_stays_where_it_is(isa, algorithm, channel_map, strides, channels_last, dtypes):
    plan, rng = CorePlan(make_plan(channel_map, (3, 3), (9, 11), strides=strides)), np.random.default_rng(0)
    for activation, dtype in zip(ACTIVATIONS, itertools.cycle(dtypes)):
        source, weights, residual = (
            rng.standard_normal(s).astype(DTYPES[dtype]) for s in plan.shapes("fprop", 2, channels_last)
        )
        residual[rng.random(residual.shape) < 0.3] = np.nan
        got = plan.run(
            "fprop", source, weights, residual=residual, activation=activation, channels_last=channels_last, threads=1
        )
        np.testing.assert_array_equal(np.isnan(got), np.isnan(residual))


def activated(values, activation):
    plan = CorePlan(make_plan([([0], [0])], 1, len(values)))
    image, weight = values.reshape(1, 1, -1), np.ones(1, values.dtype)
    return plan.run("fprop", image, weight, activation=activation, channels_last=False, threads=1).ravel()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_smooth_activations_are_accurate_in_each_element_far_into_the_tail(isa, activation, dtype):
    limits, rng = np.finfo(dtype), np.random.default_rng(0)
    sizes = np.concatenate([rng.uniform(0, 8, 4000), np.geomspace(1e-30, 800, 2000), [0, limits.max]])
    x = np.concatenate([sizes, -sizes]).astype(dtype)
    want = ACTIVATIONS[activation][0](x.astype(np.float64), 0)
    # GELU's tail magnifies a rounding of x by x^2. Where the exponential is subnormal, it may be taken as zero.
    roundings = 4 + (np.clip(x, -40, 0) ** 2 if activation == "gelu" else 0)
    allowed = roundings * limits.eps * np.abs(want) + 2000 * limits.tiny
    np.testing.assert_array_less(np.abs(activated(x, activation) - want), allowed)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_infinities_give_what_the_formula_gives(isa, activation, dtype):
    x = np.array([np.inf, -np.inf, np.nan, 0, 1e30], dtype)
    with np.errstate(invalid="ignore"):
        want = ACTIVATIONS[activation][0](x.astype(np.float64), 0.2)
    np.testing.assert_array_equal(activated(x, activation), want)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_is_rounded_once(isa, dtype):
    # The sum, 4097, and then the scaled and shifted one, 8195, are values that neither type holds.
    plan, half = CorePlan(make_plan([([0, 1], [0])], 1, 1)), DTYPES[dtype]
    parts = {"scale": np.array([2], half), "bias": np.array([1], half), "residual": np.array([[[-8192]]], half)}
    assert plan.run("fprop", np.array([[[4096, 1]]], half), np.ones(2, half), **parts).item() == 3
