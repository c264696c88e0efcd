"""Odd input on the GPU."""

import numpy as np
import pytest

from blocksparse.core import UnavailableError
from blocksparse.lut import Plan
from tests import edge_cases
from tests.cases import PASSES, make_plan, random_geometry, random_map
from tests.cuda.adapter import GpuPlan, on_kernels
from tests.tables import accepted_mutants, as_released

HALO_TOO_LARGE = {"patches": ("fprop", "updat"), "3-D groups with stride": ("updat",)}


def odd_case(kernel, name):
    is_slow = name.startswith("70,000") and (kernel == "mma32-sorted" or "blocks" in name)
    return pytest.param(kernel, name, marks=[pytest.mark.large] * is_slow)


@pytest.mark.parametrize(
    ("kernel", "name"),
    [odd_case(kernel, name) for kernel in ("fma", "mma8", "mma32-sorted") for name in edge_cases.ODD_LAYERS],
    indirect=["kernel"],
)
def test_odd_layers(kernel, name):
    plan, rng = GpuPlan(edge_cases.ODD_LAYERS[name]()), np.random.default_rng(0)
    for pass_name in PASSES:
        if kernel != "fma" and pass_name in HALO_TOO_LARGE.get(name, ()):
            with pytest.raises(UnavailableError, match="halo does not fit"):
                plan.check(pass_name, rng)
        else:
            plan.check(pass_name, rng, channels_last=kernel != "mma32-sorted")


@pytest.mark.parametrize("name", edge_cases.KNOWN_ANSWERS)
@on_kernels(None, "fma")
def test_known_answers(kernel, name):
    edge_cases.check_known_answer(GpuPlan, name)


def test_half_precision_sums_are_float32(kernel):
    edge_cases.check_known_answer(GpuPlan, "half-precision sums")


@pytest.mark.large
@pytest.mark.parametrize("pass_name", PASSES)
@on_kernels("fma", "mma8")
def test_an_image_of_more_than_65536_tiles(kernel, pass_name):
    edge_cases.check_more_than_65536_tiles(GpuPlan, pass_name, "float16")


@pytest.mark.sanitizer_sample
def test_an_empty_batch(gpu):
    edge_cases.check_empty_batch(GpuPlan)


@pytest.mark.parametrize(("channels_last", "in_channels"), [(True, 4), (True, 8), (False, 8)])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@on_kernels("fma", "mma8", "mma16-sorted")
def test_a_nan_reaches_what_depends_on_it_and_no_other_sample(kernel, dtype, channels_last, in_channels):
    for position in edge_cases.NAN_POSITIONS:
        edge_cases.check_nan(lambda plan: GpuPlan(plan, allow_tf32=True), channels_last, position, dtype, in_channels)


@pytest.mark.parametrize("pass_name", PASSES)
@on_kernels("fma", "mma8")
def test_a_call_on_nans_leaves_nothing_for_the_next(kernel, pass_name):
    plan = GpuPlan(make_plan(edge_cases.dense(11, 5), (3, 3), (9, 7), strides=2))
    nans = (np.full(shape, np.nan, np.float16) for shape in plan.shapes(pass_name, 2)[:2])
    assert np.isnan(plan.run(pass_name, *nans)).all()
    plan.check(pass_name, np.random.default_rng(0))


@pytest.mark.parametrize("seed", range(6))
@on_kernels("fma", "mma8", "mma16-sorted")
def test_a_mutated_plan_is_refused_or_stays_in_bounds_and_writes_everything(kernel, seed):
    rng = np.random.default_rng([seed, len(kernel)])
    while True:
        original = Plan(random_map(rng), random_geometry(rng))
        if original.weight_count < 3000 and len(original.mpq_tiles) < 4 and original.geometry.taps < 10:
            break
    runs = 0
    for plan in accepted_mutants(GpuPlan, original, rng, 200):
        if (plan.plan.channel_bytes, plan.plan.image_bytes) == (original.channel_bytes, original.image_bytes):
            continue
        pass_name, channels_last = PASSES[runs % 3], bool(rng.integers(2))
        arrays = [np.ones(shape, np.float16) for shape in plan.shapes(pass_name, 1, channels_last)[:2]]
        try:
            result = plan.run(pass_name, *arrays, channels_last=channels_last)
        except ValueError as error:  # the BSR tables no longer fit, so let the core derive them
            assert "lacks a block" in str(error)
            result = GpuPlan(as_released(plan.plan)).run(pass_name, *arrays, channels_last=channels_last)
        assert np.isfinite(result).all()
        runs += 1
    assert runs
