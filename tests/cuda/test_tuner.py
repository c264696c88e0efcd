"""The choice of a kernel by timing. On the shim each shape of launch takes a planted time."""

import numpy as np
import pytest

from blocksparse import core
from blocksparse.lut import ChannelMap
from tests.cases import PASSES, make_plan
from tests.cuda.adapter import GpuPlan
from tests.cuda.stand_in import Engine

PLAN = make_plan(ChannelMap.random(32, 32, 8, 0.5, seed=3), (3,), (20,))


@pytest.fixture(autouse=True)
def cache(tuning):
    return tuning


@pytest.fixture
def clock(shim):
    shim.set(planted_microseconds=300)
    return shim


def files_in(cache):
    return [path for path in cache.rglob("*") if path.is_file()]


def run(plan, pass_name="fprop"):
    """Checks the values, and returns what ran."""
    plan.check(pass_name, np.random.default_rng(0))
    return core.last_cuda_choice()


def counted(shim, counter, plan, pass_name="fprop"):
    before = shim[counter]
    run(plan, pass_name)
    return shim[counter] - before


def is_tuned(plan):
    """Whether its next call times any candidate."""
    run(plan)
    return any(trial.seconds for trial in core.last_cuda_trials())


@pytest.mark.parametrize("pass_name", PASSES)
def test_the_call_that_tunes_is_right_and_its_choice_stays(pass_name, cache):
    plan = GpuPlan(PLAN)
    assert run(plan, pass_name) == run(plan, pass_name) == run(GpuPlan(PLAN), pass_name)
    assert [file.read_text() for file in files_in(cache)] == [core.last_cuda_choice() + "\n"]


@pytest.mark.parametrize("pass_name", PASSES)
def test_the_fastest_wins(pass_name, clock, stand_in, monkeypatch, cache):
    stand_in.script(Engine(microseconds=10_000))

    def under(seed, tuning):
        clock.set(seed=seed, planted_microseconds=10)  # so short that every finalist gets its turn
        monkeypatch.setenv("BLOCKSPARSE_CUDA_TUNING", tuning)
        monkeypatch.setenv("BLOCKSPARSE_CACHE_DIR", str(cache / str(seed)))
        plan = GpuPlan(PLAN)
        plan.context.workspace_byte_limit = 2**30
        return run(plan, pass_name), counted(clock, "planted_clock", plan, pass_name)

    seeds = range(4)
    tuned = [under(seed, "1") for seed in seeds]
    winners = {line for line, _ in tuned} | {under(0, "0")[0]}
    assert len(winners) > 1
    # Whatever wins under some times is a finalist under all, and then the chosen one must be no slower.
    for line in winners:
        force_candidate(line, pass_name)
        for seed, (_, least) in zip(seeds, tuned, strict=True):
            forced_line, time = under(seed, "0")
            assert forced_line == line and time >= least


def force_candidate(line, pass_name):
    kernel = line.split()[2].rstrip(":")
    for rank in range(100):
        core.force_cuda_kernel(f"{kernel}:{rank}")
        if GpuPlan(PLAN).choice(pass_name, "float16", batch=2).text == line:
            return


def test_a_slow_layer_is_not_tuned_for_long(clock):
    clock.set(planted_microseconds=200_000)
    plan = GpuPlan(PLAN)
    run(plan)
    assert len(core.last_cuda_trials()) == 1


def test_a_file_spares_the_timing_on_the_same_driver_alone(clock):
    assert is_tuned(GpuPlan(PLAN))
    assert not is_tuned(GpuPlan(PLAN))
    clock.set(driver_version=13010)
    assert is_tuned(GpuPlan(PLAN))


@pytest.mark.parametrize("damage", [b"", b"fprop on mma8", b"\xff\0" * 5000])
def test_a_damaged_file_is_replaced(damage, clock, cache):
    line = run(GpuPlan(PLAN))
    [file] = files_in(cache)
    file.write_bytes(damage)
    assert is_tuned(GpuPlan(PLAN))
    assert file.read_text() == line + "\n"


def test_a_cache_that_cannot_be_written_costs_only_time(clock, cache):
    cache.write_text("not a folder")
    assert is_tuned(GpuPlan(PLAN)) and is_tuned(GpuPlan(PLAN))


def test_determinism_leaves_the_choice_to_the_cost_model(clock, cache):
    plan = GpuPlan(PLAN)
    plan.context.deterministic = True
    assert not is_tuned(plan) and not cache.exists()
    assert run(plan) == plan.choice("fprop", "float16", batch=2).text


def test_tuning_waits_until_a_capture_has_ended(clock, cache):
    plan = core.CorePlan(PLAN)
    arrays = [core.DeviceArray.from_numpy(np.ones(shape, "float16")) for shape in plan.shapes("fprop", 2)]
    bound = plan.bind("fprop", *arrays[:2], out=arrays[2])
    with clock.capture(), pytest.warns(RuntimeWarning, match="plain kernel"):
        bound()
    assert not cache.exists()
    bound()
    assert files_in(cache)


def test_the_losers_tables_are_freed(no_leaks, clock):
    run(GpuPlan(PLAN))


def test_bad_settings_are_named(monkeypatch):
    with pytest.raises(ValueError, match='the kernel is "mma8:-1"'):
        core.force_cuda_kernel("mma8:-1")
    core.force_cuda_kernel("fma:99")
    with pytest.raises(core.UnavailableError, match="none is number 99"):
        run(GpuPlan(PLAN))
    core.force_cuda_kernel(None)
    monkeypatch.setenv("BLOCKSPARSE_CUDA_TUNING", "off")
    with pytest.raises(ValueError, match='BLOCKSPARSE_CUDA_TUNING must be 0 or 1, got "off"'):
        run(GpuPlan(PLAN))
