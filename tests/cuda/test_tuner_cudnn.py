"""cuDNN in the tuner's race: the layer's dense and grouped equivalents, and its routes."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from blocksparse import core
from blocksparse.lut import ChannelMap, Plan
from tests.cases import PASSES, make_plan, random_epilogue, random_geometry, random_map
from tests.cuda.routed import MIXED, RoutedPlan, ScratchPool, routed
from tests.cuda.stand_in import Engine

PRUNED = make_plan(ChannelMap.random(32, 32, 8, 0.5, seed=3), (3,), (20,))
GROUPED = make_plan(ChannelMap.grouped(24, 48, 3), (3, 2), (5, 4))
FAR_APART = ChannelMap([(range(8), range(8)), (range(504, 512), range(8, 16))], 512, 512)
FAST, SLOW = Engine(microseconds=100), Engine(microseconds=5000)


@pytest.fixture(autouse=True)
def cache(stand_in, shim, tuning):
    shim.set(planted_microseconds=1, handicap_microseconds=1000)
    stand_in.script(FAST)
    return tuning


def run(plan, pass_name="fprop", dtype="float16", **options):
    plan.report(pass_name, dtype, **options)
    return core.last_cuda_choice()


@pytest.mark.parametrize("seed", range(16))
def test_the_equivalents_of_random_layers_give_their_values(seed, stand_in, shim):
    shim.set(handicap_microseconds=100_000)  # so that little is timed
    stand_in.script(SLOW)
    rng = np.random.default_rng(seed)
    for _ in range(20):
        plan = RoutedPlan(Plan(random_map(rng), random_geometry(rng)))
        options = {"dtype": ("float16", "bfloat16", "float32", "float64")[seed % 4], "channels_last": seed % 8 < 4}
        lines = [run(plan, pass_name, fused=random_epilogue(rng), **options) for pass_name in PASSES]
        if all(" on cudnn: " in line for line in lines):  # some geometries it cannot express
            return
    pytest.fail("cuDNN never won")


@pytest.mark.parametrize("pass_name", PASSES)
def test_the_fastest_engine_wins_and_is_remembered(pass_name, stand_in):
    stand_in.script(SLOW, SLOW, Engine(microseconds=50), FAST)
    assert run(RoutedPlan(PRUNED), pass_name) == f"{pass_name} on cudnn: 1 group of 32x32 channels, plan 2"
    assert set(stand_in.runs) == {0, 1, 2, 3}
    stand_in.runs.clear()
    assert RoutedPlan(PRUNED).report(pass_name, "float16").calls == 1
    assert stand_in.runs == [2, 2]  # its check, and the call


def test_another_cudnn_is_timed_anew(stand_in):
    run(RoutedPlan(PRUNED))
    stand_in.claim_version(92801)
    stand_in.script(SLOW)
    assert " on cudnn" not in run(RoutedPlan(PRUNED))


def test_a_grouped_layer_also_enters_with_its_groups(stand_in, shim):
    shim.set(handicap_microseconds=100_000)
    winners = set()
    for seed in range(8):
        shim.set(seed=seed)
        winners.add(run(RoutedPlan(GROUPED, limit=2**20 + seed), fused=False).split(": ")[1])
    assert winners == {"3 groups of 8x16 channels, plan 0", "1 group of 24x48 channels, plan 0"}


def test_routed_blocks_stay_with_our_kernels_where_those_are_faster(stand_in):
    stand_in.script(SLOW)
    report = RoutedPlan(routed(MIXED)).report("fprop", "float16")
    assert stand_in.runs and report.calls == 0 and "timing chose" in report.text


def test_routes_win_where_no_equivalent_fits_the_limit(stand_in):
    assert run(RoutedPlan(routed(FAR_APART), limit=2**20)) == "fprop on cudnn: the routed blocks"


@pytest.mark.parametrize(("prefer", "which"), [("fastest", ""), ("autotune", ", plan 1")])
def test_autotune_times_the_engines_of_the_routes_too(stand_in, prefer, which):
    stand_in.script(Engine(microseconds=200), FAST, Engine(microseconds=300))
    assert run(RoutedPlan(routed(FAR_APART), prefer, limit=2**20)) == f"fprop on cudnn: the routed blocks{which}"


def test_threads_share_a_plan_that_is_being_tuned(stand_in):
    plan = RoutedPlan(routed(MIXED))
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda seed: run(plan, seed=seed), range(8)))) == 1


def test_nothing_past_the_limit_is_timed_or_allocated(stand_in):
    stand_in.script(Engine(2**20, microseconds=1), Engine(2**16, microseconds=100))
    pool = ScratchPool()
    run(RoutedPlan(PRUNED, limit=2**17, pool=pool))
    assert set(stand_in.runs) == {1} and 2**16 < max(pool.requests) <= 2**17


@pytest.mark.parametrize("options", [{"limit": 0}, {"deterministic": True}])
def test_cudnn_is_left_out(options, stand_in):
    run(RoutedPlan(PRUNED, **options))
    assert not stand_in.runs


def test_an_equivalent_that_cannot_win_is_not_built(stand_in, shim):
    shim.set(multiprocessors=1, handicap_microseconds=0)
    run(RoutedPlan(make_plan(ChannelMap([([0], [0]), ([511], [1])], 512, 512), (15,), (64,))), dtype="float64")
    assert not stand_in.runs


def test_a_choice_made_without_room_is_not_remembered(stand_in, cache):
    stand_in.script(Engine(2**20, microseconds=100))
    assert " on cudnn" not in run(RoutedPlan(PRUNED, pool=ScratchPool(room=2**19)))
    assert " on cudnn" in run(RoutedPlan(PRUNED))


def test_our_kernels_stand_in_while_the_winner_fails_or_has_no_room(stand_in):
    winner = Engine(2**20, microseconds=100)
    stand_in.script(winner)
    plan = RoutedPlan(PRUNED, pool=ScratchPool())
    assert " on cudnn" in run(plan)
    plan.pool.room = 2**19
    assert " on cudnn" not in run(plan)
    plan.pool.room = 2**21
    stand_in.engines[0] = winner._replace(status=5000)
    assert " on cudnn" not in run(plan)
    stand_in.engines[0] = winner
    assert " on cudnn" in run(plan)


def test_an_epilogue_has_a_race_of_its_own(stand_in):
    stand_in.script(FAST)
    plan = RoutedPlan(PRUNED)
    assert " on cudnn" in run(plan, fused=False)
    stand_in.engines[0] = SLOW
    assert " on cudnn" not in run(plan, fused=True)
    assert " on cudnn" in run(plan, fused=False)


def test_a_bound_pass_takes_the_winners_scratch_and_can_be_captured(stand_in, shim):
    stand_in.script(Engine(2**20, microseconds=100))
    plan = core.CorePlan(PRUNED)
    arrays = [core.DeviceArray.from_numpy(np.ones(shape, "float16")) for shape in plan.shapes("fprop", 2)]
    bound = plan.bind("fprop", *arrays[:2], out=arrays[2])
    before = shim["live_bytes"]
    bound()
    assert shim["live_bytes"] > before + 2**19
    shim.set(capturing=1)
    bound()
    assert " on cudnn" in core.last_cuda_choice()
