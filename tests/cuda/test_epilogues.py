"""Whole epilogues on maps as pruning leaves them, on each kernel and each route through cuDNN."""

import zlib

import numpy as np
import pytest

from blocksparse.lut import ChannelMap, CudnnRule, Plan, Window
from tests.cases import DTYPES, GAPPED_MAPS, PASSES, Epilogue, make_plan, pruned_map, random_epilogue
from tests.cuda.adapter import GpuPlan, on_kernels
from tests.cuda.routed import MIXED, RoutedPlan, expected_calls, routed
from tests.edge_cases import dense
from tests.oracle import ACTIVATIONS, assert_close

# Each pairs a dtype with a layout. Six layers of a test meet them all.
FORMATS = [(dtype, last) for last in (True, False) for dtype in ("float16", "float32", "bfloat16")]
WINDOWS = [
    Window((3, 3), padding="half").on((4, 5)),
    Window((1, 1)).on((3, 3)),
    Window(3, 2, padding="half").on(9),
    Window((2, 2, 1)).on((3, 3, 2)),
]
# With an empty block row and a short last one.
SMALL = make_plan(ChannelMap.from_mask([[1, 0, 1], [0, 0, 1]], 8, 16, 21), 2, 7)

# The calls of cuDNN that each makes.
ROUTES = {
    "in place": (routed(ChannelMap.grouped(16, 24, 2)), 1),
    "on copies": (routed(ChannelMap.shuffled(16, 24, 2)), 1),
    "on copies, with unconnected results": (routed(ChannelMap([(range(8), range(4, 12))], 16, 16)), 1),
    "several calls": (routed(ChannelMap([(range(8), range(8)), (range(4, 16), range(4, 12))])), 2),
    "beside our kernels": (routed(MIXED), 2),
}


def rng_for(*names):
    return np.random.default_rng(zlib.crc32(repr(names).encode()))


def whole(activation):
    return Epilogue(scale=True, bias=True, residual=True, activation=activation, wide_vectors=True)


def check_pruned_layers(rng, formats):
    for dtype, channels_last in formats:
        plan = GpuPlan(Plan(pruned_map(rng), WINDOWS[rng.integers(len(WINDOWS))]), allow_tf32=True)
        for pass_name in PASSES:
            plan.check(pass_name, rng, dtype, int(rng.integers(1, 3)), channels_last, random_epilogue(rng))


@pytest.mark.parametrize("rounds", [1, pytest.param(20, marks=pytest.mark.large)])
def test_pruned_layers(kernel, rounds):
    check_pruned_layers(rng_for(kernel), FORMATS * rounds)


@pytest.mark.parametrize("rounds", [2, pytest.param(40, marks=pytest.mark.large)])
def test_pruned_layers_on_the_default_choice(gpu, rounds):
    check_pruned_layers(rng_for("default"), [*FORMATS, ("float64", True), ("float64", False)] * rounds)


@pytest.mark.parametrize("name", GAPPED_MAPS)
@on_kernels(None, "fma", "mma8", "mma32", "mma16-sorted")
def test_gapped_maps(kernel, name):
    rng = rng_for(name)
    for size in (4, 8):
        plan = GpuPlan(Plan(GAPPED_MAPS[name](size), WINDOWS[0]))
        for pass_name in PASSES:
            plan.check(pass_name, rng, fused=random_epilogue(rng))


@pytest.mark.sanitizer_sample
@pytest.mark.parametrize("activation", ACTIVATIONS)
@on_kernels("fma", "mma16")
def test_each_activation(kernel, activation):
    for dtype in [dtype for dtype in DTYPES if kernel == "fma" or dtype != "float64"]:
        GpuPlan(SMALL, allow_tf32=True).check("fprop", rng_for(activation), dtype, fused=whole(activation))


@pytest.mark.parametrize("part", ["scale", "bias", "residual"])
@on_kernels("fma", "mma8")
def test_each_part_alone_and_aligned_only_to_an_element(kernel, part):
    plan = GpuPlan(make_plan(dense(8, 16), 2, 7), epilogue_skew=1)
    plan.check("fprop", rng_for(part), fused=Epilogue(**{part: True}))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@on_kernels("fma", "mma8")
def test_an_activation_keeps_a_nan_and_its_tails(kernel, activation):
    bias = np.float32([np.nan, -6e4, -100, -3, -0.5, 0, 3, 6, 100, 6e4])
    out, options = np.zeros((1, 1, len(bias)), np.float16), {"activation": activation, "negative_slope": 0.25}
    plan = GpuPlan(make_plan(dense(1, len(bias)), 1, 1))
    plan.run("fprop", np.zeros((1, 1, 1), np.float16), np.ones(len(bias), np.float16), bias=bias, out=out, **options)
    assert np.isnan(out[0, 0, 0])
    assert_close(out[0, 0, 1:], ACTIVATIONS[activation][0](bias[1:].astype(float), 0.25), np.abs(bias[1:]))


@on_kernels("fma", "mma8")
def test_the_result_is_rounded_once(kernel):
    """The sum is beyond float16, and float16 would lose the 1 that the residual uncovers."""
    plan, out = GpuPlan(make_plan(dense(2, 1), 1, 1)), np.zeros((1, 1, 1), np.float16)
    parts = {"scale": np.float32([2**-5]), "bias": np.float32([0.5]), "residual": np.float16([[[-4096]]])}
    plan.run("fprop", np.float16([[[512, 4]]]), np.float16([256, 4]), out=out, **parts)
    assert out.item() == 1


@pytest.mark.parametrize("name", ROUTES)
def test_each_route_through_cudnn(cudnn, name):
    layer, calls = ROUTES[name]
    plan, formats = RoutedPlan(layer), [*FORMATS, ("float64", True)]
    assert layer.routing.reason(layer.routing.calls[0][0]).endswith("in place") == (name == "in place")
    for activation, (dtype, channels_last) in zip(ACTIVATIONS, formats, strict=True):
        for pass_name in ("fprop", "bprop"):
            assert plan.report(pass_name, dtype, 2, channels_last, whole(activation)).calls == calls
    for part in ({"scale": True}, {"bias": True}, {"residual": True}, {"activation": "relu6"}):
        assert plan.report(fused=Epilogue(**part)).calls == calls


def test_pruned_layers_through_cudnn(cudnn):
    rng, mixed = rng_for("cudnn"), []
    while len(mixed) < 12 or len(set(mixed)) < 2:
        layer = Plan(pruned_map(rng), WINDOWS[rng.integers(len(WINDOWS))], CudnnRule(4, 4, 1))
        if layer.routing.calls:
            dtype, channels_last = FORMATS[len(mixed) % len(FORMATS)]
            for pass_name in PASSES:
                report = RoutedPlan(layer).report(pass_name, dtype, 1, channels_last, random_epilogue(rng))
                assert report.calls == expected_calls(layer, dtype, channels_last)
            mixed.append(sum(map(len, layer.routing.calls)) < len(layer.channel_map))
