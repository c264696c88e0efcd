"""Prepared weights are packed once, and are safe on any stream and in a captured graph."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from blocksparse.core import CorePlan, DeviceArray, PreparedWeights, force_cuda_kernel
from blocksparse.lut import ChannelMap
from tests.cases import DTYPES
from tests.cuda.routed import MIXED, cudnn_tolerance, routed
from tests.oracle import answer, assert_close

GROUPED = ChannelMap.grouped(16, 24, 2)
EVICTING = 50  # more entries than a cache of the core holds


@pytest.fixture(params=["mma8", "mma32-sorted", "cudnn", "cudnn beside our kernels"])
def layers(request, gpu):
    """Makes plans that run in one of the ways that pack their weights."""
    if request.param.startswith("cudnn"):
        request.getfixturevalue("cudnn")
    elif gpu.architecture < 80:
        pytest.skip("tensor-core kernels need sm_80")
    else:
        force_cuda_kernel(request.param)
    yield lambda **geometry: CorePlan(routed(GROUPED if request.param == "cudnn" else MIXED, **geometry))
    force_cuda_kernel(None)


def on_device(array):
    """A copy that names no stream, so that no call waits for it."""
    copy = DeviceArray.from_numpy(array)
    return SimpleNamespace(__cuda_array_interface__=copy.__cuda_array_interface__ | {"stream": None}, numpy=copy.numpy)


class Call:
    """A bound pass. Every call with as many weights has the same ones, which all dtypes hold exactly."""

    def __init__(self, plan, prepared, pass_name="fprop", dtype="float16", batch=1, channels_last=True, **options):
        rng, shapes = np.random.default_rng(0), plan.shapes(pass_name, batch)
        weights, source = ((rng.integers(-64, 65, shapes[i]) / 32).astype(DTYPES[dtype]) for i in (1, 0))
        # A call that finds the prepared weights does not read its filter.
        given = np.full_like(weights, np.nan) if options.pop("poisons_filter", False) else weights

        def laid_out(image):
            return image if channels_last else np.moveaxis(image, -1, 1).copy()

        self._want = laid_out(answer(plan.plan, pass_name, source, weights))
        self._magnitude = laid_out(answer(plan.plan, pass_name, abs(source), abs(weights)))
        self._dtype, self._out = dtype, on_device(np.full_like(self._want, np.nan, DTYPES[dtype]))
        arrays = on_device(laid_out(source)), on_device(given)
        self.run = plan.bind(
            pass_name, *arrays, out=self._out, channels_last=channels_last, prepared=prepared, **options
        )

    def check(self):
        tolerance = cudnn_tolerance(self._dtype, allow_tf32=False)
        magnitude = self._magnitude.max() if tolerance["is_normwise"] else self._magnitude
        assert_close(self._out.numpy(), self._want, magnitude, tolerance["term_error"])

    def run_and_check(self):
        self.run()
        self.check()


@pytest.mark.parametrize("pass_name", ["fprop", "bprop"])
def test_other_batches_images_and_plans_use_the_first_packing(layers, pass_name):
    plan, prepared = layers(), PreparedWeights()
    Call(plan, prepared, pass_name).run_and_check()
    packings = prepared.packings
    for later, batch in [(plan, 1), (plan, 3), (layers(image_size=(7, 4)), 1)]:
        Call(later, prepared, pass_name, batch=batch, poisons_filter=True).run_and_check()
    assert prepared.packings == packings > 0


def test_no_call_gets_a_packing_that_was_made_for_another_use(layers):
    prepared = PreparedWeights()
    Call(layers(image_size=(1, 6)), prepared).run_and_check()  # on which some taps never land
    for options in ({}, {"pass_name": "bprop"}, {"dtype": "bfloat16"}, {"channels_last": False}):
        Call(layers(), prepared, **options).run_and_check()
    Call(layers(strides=2), prepared, "bprop").run_and_check()
    Call(layers(filter_size=(2, 3)), prepared).run_and_check()


def test_each_kernel_map_and_routing_has_its_own_packing(cudnn, gpu):
    prepared = PreparedWeights()
    try:
        for kernel in [None, *["mma8", "mma16", "mma8-sorted"] * (gpu.architecture >= 80)]:
            force_cuda_kernel(kernel)
            for channel_map in (GROUPED, ChannelMap.shuffled(16, 24, 2), ChannelMap.grouped(24, 16, 2)):
                Call(CorePlan(routed(channel_map)), prepared).run_and_check()
    finally:
        force_cuda_kernel(None)


def test_the_first_call_waits_for_its_packing_and_later_ones_on_any_stream_only_launch(layers, shim, no_leaks):
    plan, prepared = layers(), PreparedWeights()

    def counts(call):
        names = ("launches", "synchronizations", "default_stream_uses")
        before = np.array([shim[name] for name in names])
        call.run()
        used = (np.array([shim[name] for name in names]) - before).tolist()
        call.check()
        return used

    Call(plan, None).run()
    launches, *others = counts(Call(plan, None, stream=0x5000))
    assert others == [0, 0]
    first = counts(Call(plan, prepared, stream=0x5000))
    assert first == [launches, prepared.packings, 0]
    assert counts(Call(plan, prepared, stream=0x6000)) == [launches - prepared.packings, 0, 0]


def test_threads_pack_once(layers):
    plan, alone, together = layers(), PreparedWeights(), PreparedWeights()
    Call(plan, alone).run()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(Call.run_and_check, [Call(plan, together) for _ in range(4)]))
    assert together.packings == alone.packings


@pytest.mark.parametrize("obstacle", [{"capturing": 1}, {"memory_bytes": 0}], ids=str)
def test_a_call_that_can_keep_nothing_packs_into_its_scratch(layers, shim, obstacle):
    plan, prepared = layers(), PreparedWeights()
    Call(plan, None).run()
    call, usual = Call(plan, prepared), {name: shim[name] for name in obstacle}
    shim.set(**obstacle)
    call.run()
    shim.set(**usual)
    call.check()
    assert prepared.packings == 0
    call.run_and_check()
    assert prepared.packings > 0
