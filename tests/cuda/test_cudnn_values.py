"""Routed layers against the float64 answer, on the real cuDNN or on its stand-in."""

import math
import zlib

import numpy as np
import pytest

from blocksparse.core import CorePlan, DeviceArray, last_cudnn_report
from blocksparse.core._cudnn_options import PREFERENCES
from blocksparse.lut import ChannelMap, CudnnRule, Plan
from tests import edge_cases
from tests.cases import DTYPES, PASSES, random_geometry, random_map
from tests.cuda.adapter import Memory
from tests.cuda.routed import EVERY_BLOCK, RoutedPlan, ScratchPool, expected_calls, routed
from tests.cuda.shim import Shim
from tests.cuda.test_huge_tensors import zeros
from tests.oracle import answer

pytestmark = pytest.mark.usefixtures("cudnn")
each_pass = pytest.mark.parametrize("pass_name", PASSES)
each_layout = pytest.mark.parametrize("channels_last", [True, False], ids=["last", "first"])

LAYERS = {
    "mixed": routed(),
    "mixed in 1-D": routed(filter_size=4, image_size=9, padding="causal", dilations=2),
    "mixed in 3-D": routed(filter_size=(2, 3, 3), image_size=(3, 6, 4), padding="same", strides=(1, 2, 2)),
    "grouped": routed(ChannelMap.grouped(16, 24, 2)),
    "shuffled": routed(ChannelMap.shuffled(16, 24, 2)),
    "dense with a small block": routed(ChannelMap([(range(8), range(8)), ([1], [2])])),
}


def all_routed(plan):
    return RoutedPlan(Plan(plan.channel_map, plan.geometry, EVERY_BLOCK))


@each_layout
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", LAYERS)
def test_a_routed_layer(name, dtype, channels_last):
    plan = RoutedPlan(LAYERS[name])
    for pass_name in PASSES:
        for fused in {False, pass_name != "updat"}:
            report = plan.report(pass_name, dtype, 2, channels_last, fused)
            assert report.calls == expected_calls(plan.plan, dtype, channels_last), report.text


@each_layout
@pytest.mark.parametrize("dtype", DTYPES)
def test_random_layers(dtype, channels_last):
    rng, kinds = np.random.default_rng(zlib.crc32(f"{dtype} {channels_last}".encode())), []
    for _ in range(200):
        rule = CudnnRule(*(int(rng.choice([1, 3, 8, 16])) for _ in range(2)), 1)
        layer = Plan(random_map(rng), random_geometry(rng), rule)
        if not layer.routing.calls or layer.weight_count * math.prod(layer.geometry.output_size) > 2e6:
            continue
        plan, batch = RoutedPlan(layer, allow_tf32=bool(rng.integers(2))), int(rng.integers(1, 4))
        reports = [plan.report(name, dtype, batch, channels_last, bool(rng.integers(2))) for name in PASSES]
        if all(report.calls for report in reports):
            kinds.append(sum(map(len, layer.routing.calls)) < len(layer.channel_map))
        if len(kinds) >= 4 and any(kinds):
            return
    pytest.fail("too few layers, or no mixed one, ran on cuDNN")


@each_pass
@pytest.mark.parametrize("prefer", PREFERENCES)
def test_each_preference_allocates_what_it_reports_within_the_limit(pass_name, prefer):
    pool = ScratchPool()
    plan = RoutedPlan(LAYERS["mixed"], prefer, limit=2**24, pool=pool)
    for _ in range(2):
        report = plan.report(pass_name, "float16")
        assert report.calls == 2 or (prefer == "no_workspace" and "no plan" in report.text)
        assert not report.calls or pool.requests[-1] == report.scratch_bytes <= 2**24
        assert prefer != "no_workspace" or report.workspace_bytes == 0


@each_pass
def test_results_repeat_bit_for_bit(pass_name):
    plans = [RoutedPlan(LAYERS["mixed"]), RoutedPlan(LAYERS["mixed"], "autotune", deterministic=True)]
    assert len({plan.run_random(pass_name, batch=8) for plan in plans * 2}) == 1
    assert last_cudnn_report().calls == 2


