"""Prepared weights: a filter is packed once for each format, and gives the bits of a call that packs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from blocksparse.core import CorePlan, PreparedWeights, available_isas, force_cpu_algorithm, force_isa
from blocksparse.lut import ChannelMap
from tests.cases import DTYPES, make_plan
from tests.core.algorithms import ALGORITHMS, LANES, check, on_algorithms

PRUNED = ChannelMap.random(64, 64, 16, 0.5)


def random_arrays(plan, pass_name, batch, dtype="float32"):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(DTYPES[dtype]) for shape in plan.shapes(pass_name, batch)[:2]]


@on_algorithms(None, *ALGORITHMS)
def test_later_calls_do_not_read_the_filter_and_give_the_same_bits(isa, algorithm):
    half, texts = LANES[isa] // 2, []
    for channel_map, size, batch, strides, dtype in [
        (PRUNED, 4, 1, 1, "float32"),
        (ChannelMap.grouped(128, 128, 2), 7, 1, 1, "float32"),
        (PRUNED, 28, 3, 1, "float32"),
        (PRUNED, 9, 2, 2, "float32"),
        (PRUNED, 9, 1, 1, "bfloat16"),
        (ChannelMap.random(6 * half, 6 * half, half, 0.5), 9, 1, 1, "float16"),
        (ChannelMap.depthwise(19), 9, 1, 1, "float32"),
        (ChannelMap.banded(24, 24, 8), 5, 1, 1, "float64"),
    ]:
        plan = CorePlan(make_plan(channel_map, (3, 3), (size, size), strides=strides))
        for name in ("fprop", "bprop"):
            (source, weights), prepared = random_arrays(plan, name, batch, dtype), PreparedWeights()
            want = plan.run(name, source, weights, threads=2).tobytes()
            assert plan.run(name, source, weights, threads=2, prepared=prepared).tobytes() == want
            weights[...] = np.nan
            assert plan.run(name, source, weights, threads=2, prepared=prepared).tobytes() == want
            assert prepared.packings == 1
            texts.append(plan.explain(name, batch=batch, dtype=dtype, threads=2))
    is_private = {"private" in text for text in texts if ALGORITHMS.get(algorithm, "") in text}
    assert is_private == ({False} if algorithm == "indirect" else {False, True})


@on_algorithms("direct-packed", "indirect", "winograd-2d")
def test_other_batches_images_and_threads_use_the_same_packing():
    prepared, weights = PreparedWeights(), np.random.default_rng(1).standard_normal(PRUNED.pair_count * 9, np.float32)
    for size, batch, threads in [(7, 1, 1), (7, 5, 2), (20, 2, 3)]:
        plan = CorePlan(make_plan(PRUNED, (3, 3), (size, size)))
        source, _ = random_arrays(plan, "fprop", batch)
        got = plan.run("fprop", source, weights, threads=threads, prepared=prepared)
        np.testing.assert_array_equal(got, plan.run("fprop", source, weights))
    assert prepared.packings == 1


def test_one_filter_serves_any_mix_of_calls():
    """Whatever changes the order of the packed weights gets a packing of its own."""
    maps = [ChannelMap.grouped(32, 32, 2), ChannelMap.grouped(16, 32, 1)]  # with as many pairs
    windows = [
        ((3, 5), (8, 8), 1),
        ((3, 5), (20, 20), 1),
        ((5, 3), (20, 20), 1),
        ((3, 5), (8, 8), 2),
        ((3, 5), (1, 2), 1),
    ]
    plans = [CorePlan(make_plan(m, size, image, strides=strides)) for m in maps for size, image, strides in windows]
    rng, prepared = np.random.default_rng(0), PreparedWeights()
    weights = rng.standard_normal(512 * 15, np.float32)
    try:
        for _ in range(300):
            plan, name = plans[rng.integers(len(plans))], str(rng.choice(["fprop", "bprop"]))
            force_isa(str(rng.choice(available_isas())))
            force_cpu_algorithm(str(rng.choice(list(ALGORITHMS))))
            source = rng.standard_normal(plan.shapes(name, 2)[0], np.float32)
            got = plan.run(name, source, weights, threads=1, prepared=prepared)
            np.testing.assert_array_equal(got, plan.run(name, source, weights, threads=1))
    finally:
        force_isa(None)
        force_cpu_algorithm(None)


@on_algorithms(*ALGORITHMS)
def test_concurrent_first_calls_pack_once():
    plan = CorePlan(make_plan(ChannelMap.random(256, 256, 16, 0.5), (3, 3), (7, 7)))
    source, weights = random_arrays(plan, "fprop", 1)
    want = plan.run("fprop", source, weights).tobytes()
    with ThreadPoolExecutor(4) as pool:
        for _ in range(5):
            prepared = PreparedWeights()
            calls = [pool.submit(plan.run, "fprop", source, weights, threads=2, prepared=prepared) for _ in range(4)]
            assert {call.result().tobytes() for call in calls} == {want}
            assert prepared.packings == 1


@pytest.mark.parametrize("channels_last", [True, False])
def test_prepared_weights_give_the_float64_answer(isa, channels_last):
    plan = CorePlan(make_plan(PRUNED, (3, 3), (14, 14)))
    for name in ("fprop", "bprop"):
        check(plan, name, np.random.default_rng(0), channels_last=channels_last, prepared=PreparedWeights())
