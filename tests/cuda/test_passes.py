"""Every CUDA kernel against the float64 answer."""

import re
import zlib

import numpy as np
import pytest

from blocksparse.core import UnavailableError
from blocksparse.lut import ChannelMap
from tests.cases import DTYPES, PASSES, make_plan, random_plan
from tests.cuda.adapter import GpuPlan, on_kernels
from tests.edge_cases import check_every_half_value, dense

MMA_DTYPES = ("float16", "bfloat16", "float32")
each_layout = pytest.mark.parametrize("channels_last", [True, False], ids=["last", "first"])

# Overlapping blocks with an unused input, on more than one tile.
SMALL = make_plan(ChannelMap([(range(20), range(16)), (range(8, 31), range(8, 24))], 32), (3, 2), (13, 11))


def check_random_layers(kernel, dtype, channels_last, count):
    """Each pass of `count` layers. A forced kernel may refuse a layer for its halo, but only a few."""
    rng = np.random.default_rng(zlib.crc32(f"{kernel} {dtype} {channels_last} {count}".encode()))
    runs, refusals = dict.fromkeys(PASSES, 0), 0
    while min(runs.values()) < count:
        plan, batch = GpuPlan(random_plan(rng), allow_tf32=True), int(rng.integers(1, 4))
        for pass_name in [name for name in PASSES if runs[name] < count]:
            try:
                plan.check(pass_name, rng, dtype, batch, channels_last, fused=bool(rng.integers(2)))
            except UnavailableError as error:
                refusals += 1
                if "halo" not in str(error) or refusals > 3 * count:
                    raise
            else:
                assert kernel in (None, plan.choice(pass_name, dtype, batch, channels_last).kernel)
                runs[pass_name] += 1


@each_layout
@pytest.mark.parametrize("dtype", MMA_DTYPES)
@pytest.mark.parametrize("count", [2, pytest.param(20, marks=pytest.mark.large)])
def test_random_layers(kernel, dtype, channels_last, count):
    check_random_layers(kernel, dtype, channels_last, count)


@each_layout
@pytest.mark.parametrize("dtype", DTYPES)
@on_kernels(None)
def test_random_layers_on_the_chosen_kernel(kernel, dtype, channels_last):
    check_random_layers(kernel, dtype, channels_last, 4)


@pytest.mark.sanitizer_sample
@pytest.mark.parametrize(("dtype", "channels_last"), [("float16", True), ("float32", True), ("bfloat16", False)])
def test_a_small_layer(kernel, dtype, channels_last):
    for pass_name in PASSES:
        GpuPlan(SMALL, allow_tf32=True).check(pass_name, np.random.default_rng(0), dtype, 1, channels_last)


@pytest.mark.sanitizer_sample
@pytest.mark.parametrize(("dtype", "channels_last"), [("float16", True), ("float32", True), ("bfloat16", False)])
@on_kernels("mma8", "mma16", "mma32")
def test_row_tiles_of_several_stages(kernel, dtype, channels_last):
    plan = GpuPlan(make_plan(ChannelMap.random(328, 328, 8, 0.4), 1, 40), allow_tf32=True)
    for pass_name in PASSES:
        staged = int(re.search(r"staging (\d+)", plan.choice(pass_name, dtype, 1, channels_last).text)[1])
        assert 2 * staged < 328  # so that a buffer is used again
        plan.check(pass_name, np.random.default_rng(0), dtype, 1, channels_last)


def splits(plan, dtype, batch):
    return int(re.search(r"(\d+) partial sums", plan.choice("updat", dtype, batch).text)[1])


@pytest.mark.parametrize(("dtype", "channels_last"), [("float16", True), ("float32", True), ("bfloat16", False)])
@on_kernels("fma", "mma8", "mma16", "mma32")
def test_splits_of_several_tiles(kernel, few_multiprocessors, dtype, channels_last):
    plan, batch = GpuPlan(SMALL, allow_tf32=True), 1
    while batch * len(SMALL.mpq_tiles) <= 4 * splits(plan, dtype, batch):
        batch = 2 * batch + 1
    plan.check("updat", np.random.default_rng(0), dtype, batch, channels_last)


@pytest.mark.parametrize("batch", [9, 17, 70])
@on_kernels("fma", "mma8")
def test_many_splits(kernel, batch):
    plan = GpuPlan(make_plan(dense(3, 2), 2, 128))
    assert splits(plan, "float16", batch) > min(batch - 1, 16)
    plan.check("updat", np.random.default_rng(0), batch=batch)


@pytest.mark.sanitizer_sample
@pytest.mark.parametrize(("dtype", "skews"), [("float16", (1, 0, 0)), ("bfloat16", (0, 4, 0)), ("float32", (0, 0, 2))])
@on_kernels("fma", "mma16")
def test_tensors_that_are_aligned_only_to_an_element(kernel, dtype, skews):
    for pass_name in PASSES:
        GpuPlan(SMALL, allow_tf32=True, skews=skews).check(pass_name, np.random.default_rng(0), dtype, 1)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_results_repeat_bit_for_bit(kernel, thread_order, dtype):
    plan = GpuPlan(SMALL, allow_tf32=True)
    for pass_name in PASSES:
        results = set()
        for seed in range(3):
            thread_order(seed)
            results.add(plan.run_random(pass_name, dtype))
        assert len(results) == 1


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@on_kernels("fma")
def test_every_half_value_is_read_and_rounded_exactly(kernel, dtype):
    check_every_half_value(GpuPlan, dtype)


@pytest.mark.parametrize("pass_name", PASSES)
def test_tf32_is_used_only_where_allowed_and_rounds_to_nearest(gpu, pass_name):
    layer = make_plan(dense(64, 64), 1, 128)
    source, operand = (np.zeros(shape, np.float32) for shape in GpuPlan(layer).shapes(pass_name, 1)[:2])
    source.flat[0] = operand.flat[0] = value = 1 + 3 * 2**-12
    assert GpuPlan(layer).run(pass_name, source, operand).flat[0] == np.float32(value**2)
    if gpu.architecture >= 80:
        assert GpuPlan(layer, allow_tf32=True).run(pass_name, source, operand).flat[0] == (1 + 2**-10) ** 2


@pytest.mark.parametrize(("dtype", "cause"), [("float32", "tf32 is turned off"), ("float64", "no float64")])
@on_kernels("mma8")
def test_a_forced_kernel_never_lowers_the_precision(kernel, dtype, cause):
    with pytest.raises(UnavailableError, match=cause):
        GpuPlan(SMALL).run_random("fprop", dtype)
