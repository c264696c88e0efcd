"""The PyCUDA runner: on PyCUDA where there is a GPU, and behind a stand-in on the shim."""

import doctest
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from blocksparse import core
from blocksparse.core import _pycuda_runner
from blocksparse.lut import ChannelMap, inspector
from blocksparse.pycuda_runner import Runner
from tests.cases import DTYPES, PASSES, make_plan
from tests.cuda.pycuda_stand_in import MILLISECONDS_PER_LAUNCH, Driver
from tests.cuda.shim import Shim
from tests.oracle import answer

PLAN = make_plan(ChannelMap.grouped(16, 8, 2), (3, 2), (5, 4), strides=(2, 1))


@pytest.fixture
def driver(gpu, monkeypatch):
    if not Shim.is_loaded():
        return pytest.importorskip("pycuda.driver")
    monkeypatch.setitem(sys.modules, "pycuda.driver", Driver())
    return sys.modules["pycuda.driver"]


def inputs(pass_name, dtype="float32", batch=2):
    """Small whole numbers, whose sums are exact in every dtype."""
    shapes, rng = core.CorePlan(PLAN).shapes(pass_name, batch), np.random.default_rng(0)
    return [rng.integers(-2, 3, shape).astype(DTYPES[dtype]) for shape in shapes[:2]]


@pytest.mark.usefixtures("driver")
class TestOnAnyDriver:
    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize("pass_name", PASSES)
    def test_every_pass(self, pass_name, dtype):
        arrays = inputs(pass_name, dtype)
        result = Runner(PLAN).run(pass_name, *arrays)
        assert result.dtype == DTYPES[dtype]
        np.testing.assert_array_equal(result.astype(np.float64), answer(PLAN, pass_name, *arrays))

    def test_a_view_that_is_channels_first_with_bias_and_relu(self):
        (images, weights), bias = inputs("fprop"), np.arange(8, dtype=np.float32)
        result = Runner(PLAN).run(
            "fprop", np.moveaxis(images, -1, 1), weights, bias=bias, activation="relu", channels_last=False
        )
        wanted = np.maximum(answer(PLAN, "fprop", images, weights) + bias, 0)
        np.testing.assert_array_equal(np.moveaxis(result, 1, -1), wanted)

    def test_a_scale_and_a_residual_are_copied_to_the_gpu_too(self):
        sums, scale = answer(PLAN, "fprop", *inputs("fprop")), np.arange(8, dtype=np.float32)
        residual = np.random.default_rng(1).integers(-9, 9, sums.shape).astype(np.float32)
        result = Runner(PLAN).run("fprop", *inputs("fprop"), scale=scale, residual=residual, activation="relu6")
        np.testing.assert_array_equal(result, np.clip(scale * sums + residual, 0, 6))

    def test_the_inspector_runs_a_plan(self):
        rows = inspector.run(PLAN, "cuda", batch=2, dtype="float16", repeats=2)
        assert [row["is_right"] and 0 < row["error"] < 1e-3 and row["seconds"] > 0 for row in rows] == [True] * 3

    def test_an_empty_batch(self):
        assert Runner(PLAN).run("fprop", *inputs("fprop", batch=0)).shape == (0, 3, 4, 8)
        assert Runner(PLAN).run("updat", *inputs("updat", batch=0)).tolist() == [0] * PLAN.weight_count

    def test_timing_gives_the_result_and_each_repeat(self):
        timing = Runner(PLAN).time("bprop", *inputs("bprop"), repeats=3)
        np.testing.assert_array_equal(timing.result, answer(PLAN, "bprop", *inputs("bprop")))
        assert len(timing.seconds) == 3 and min(timing.seconds) > 0

    def test_the_example(self):
        text = Runner.__doc__.replace("# doctest: +SKIP", "")
        example = doctest.DocTestParser().get_doctest(text, dict(vars(_pycuda_runner)), "", "", 0)
        assert tuple(doctest.DocTestRunner().run(example)) == (0, 3)


def test_the_events_hold_one_call_each(shim, driver):
    before = shim["launches"]
    timing = Runner(PLAN).time("updat", *inputs("updat"), repeats=4)
    assert timing.seconds == [(shim["launches"] - before) / 5 * MILLISECONDS_PER_LAUNCH / 1e3] * 4


def test_the_chosen_device_is_used(shim, driver, no_leaks, monkeypatch):
    shim.set(devices=2)
    allocate, devices = driver.mem_alloc, set()
    monkeypatch.setattr(driver, "mem_alloc", lambda size: devices.add(driver.contexts[-1].ordinal) or allocate(size))
    result = Runner(PLAN, device=1).run("fprop", *inputs("fprop"))
    np.testing.assert_array_equal(result, answer(PLAN, "fprop", *inputs("fprop")))
    assert devices == {1}


def test_bad_input_leaves_no_memory_and_no_context(shim, driver, no_leaks):
    images, weights = inputs("fprop")
    for arguments, error, message in [
        (("fprop", images, weights[1:]), ValueError, "filter must be a vector of"),
        (("fprop", images.astype(object), weights), ValueError, "dtype of source"),
        (("fprop", images.tolist(), weights), TypeError, "source must be a NumPy array"),
        (("forward", images, weights), ValueError, "pass must be one of"),
    ]:
        with pytest.raises(error, match=message):
            Runner(PLAN).run(*arguments)
        assert not driver.contexts
    with pytest.raises(ValueError, match="repeats must be"):
        Runner(PLAN).time("fprop", images, weights, repeats=0)


def test_without_a_device_pycuda_is_not_started(shim, driver):
    shim.set(devices=0)
    with pytest.raises(core.UnavailableError, match="no CUDA-capable device"):
        Runner(PLAN)
    assert not driver.is_initialized


def test_without_pycuda_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pycuda.driver", None)
    with pytest.raises(ImportError, match=r"pip install '\.\[pycuda\]'"):
        Runner(PLAN)


def test_a_second_thread_frees_what_it_makes(shim, driver):
    runner = Runner(PLAN)
    with ThreadPoolExecutor(1) as second_thread:
        result = second_thread.submit(runner.run, "fprop", *inputs("fprop")).result()
    np.testing.assert_array_equal(result, answer(PLAN, "fprop", *inputs("fprop")))
    assert driver.leaks == 0
