"""A real allocation failure. It takes all of the GPU's memory, so nothing may run beside it."""

import warnings
from contextlib import suppress

import numpy as np
import pytest

from blocksparse.core import CorePlan, DeviceArray, last_cudnn_report
from blocksparse.lut import ChannelMap
from tests.cases import PASSES
from tests.cuda.routed import routed
from tests.cuda.shim import Shim
from tests.oracle import answer


def fill_memory(leave):
    """Arrays that leave `leave` bytes free, and less than twice that."""
    spare, arrays = DeviceArray([leave], np.uint8), []
    for size in (leave << 10, leave << 5, leave):
        with suppress(MemoryError):
            while True:
                arrays.append(DeviceArray([size], np.uint8))
    del spare
    return arrays


@pytest.mark.parametrize("pass_name", PASSES)
def test_a_full_gpu_gives_the_right_result_and_one_warning_and_then_recovers(cudnn, pass_name):
    # Every block gets its own copy of the channels, so cuDNN needs far more than our kernels.
    plan = CorePlan(routed(ChannelMap([(range(8), range(8))] * (8 if Shim.is_loaded() else 32)), 1, 512))
    batch = 2 if Shim.is_loaded() else 1024
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, np.float32) for shape in plan.shapes(pass_name, batch)[:2]]
    want = answer(plan.plan, pass_name, *arrays)
    source, operand = map(DeviceArray.from_numpy, arrays)

    def run(out, limit=2**32):
        plan.run(pass_name, source, operand, out=out, workspace_byte_limit=limit)
        np.testing.assert_allclose(out.numpy(), want, atol=1e-3 * np.abs(want).max())
        return last_cudnn_report()

    outs = [DeviceArray.from_numpy(np.full(want.shape, np.nan, np.float32)) for _ in range(5)]
    run(outs[0], limit=0)  # loading a kernel takes memory too
    roomy = run(outs[1])
    assert roomy.calls == 1
    if Shim.is_loaded():
        Shim().set(memory_bytes=Shim()["live_bytes"] + 2**23)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        filling = fill_memory((roomy.scratch_bytes - roomy.workspace_bytes) // 4)
        try:
            assert ["no room" in run(out).text for out in outs[2:4]] == [True, True]
        finally:
            filling.clear()
        assert run(outs[4]) == roomy
    assert ["no room" in str(warning.message) for warning in caught] == [True]