@pytest.mark.parametrize(("dtype", "large"), [("float16", 2048), ("bfloat16", 256)])
def test_partial_results_are_added_in_float32(dtype, large):
    """Added one at a time in the tensors' dtype, each 1 would be lost."""
    blocks = [(range(8), range(8)), (range(8), range(8)), (range(16), range(8)), ([0], [0])]
    plan = RoutedPlan(routed(ChannelMap(blocks), 1, 1))
    weights = np.zeros(plan.plan.weight_count, DTYPES[dtype])
    weights[[0, 64, 128, 256]] = large, 1, 1, 0
    assert plan.run("fprop", np.ones((1, 1, 16), DTYPES[dtype]), weights)[0, 0, 0] == large + 2
    assert last_cudnn_report().calls == 2


@each_layout
def test_a_nan_reaches_no_other_sample_and_nothing_from_an_input_in_no_block(channels_last):
    plan = RoutedPlan(LAYERS["mixed"])
    image, weights = (np.ones(shape, np.float32) for shape in plan.shapes("fprop", 3)[:2])
    image[..., 23] = image[1, 2, 2, 5] = np.nan
    image = image if channels_last else np.moveaxis(image, -1, 1).copy()
    outputs = plan.run("fprop", image, weights, activation="relu", channels_last=channels_last)
    assert np.isnan(outputs).any(axis=(1, 2, 3)).tolist() == [False, True, False]
    assert last_cudnn_report().calls == 2


@pytest.mark.parametrize("name", edge_cases.ODD_LAYERS)
def test_odd_layers(name):
    plan = all_routed(edge_cases.ODD_LAYERS[name]())
    reports = [plan.report(pass_name, batch=1) for pass_name in PASSES]
    assert all(report.calls for report in reports) or not name.endswith(("inputs", "outputs"))


@pytest.mark.parametrize("name", edge_cases.KNOWN_ANSWERS)
def test_known_answers(name):
    edge_cases.check_known_answer(all_routed, name)


def test_an_empty_batch():
    edge_cases.check_empty_batch(all_routed)


@pytest.mark.parametrize("skews", [(1, 0, 0), (0, 1, 1)])
@each_pass
def test_a_misaligned_tensor_goes_to_our_kernels(pass_name, skews):
    assert "not aligned" in RoutedPlan(LAYERS["grouped"], skews=skews).report(pass_name).text


@each_pass
def test_the_binding_passes_the_options_on(pass_name):
    plan = CorePlan(LAYERS["mixed"])
    arrays = [np.ones(shape, np.float32) for shape in plan.shapes(pass_name, 2)[:2]]
    for limit, calls in [(2**29, 2), (1000, 0)]:
        got = plan.run(pass_name, *map(DeviceArray.from_numpy, arrays), workspace_byte_limit=limit)
        assert last_cudnn_report().calls == calls
        np.testing.assert_allclose(got.numpy(), answer(plan.plan, pass_name, *arrays), atol=1e-2)


@pytest.mark.large
@each_pass
def test_an_image_of_more_than_65536_tiles(pass_name):
    plan = RoutedPlan(routed(edge_cases.dense(1, 1), (1, 3), (2900, 2900), rule=EVERY_BLOCK))
    assert len(plan.plan.mpq_tiles) > 65536
    assert plan.report(pass_name, batch=1, fused=False).calls == 1


@pytest.mark.large
@each_pass
@each_layout
def test_copies_of_a_tensor_of_more_than_2_to_the_31_elements(pass_name, channels_last):
    layer = routed(ChannelMap([([0, 2**16 - 1], [0, 1])]), 1, 2**14 + 16, rule=EVERY_BLOCK)
    plan = RoutedPlan(layer)
    call = plan.call(pass_name, "float16", channels_last, 2)
    sizes = [2 * math.prod(shape) for shape in plan.shapes(pass_name, 2)]
    source, operand, result = zeros(sizes[0]), zeros(sizes[1]), Memory(sizes[2])
    for memory, first, last in [(source, 2, 3), (operand, 5, 7), (result, np.nan, np.nan)]:
        memory.write(np.float16(first))
        memory.write(np.float16(last), memory.size - 2)
    if Shim.is_loaded() and pass_name == "bprop":
        Shim().set(edge_blocks=4)
    plan.queue(call, source, operand, result, Memory(plan.scratch_bytes(call)))
    assert last_cudnn_report().calls == 1
    assert [result.read_into(np.empty((), np.float16), at).item() for at in (0, result.size - 2)] == [10, 21]
