"""Causality and plain sums on our kernels and on cuDNN, and cuDNN's faulty engines."""

import numpy as np
import pytest

from blocksparse.core import CorePlan, DeviceArray
from blocksparse.lut import ChannelMap
from tests.cases import PASSES
from tests.causality import causal_plan, check_causality
from tests.cuda.adapter import GpuPlan, on_kernels
from tests.cuda.routed import EVERY_BLOCK, RoutedPlan, routed
from tests.cuda.stand_in import Engine

GROUPS = ChannelMap.grouped(16, 24, 2)


@on_kernels("fma", "mma8", "mma32")
@pytest.mark.parametrize("name", ["3 taps", "in frames", "rows", "behind a transposed layer"])
def test_the_future_never_reaches_the_past(kernel, name):
    plan, time = causal_plan(name, 8)
    check_causality(GpuPlan(plan), time, "float16")


def test_nor_does_it_on_cudnn(cudnn):
    plan, time = causal_plan("rows", 8, EVERY_BLOCK)
    check_causality(RoutedPlan(plan), time)


@pytest.mark.parametrize("pass_name", PASSES)
def test_cudnn_never_transforms_since_the_weights_may_be_masked_or_of_one_sign(stand_in, pass_name):
    stand_in.script(Engine(notes="winograd"), Engine(notes="fft"), Engine())
    plan = CorePlan(routed(GROUPS, (3, 3)))
    arrays = [DeviceArray.from_numpy(np.ones(shape, np.float32)) for shape in plan.shapes(pass_name, 1)[:2]]
    for algorithm in ("auto", "direct"):
        plan.run(pass_name, *arrays, algorithm=algorithm)
    assert stand_in.runs == [2, 2]


@pytest.mark.parametrize(
    ("version", "architecture", "rank", "pass_name", "engine", "is_faulty"),
    [
        (92301, 86, 2, "fprop", 5, True),
        (92300, 86, 2, "fprop", 5, False),
        (92400, 86, 2, "fprop", 5, False),
        (92301, 90, 2, "fprop", 5, False),
        (92301, 86, 2, "bprop", 5, False),
        (92300, 120, 2, "fprop", 58, True),
        (92900, 120, 2, "bprop", 63, True),
        (92900, 120, 3, "updat", 63, True),
        (92200, 120, 2, "fprop", 58, False),
        (92900, 100, 2, "fprop", 58, False),
        (90800, 90, 3, "fprop", 23, True),
        (91500, 90, 3, "fprop", 23, False),
        (92900, 90, 3, "bprop", 23, True),
        (90800, 90, 2, "bprop", 23, False),
    ],
)
def test_a_faulty_engine_is_passed_over(stand_in, shim, version, architecture, rank, pass_name, engine, is_faulty):
    shim.set(architecture=architecture)
    stand_in.claim_version(version)
    stand_in.script(*[Engine(notes="unbuildable")] * engine, Engine(), Engine())
    RoutedPlan(routed(GROUPS, (3,) * rank, (3,) * rank)).report(pass_name, batch=1)
    assert stand_in.runs == [engine + is_faulty]


@pytest.mark.parametrize(
    ("version", "dtype", "channels_last", "calls"),
    [
        (90800, "bfloat16", False, 0),
        (91400, "float16", False, 0),
        (91500, "float16", False, 1),
        (91400, "float32", False, 1),
        (91400, "float16", True, 1),
    ],
)
def test_half_precision_volumes_stay_off_the_releases_that_get_them_wrong(
    stand_in, version, dtype, channels_last, calls
):
    stand_in.claim_version(version)
    plan = RoutedPlan(routed(GROUPS, (3, 3, 3), (3, 3, 3)))
    assert [plan.report(name, dtype, 1, channels_last).calls for name in PASSES] == [calls] * 3
