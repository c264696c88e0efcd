"""Other GPUs than the one at hand, as the shim describes them."""

import re

import numpy as np
import pytest

from blocksparse.core import UnavailableError, cuda_status, force_cuda_kernel
from blocksparse.lut import ChannelMap
from tests.cases import DTYPES, PASSES, make_plan, random_plan
from tests.cuda.adapter import GpuPlan, on_kernels
from tests.edge_cases import check_every_half_value, dense

SM_75 = {"architecture": 75, "multiprocessors": 40, "shared_bytes": 64 << 10, "memory_pools": 0}
WIDE = make_plan(dense(72, 72), (3, 3), (9, 9))


@pytest.mark.parametrize("dtype", DTYPES)
def test_sm_75_runs_every_dtype_without_later_instructions(shim, dtype):
    shim.set(**SM_75)
    rng = np.random.default_rng(len(dtype))
    for layer in (WIDE, random_plan(rng)):
        for pass_name in PASSES:
            GpuPlan(layer, allow_tf32=True).check(pass_name, rng, dtype, 1)


def test_sm_75_rounds_to_bfloat16_exactly(shim):
    shim.set(**SM_75)
    check_every_half_value(GpuPlan, "bfloat16")


@on_kernels("fma")
def test_sm_75_refuses_a_tensor_core_kernel(kernel, shim):
    shim.set(**SM_75)
    force_cuda_kernel("mma8")
    with pytest.raises(UnavailableError, match="needs sm_80"):
        GpuPlan(WIDE).run_random("fprop")


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@on_kernels(None, "mma32")
def test_a_gpu_with_less_shared_memory(kernel, shim, dtype):
    shim.set(architecture=86, multiprocessors=28, shared_bytes=99 << 10)
    plan = GpuPlan(WIDE, allow_tf32=True)
    for pass_name in PASSES:
        if (kernel, dtype, pass_name) != ("mma32", "float32", "updat"):  # whose two tiles of gradients cannot fit
            plan.check(pass_name, np.random.default_rng(0), dtype, 1)


@pytest.mark.parametrize("pass_name", ["fprop", "bprop"])
@on_kernels("fma", "mma8")
def test_a_grid_past_the_limits_takes_several_launches(kernel, shim, pass_name):
    shim.set(most_blocks_x=9, most_blocks_y=2)
    plan, before = GpuPlan(make_plan(ChannelMap.grouped(8, 8, 2), 3, 2600, strides=2)), shim["launches"]
    plan.check(pass_name, np.random.default_rng(0), batch=3)
    assert shim["launches"] - before >= 4


def test_a_machine_without_a_gpu(shim):
    shim.set(devices=0)
    assert cuda_status().device_count == 0
    with pytest.raises(UnavailableError, match="no CUDA-capable device"):
        GpuPlan(WIDE).run_random("fprop")


@pytest.mark.parametrize(
    ("architecture", "message"),
    [(75, "no code for the GPU, sm_75, only for host_shim.*CUDA_ARCHS=all"), (70, "is sm_70, but.* need sm_75")],
)
def test_a_gpu_that_the_build_does_not_cover(shim, architecture, message):
    shim.set(architecture=architecture, built_for=80)
    with pytest.raises(UnavailableError, match=message):
        GpuPlan(make_plan(dense(3, 5), 1, 2)).run_random("fprop")


@pytest.mark.parametrize(
    ("code", "message"),
    [(98, "no code for the GPU, sm_90"), (222, "only PTX.*update the driver"), (803, "kernel module; reboot")],
)
def test_a_driver_that_does_not_fit_is_explained(shim, code, message):
    shim.set(failing_call=1, failing_code=code)
    assert re.search(message, cuda_status().problem)
