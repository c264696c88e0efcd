"""Only a candidate that has given the plain kernel's result may run, however it was picked."""

import os
import re
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

from blocksparse import core
from blocksparse.core import _c_api
from blocksparse.lut import ChannelMap, Plan
from tests.cases import DTYPES, PASSES, check_pass, make_plan, pruned_map, random_epilogue, random_geometry, random_map
from tests.cuda.adapter import OnDevice
from tests.cuda.routed import RoutedPlan, ScratchPool, cudnn_tolerance, routed
from tests.cuda.shim import FAULTS
from tests.cuda.stand_in import Engine

LAYER = make_plan(ChannelMap.random(32, 32, 8, 0.5, seed=3), (3,), (20,))
SYMPTOMS = {
    "wrong values": r"\d+ of its \d+ results are wrong, and the first is (sample|weight) .*: -?\d.* for -?\d",
    "unwritten": r"results are wrong, and the first is .*: (unwritten|-?nan) for -?\d",
    "no launch": "too many resources requested for launch",
    "lost arrival": "it gave up waiting at a barrier",
    "write outside": "it wrote outside its (result|scratch)",
}

pytestmark = pytest.mark.usefixtures("tuning")


def run(plan, pass_name="fprop", fused=False, **options):
    """Holds a call to the float64 answer. Returns what ran, and its warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        options = {"workspace_byte_limit": 0, **options}
        check_pass(plan, pass_name, np.random.default_rng(0), "float16", fused=fused, **options)
    return core.last_cuda_choice(), [str(warning.message) for warning in caught]


def plant(shim, fault, pass_name="fprop", **options):
    """In the main kernel of what the call would choose. Returns that choice, which it has left in the cache."""
    shim.set(planted_microseconds=500)  # so that only a few are timed
    plan = OnDevice(LAYER)
    line, _ = run(plan, pass_name, **options)
    shim.set(most_shared_bytes=0)
    run(plan, pass_name, **options)
    shim.set(faulty_shape=shim["largest_shape"], fault=FAULTS.index(fault))
    return line


def assert_dropped(line, fault, messages):
    [message] = [message for message in messages if f'"{line}"' in message]
    assert "32 to 32 channels" in message and re.search(SYMPTOMS[fault], message), message
    assert len(set(messages)) == len(messages)


@pytest.mark.parametrize("pass_name", PASSES)
@pytest.mark.parametrize("fault", ["wrong values", "unwritten", "no launch"])
@pytest.mark.parametrize("is_cached", [False, True])
def test_a_faulty_winner_loses_with_one_warning(shim, tuning, fault, pass_name, is_cached):
    faulty = plant(shim, fault, pass_name)
    [file] = tuning.rglob("*/*")
    if not is_cached:
        file.unlink()
    plan = OnDevice(LAYER)
    line, messages = run(plan, pass_name)
    assert line != faulty and file.read_text() == line + "\n"
    assert_dropped(faulty, fault, messages)
    launches = shim["faulty_launches"]
    assert run(plan, pass_name) == (line, [])
    assert run(plan, pass_name, fused=True)[0] != faulty and shim["faulty_launches"] == launches


@pytest.mark.parametrize("fault", SYMPTOMS)
@pytest.mark.parametrize("switch", ["deterministic", "environment"])
def test_what_is_not_timed_is_checked_all_the_same(shim, tuning, monkeypatch, fault, switch):
    if switch == "environment":
        monkeypatch.setenv("BLOCKSPARSE_CUDA_TUNING", "0")
    options = {"deterministic": switch == "deterministic"}
    faulty = plant(shim, fault, **options)
    assert " on persistent" in faulty
    line, messages = run(OnDevice(LAYER), **options)
    assert line != faulty and " on fma" not in line and not tuning.exists()
    assert_dropped(faulty, fault, messages)
    assert [trial.seconds for trial in core.last_cuda_trials()] == [None] * (len(messages) + 1)


IN_A_NEW_PROCESS = """
import pathlib, sys
from blocksparse.core import _c_api
_c_api.CORE_LIBRARY = pathlib.Path(sys.argv[1])
from tests.cuda.shim import Shim
from tests.cuda.test_checks import LAYER, OnDevice, run

