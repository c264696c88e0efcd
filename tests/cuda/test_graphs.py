"""CUDA graphs: what may be captured, what a capture survives, and what a graph keeps alive."""

import gc

import numpy as np
import pytest

from blocksparse import core
from blocksparse.core import CorePlan, DeviceArray, PreparedWeights, _c_api
from blocksparse.core._convolution import CoreConvolution, TensorType
from blocksparse.core._spec import Spec
from blocksparse.lut import ChannelMap, Window
from tests.cases import PASSES, make_plan
from tests.cuda.routed import routed
from tests.oracle import answer

MAP = ChannelMap.random(24, 40, 8, 0.5, seed=5)
LAYER = make_plan(MAP, (3,), (9,))

pytestmark = pytest.mark.usefixtures("no_leaks", "tuning")


class Pass:
    """On small whole numbers, which every kernel sums exactly."""

    def __init__(self, layer=LAYER, pass_name="fprop"):
        rng, shapes = np.random.default_rng(0), CorePlan(layer).shapes(pass_name, 2)
        inputs = [rng.integers(-2, 3, shape).astype("float16") for shape in shapes[:2]]
        self.name, self.want = pass_name, answer(layer, pass_name, *inputs)
        self.arrays = [DeviceArray.from_numpy(array) for array in (*inputs, np.zeros(shapes[2], "float16"))]

    def run(self, plan, **options):
        plan.run(self.name, *self.arrays[:2], out=self.arrays[2], deterministic=True, **options)
        return core.last_cuda_choice()

    def assert_replays(self, shim):
        out, poison = self.arrays[2].__cuda_array_interface__["data"][0], np.full(self.want.shape, np.nan, "float16")
        _c_api.core().bs_cuda_copy(_c_api.CudaContext(), out, poison.ctypes.data, poison.nbytes)
        shim.replay_graph()
        np.testing.assert_array_equal(self.arrays[2].numpy(), self.want)


@pytest.mark.parametrize("pass_name", PASSES)
@pytest.mark.parametrize("layer", [LAYER, routed()], ids=["own", "routed"])
def test_a_capture_gets_the_plain_kernel_until_another_has_passed(shim, stand_in, layer, pass_name):
    plan, own = CorePlan(layer), Pass(layer, pass_name)
    with shim.capture(), pytest.warns(RuntimeWarning, match="a graph captures it before any call"):
        assert " on fma" in own.run(plan)
    own.assert_replays(shim)
    passed = own.run(plan)
    with shim.capture():
        assert own.run(plan) == passed and " on fma" not in passed


def test_a_plan_may_be_collected_during_a_capture(shim, stand_in):
    plans, prepared = [CorePlan(LAYER), CorePlan(routed())], PreparedWeights()
    for plan in plans:
        Pass(plan.plan).run(plan, prepared=prepared)
    with shim.capture():
        del plan, plans, prepared
        gc.collect()


def test_a_graph_outlives_its_plan_and_prepared_weights(shim):
    plan, prepared, own = CorePlan(LAYER), PreparedWeights(), Pass()
    zeros = DeviceArray.from_numpy(np.zeros(MAP.out_channels))  # in float64, so they are converted and kept
    own.run(plan, prepared=prepared, bias=zeros)
    with shim.capture():
        own.run(plan, prepared=prepared, bias=zeros)
    del plan, prepared
    gc.collect()
    own.assert_replays(shim)


def test_a_graph_outlives_the_plan_of_its_image_size(shim):
    convolution, own = CoreConvolution(Spec.for_any_size(MAP, Window((3,), padding="same"), "channels_last")), Pass()

    def run(length):
        types = {
            "source": TensorType("float16", (2, length, 24)),
            "operand": TensorType("float16", own.arrays[1].shape),
        }
        call, shape = convolution.describe("fprop", types, ())
        others = DeviceArray([2, length, 24], "float16"), own.arrays[1], DeviceArray(shape, "float16")
        arrays = own.arrays if length == 9 else others
        call.source.data, call.operand.data, call.result.data = (a.__cuda_array_interface__["data"][0] for a in arrays)
        call.backend, call.cuda.deterministic = _c_api.CUDA, True
        _c_api.core().bs_run(convolution.handle, call)

    run(9)
    with shim.capture():
        run(9)
    _c_api.core().bs_cuda_skip_checks(True)  # to be quick
    for length in range(10, 30):
        run(length)
    own.assert_replays(shim)
