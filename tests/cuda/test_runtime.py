"""How the core uses the CUDA runtime, which only the shim can count and upset."""

import gc
import itertools
import math

import numpy as np
import pytest

from blocksparse.core import DeviceArray
from blocksparse.lut import ChannelMap
from tests.cases import PASSES, make_plan
from tests.cuda.adapter import GpuPlan, Memory, on_kernels

# The map is this file's alone, since plans with equal maps share their uploads.
LAYER = make_plan(ChannelMap.grouped(56, 72, 1), 2, 5)
each_pass = pytest.mark.parametrize("pass_name", PASSES)


def prepare(pass_name, dtype="float32"):
    """The arguments of `GpuPlan.queue`, made without touching a plan's tables."""
    shapes = GpuPlan(LAYER).shapes(pass_name, 1)
    tensors = [Memory.holding(np.ones(shape, dtype)) for shape in shapes]
    return GpuPlan(LAYER).call(pass_name, dtype, True, 1), *tensors, Memory(1 << 20)


def result_of(arguments):
    return arguments[3].read_into(np.empty(arguments[3].size, np.uint8)).tobytes()


@each_pass
@on_kernels("fma", "mma32")
def test_only_the_first_call_copies_waits_or_allocates(kernel, shim, no_leaks, pass_name):
    plan, arguments = GpuPlan(LAYER, allow_tf32=True), prepare(pass_name)
    plan.context.stream = 0x5000

    def counts():
        return {name: shim[name] for name in ("copies", "synchronizations", "live_allocations")}

    before, default_stream_uses = counts(), shim["default_stream_uses"]
    plan.queue(*arguments)
    first, launches = counts(), shim["launches"]
    assert all(first[name] > before[name] for name in first)
    plan.scratch_bytes(arguments[0])
    plan.queue(*arguments)
    assert counts() == first
    assert 1 <= shim["launches"] - launches <= 2
    assert shim["default_stream_uses"] == default_stream_uses


@each_pass
@on_kernels("fma", "mma32")
def test_every_failure_of_the_runtime_is_an_error_that_leaves_the_plan_usable(kernel, shim, pass_name):
    arguments = prepare(pass_name)
    GpuPlan(LAYER, allow_tf32=True).queue(*arguments)
    want, errors = result_of(arguments), set()
    gc.collect()
    live = shim["live_allocations"]
    for number in itertools.count(1):
        plan = GpuPlan(LAYER, allow_tf32=True)
        arguments[3].write(np.zeros(len(want), np.uint8))
        shim.set(failing_call=number)
        try:
            plan.queue(*arguments)
        except (RuntimeError, MemoryError) as error:
            assert "a planted failure" in str(error)
            errors.add(type(error))
        else:
            assert shim["failing_call"] == 1, f"the failure of call {number} was lost"
            shim.set(failing_call=0)
            break
        plan.queue(*arguments)
        assert result_of(arguments) == want
        del plan
        assert shim["live_allocations"] == live
    assert errors == {RuntimeError, MemoryError}


@on_kernels("fma", "mma8")
def test_each_device_gets_its_own_tables_and_the_callers_device_is_kept(kernel, shim, no_leaks):
    shim.set(devices=2)
    plan, results = GpuPlan(LAYER), []
    for device in (0, 1):
        arrays = [DeviceArray.from_numpy(np.ones(s, np.float16), device) for s in plan.shapes("fprop", 1)[:2]]
        results.append(plan.bind("fprop", *arrays)().numpy())
    np.testing.assert_array_equal(*results)
    plan.context.device = -1  # the current one, which must still be that of `prepare`
    plan.queue(*prepare("fprop", "float16"))


def test_the_shim_refuses_host_memory(shim):
    call, source, *rest = prepare("fprop")
    on_host = np.ones(math.prod(GpuPlan(LAYER).shapes("fprop", 1)[0]), np.float32)
    source.address = on_host.ctypes.data
    with pytest.raises(RuntimeError, match="outside the device's memory"):
        GpuPlan(LAYER).queue(call, source, *rest)