Shim().set(**dict(zip(["seed", "fault", "faulty_shape"], map(int, sys.argv[2:]))))
print(*run(OnDevice(LAYER)), Shim()["faulty_launches"], sep="\\n")
"""


def test_a_second_process_does_not_pick_up_a_loser(shim):
    faulty = plant(shim, "wrong values")
    line, _ = run(OnDevice(LAYER))
    settings = [str(shim[name]) for name in ("seed", "fault", "faulty_shape")]
    command = [sys.executable, "-c", IN_A_NEW_PROCESS, _c_api.CORE_LIBRARY, *settings]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2], env=os.environ, text=True)
    assert printed.splitlines() == [line, "[]", "0"] and line != faulty


def test_the_cache_of_a_release_that_checked_nothing_is_not_read(shim, tuning):
    plant(shim, None)
    [folder] = tuning.iterdir()
    folder.rename(tuning / "cuda-choices-1")
    run(OnDevice(LAYER))
    assert sum(trial.seconds is not None for trial in core.last_cuda_trials()) > 1


def test_a_forced_kernel_that_is_wrong_is_an_error(shim):
    core.force_cuda_kernel("mma8:0")
    plant(shim, "wrong values")
    with pytest.raises(core.UnavailableError, match=SYMPTOMS["wrong values"]):
        run(OnDevice(LAYER))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # no array can be freed any more
def test_a_candidate_that_ruins_the_context_is_named(shim):
    faulty = plant(shim, "lost context")
    with pytest.raises(RuntimeError, match=re.escape(f'the GPU failed while it ran "{faulty}"')):
        run(OnDevice(LAYER))


def test_a_stall_after_the_check_is_an_error_and_no_wrong_result(shim):
    plan = OnDevice(LAYER)
    run(plan, deterministic=True)
    plant(shim, "lost arrival", deterministic=True)
    with pytest.raises(RuntimeError, match="trapped"):
        run(plan, deterministic=True)


@pytest.mark.parametrize("pass_name", PASSES)
@pytest.mark.parametrize("fault", [{"notes": "wrong"}, {"status": 5000}], ids=str)
def test_a_faulty_engine_of_cudnn_loses_to_the_next(shim, stand_in, fault, pass_name):
    shim.set(planted_microseconds=1, handicap_microseconds=100_000)
    stand_in.script(Engine(microseconds=1, **fault), Engine(microseconds=100))
    line, messages = run(OnDevice(LAYER), pass_name, workspace_byte_limit=2**20)
    assert line == f"{pass_name} on cudnn: 1 group of 32x32 channels, plan 1" and stand_in.runs.count(0) == 1
    assert ["channels, plan 0" in message for message in messages] == [True]


def test_wrong_routes_are_not_run_untimed(stand_in, capfd):
    stand_in.script(Engine(notes="wrong"))
    plan = RoutedPlan(routed(), deterministic=True)
    assert [plan.report().calls, plan.report().calls, len(stand_in.runs)] == [0, 0, 2]  # the routes have two calls
    assert capfd.readouterr().err.count('dropped "fprop on cudnn: the routed blocks"') == 1


def test_without_room_for_a_check_the_plain_kernel_runs_until_there_is(shim, capfd):
    shim.set(planted_microseconds=100_000)
    plan = RoutedPlan(LAYER, limit=0, pool=ScratchPool(4096))
    for room, kernel in [(4096, "fma"), (4096, "fma"), (2**30, "persistent")]:
        plan.pool.room = room
        plan.report("fprop", "float16")
        assert f" on {kernel}" in core.last_cuda_choice()
    assert capfd.readouterr().err.count("no room to check") == 1


def test_each_epilogue_and_alignment_is_checked_apart(gpu):
    plan, checks = RoutedPlan(LAYER, limit=0, deterministic=True), []
    for fused, skews in [(False, (0, 0, 0)), (True, (0, 0, 0)), (True, (1, 0, 0)), (True, (0, 0, 0))]:
        plan.skews = skews
        plan.report("fprop", "float16", fused=fused)
        checks.append(len(core.last_cuda_trials()))
    assert checks == [1, 1, 1, 0]


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.real_gpu) for seed in range(8, 64))]
)
def test_no_sound_candidate_is_dropped(seed, cudnn):
    rng, dtype = np.random.default_rng(seed), [*DTYPES][seed % 4]
    plan = OnDevice(Plan((pruned_map, random_map)[seed // 4 % 2](rng), random_geometry(rng)))
    options = {"allow_tf32": bool(rng.integers(2)), "channels_last": rng.random() < 0.75}
    for pass_name in PASSES:
        tolerance = cudnn_tolerance(dtype, options["allow_tf32"])
        check_pass(plan, pass_name, rng, dtype, fused=random_epilogue(rng), **options, **tolerance)
        trials = core.last_cuda_trials()
        assert trials and [trial for trial in trials if trial.fault] == []
