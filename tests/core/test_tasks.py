"""How a call's work is cut up: into buffers and register tiles, and over a pool of threads."""

import ctypes
import re
from functools import partial

import numpy as np
import pytest

from blocksparse.core import CorePlan, PreparedWeights, _c_api
from blocksparse.lut import ChannelMap
from tests.cases import make_plan
from tests.core.algorithms import LANES, check, on_algorithms
from tests.core.test_call import call_of, execute


@on_algorithms("indirect")
@pytest.mark.parametrize("outputs", [4, 7, 8, 12, 16])
def test_folded_tiles_of_each_width(isa, algorithm, outputs):
    rng = np.random.default_rng(0)
    for filter_size, strides in ((1, 1), 1), ((3, 3), 2):
        channel_map = ChannelMap.random(48, 4 * outputs, (8, outputs), 0.4, seed=1)
        text = check(CorePlan(make_plan(channel_map, filter_size, (7, 9), strides=strides)), "fprop", rng, fused=True)
        assert ("folded" in text) == (4 < LANES[isa] >= outputs)


@on_algorithms("indirect")
@pytest.mark.parametrize("channel_map", [ChannelMap.grouped(8, 40, 1), ChannelMap.depthwise(16)])
def test_every_number_of_positions(isa, algorithm, channel_map):
    rng = np.random.default_rng(0)
    for length in [*range(1, 50), 96, 97, 192, 193, 385]:
        check(CorePlan(make_plan(channel_map, (2,), (length,))), "fprop", rng, batch=1)


@on_algorithms("direct-packed", "winograd-1d")
def test_four_results_fold_a_last_vector_of_few_positions(isa, algorithm):
    rng, channel_map, lanes = np.random.default_rng(0), ChannelMap.random(12, 12, 4, 0.6), LANES[isa]
    widths = [vectors * lanes + rest for vectors in range(1, 9) for rest in (1, lanes // 4, lanes // 4 + 1)]
    height = 4 if algorithm == "winograd-1d" else 1  # one row of vectors either way
    plans = [CorePlan(make_plan(channel_map, (3, 1), (height, width))) for width in widths]
    for name in ("fprop", "bprop"):
        texts = [check(plan, name, rng, batch=1, fused=True) for plan in plans]
        assert any("the last folded" in text for text in texts) == (lanes >= 8)


# Of a ResNet-50 at a quarter of its density: (inputs, outputs, filter size, image size).
BATCH_1_LAYERS = [
    (64, 256, 1, 56),
    (64, 64, 3, 56),
    (512, 128, 1, 28),
    (128, 128, 3, 28),
    (256, 1024, 1, 14),
    (256, 256, 3, 14),
    (2048, 512, 1, 7),
    (512, 512, 3, 7),
]


@pytest.mark.parametrize(("inputs", "outputs", "taps", "size"), BATCH_1_LAYERS)
def test_a_single_image_keeps_most_of_16_threads_busy(inputs, outputs, taps, size):
    plan = CorePlan(make_plan(ChannelMap.random(inputs, outputs, 16, 0.25), (taps, taps), (size, size)))
    text = plan.explain("fprop", batch=1, dtype="float32", threads=16)
    tasks, threads, slices = map(int, re.search(r"(\d+) tasks on (\d+) threads(?:, in (\d+) slices)?", text).groups(1))
    assert tasks * slices / -(-tasks * slices // threads) >= 12, text


@on_algorithms("direct-packed", "winograd-1d")
@pytest.mark.parametrize("threads", [2, 3, 7])
def test_slices_give_the_bits_of_whole_tasks(isa, algorithm, threads):
    rng = np.random.default_rng(0)
    plan = CorePlan(make_plan(ChannelMap.random(96, 224, 4, 0.3), (3, 3), (7, 7)))
    assert "slices" in plan.explain("fprop", batch=1, dtype="float32", threads=2)
    for name in ("fprop", "bprop"):
        check(plan, name, rng, batch=1, fused=True)
        source, weights, result = (rng.standard_normal(shape, "f4") for shape in plan.shapes(name, 1))
        for prepared in (None, PreparedWeights()):
            result.fill(np.nan)
            plan.run(name, source, weights, out=result, threads=threads, prepared=prepared)
            np.testing.assert_array_equal(result, plan.run(name, source, weights, threads=1))


def test_helpers_follow_calls_that_come_back_to_back():
    rng, calls = np.random.default_rng(0), []
    for threads, size in [(4, 14), (2, 28), (1, 7), (6, 14), (3, 20)]:
        plan = CorePlan(make_plan(ChannelMap.random(128, 128, 16, 0.25), (1, 1), (size, size)))
        source, weights = (rng.standard_normal(shape, "f4") for shape in plan.shapes("fprop", 1)[:2])
        calls.append((partial(plan.run, "fprop", source, weights), threads))
    wanted = [run(threads=1) for run, _ in calls] * 20
    results = [np.full_like(own, np.nan) for own in wanted]
    for (run, threads), result in zip(calls * 20, results, strict=True):
        run(out=result, threads=threads)
    for result, own in zip(results, wanted, strict=True):
        np.testing.assert_array_equal(result, own)


@pytest.mark.parametrize("helpers_come", ["at once", "too late"])
def test_a_pool_may_run_its_helpers_at_any_time(helpers_come):
    layer, rng = make_plan(ChannelMap.random(256, 256, 16, 0.25), (1, 1), (28, 28)), np.random.default_rng(0)
    source, weights, result = (rng.standard_normal(shape, "f4") for shape in CorePlan(layer).shapes("fprop", 1))
    submitted, task_type = [], ctypes.CFUNCTYPE(None, ctypes.c_void_p)

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, task_type, ctypes.c_void_p)
    def submit(_, task, argument):
        submitted.append(lambda: task(argument))
        if helpers_come == "at once":
            submitted[-1]()

    call = call_of(source=source, operand=weights, result=result)
    call.threads = _c_api.Threads(16, None, ctypes.cast(submit, _c_api.Submit))
    np.testing.assert_array_equal(execute(call, layer), CorePlan(layer).run("fprop", source, weights, threads=1))
    assert len(submitted) > 8
    result.fill(0)
    for helper in submitted * (helpers_come == "too late"):
        helper()
    assert not result.any()
