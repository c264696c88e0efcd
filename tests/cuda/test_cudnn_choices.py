"""Which engine runs, in how much memory, and what happens without it. Every call's values are checked as well."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from blocksparse.core import CorePlan, DeviceArray, _c_api
from blocksparse.core._cudnn_options import PREFERENCES
from blocksparse.lut import ChannelMap
from tests.cases import DTYPES, PASSES
from tests.cuda.adapter import on_kernels
from tests.cuda.routed import RoutedPlan, ScratchPool, routed
from tests.cuda.stand_in import Engine, library_path

each_pass = pytest.mark.parametrize("pass_name", PASSES)
MIXED, GROUPED = routed(), routed(ChannelMap.grouped(16, 24, 2))
KB = 1000
EXECUTION_FAILED, DEVICE_ALLOCATION_FAILED = 5000, 4004


@each_pass
@pytest.mark.parametrize(
    ("prefer", "limit", "engine"),
    [
        ("fastest", 1000 * KB, 0),
        ("fastest", 800 * KB, 1),
        ("autotune", 800 * KB, 1),  # which times nothing here
        ("limited_workspace", 1000 * KB, 4),
        ("no_workspace", 1000 * KB, 4),
    ],
)
def test_each_preference_picks_its_engine(stand_in, pass_name, prefer, limit, engine):
    stand_in.script(*(Engine(size * KB) for size in (900, 400, 600, 100)), Engine(0, "fallback"))
    pool = ScratchPool()
    plan = RoutedPlan(GROUPED, prefer, limit, pool=pool)
    report = plan.report(pass_name)
    assert (stand_in.runs, report.workspace_bytes) == ([engine], stand_in.engines[engine].workspace_bytes)
    assert pool.requests[-1] == report.scratch_bytes and max(pool.requests) <= limit


def test_limited_workspace_takes_some_where_no_workspace_cannot(stand_in):
    stand_in.script(Engine(300), Engine(100), Engine(200))
    assert RoutedPlan(GROUPED, "limited_workspace").report().workspace_bytes == 100
    report = RoutedPlan(GROUPED, "no_workspace").report()
    assert (stand_in.runs, report.text) == ([1], "own kernels: cuDNN has no plan within 0 bytes of workspace")


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("prefer", PREFERENCES)
def test_only_autotune_may_be_nondeterministic_and_the_switch_turns_it_off(stand_in, prefer, deterministic):
    stand_in.script(Engine(0, "nondeterministic"), Engine(), Engine())
    RoutedPlan(GROUPED, prefer, deterministic=deterministic).report("updat")
    assert stand_in.runs[-1] == 0 if prefer == "autotune" and not deterministic else stand_in.runs == [1]


@pytest.mark.parametrize(
    ("dtype", "allow_tf32", "engine"), [("float32", False, 4), ("float32", True, 3), ("float16", False, 3)]
)
def test_float32_gets_the_tensor_cores_only_with_tf32_and_nothing_loses_precision(stand_in, dtype, allow_tf32, engine):
    notes = ["converts_inputs", "reduces_precision", "unbuildable", "tensor_cores", ""]
    stand_in.script(*(Engine(0, note) for note in notes))
    RoutedPlan(GROUPED, allow_tf32=allow_tf32).report(dtype=dtype)
    assert stand_in.runs == [engine]


@each_pass
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layer", [MIXED, GROUPED], ids=["mixed", "grouped"])
def test_the_limit_holds_to_the_byte(stand_in, layer, dtype, pass_name):
    stand_in.script(Engine(900_001), Engine(500_003))

    def under(limit):
        pool = ScratchPool()
        report = RoutedPlan(layer, limit=limit, pool=pool).report(pass_name, dtype)
        assert not report.calls or pool.requests == [report.scratch_bytes] <= [limit]
        return report

    first = under(2**40)
    second = under(first.scratch_bytes - 1)
    assert (under(first.scratch_bytes), under(second.scratch_bytes)) == (first, second)
    assert (first.workspace_bytes, second.workspace_bytes, under(second.scratch_bytes - 1).calls) == (
        900_001,
        500_003,
        0,
    )


@each_pass
@pytest.mark.parametrize("dtype", DTYPES)
def test_copies_count_against_the_limit_in_bytes(stand_in, dtype, pass_name):
    layer = routed(ChannelMap.shuffled(16, 16, 2), (1, 1), (8, 16))
    stand_in.script(Engine())
    need = RoutedPlan(layer, "no_workspace").report(pass_name, dtype).scratch_bytes
    # Room to align the scratch, the weights, and the shuffled side of two samples.
    assert need == 256 + (128 + 2 * 128 * 16) * np.dtype(DTYPES[dtype]).itemsize
    assert RoutedPlan(layer, "no_workspace", need).report(pass_name, dtype).calls == 1
    text = RoutedPlan(layer, "no_workspace", need - 1).report(pass_name, dtype).text
    assert text == f"own kernels: cuDNN's copies need {need} bytes, but workspace_byte_limit is {need - 1}"


@each_pass
@pytest.mark.parametrize("prefer", ["fastest", "autotune"])
def test_each_step_of_the_fallback_with_one_warning_and_a_recovery(stand_in, prefer, pass_name):
    stand_in.script(Engine(900 * KB), Engine(500 * KB), Engine())
    frugal = RoutedPlan(MIXED, "no_workspace").report(pass_name).scratch_bytes
    pool = ScratchPool()
    plan = RoutedPlan(MIXED, prefer, pool=pool)

    def with_room(room):
        pool.room, pool.requests[:], stand_in.runs[:] = room, [], []
        return plan.report(pass_name)

    report = with_room(frugal)
    preferred = pool.requests[0]
    assert (stand_in.runs, pool.requests[1:]) == ([2, 2], [frugal])
    assert f"no room for {preferred} bytes" in report.warning
    report = with_room(frugal - 1)
    assert (stand_in.runs, pool.requests[:2], report.calls, report.warning) == ([], [preferred, frugal], 0, "")
    report = with_room(preferred)
    assert (stand_in.runs[-1], pool.requests, report.warning) == (0, [preferred], "")
    assert (with_room(frugal).warning, stand_in.runs) == ("", [2, 2])


def test_without_an_engine_that_needs_no_workspace_the_fallback_is_our_kernels(stand_in):
    stand_in.script(Engine(900 * KB))
    report = RoutedPlan(MIXED, pool=ScratchPool(800 * KB)).report()
    assert (report.calls, stand_in.runs) == (0, []) and "no room" in report.warning


def test_no_memory_even_for_our_kernels_is_an_error_that_leaves_the_plan_usable(stand_in):
    stand_in.script(Engine())
    plan = RoutedPlan(MIXED, pool=ScratchPool(0))
    with pytest.raises(MemoryError, match="no room for"):
        plan.report("updat")
    plan.pool.room = 2**30
    assert plan.report("updat").calls == 2


@each_pass
@pytest.mark.parametrize("status", [EXECUTION_FAILED, DEVICE_ALLOCATION_FAILED])
def test_a_failure_within_cudnn_falls_back_and_is_not_remembered(stand_in, pass_name, status):
    stand_in.script(Engine(status=status))
    plan = RoutedPlan(MIXED)
    first, second = plan.report(pass_name), plan.report(pass_name)
    assert (first.calls, second.calls, second.warning) == (0, 0, "") and "a planted failure" in first.warning
    stand_in.engines[0] = Engine()
    assert plan.report(pass_name).calls == 2


@pytest.mark.parametrize(
    ("layer", "engines", "cause"),
    [
        (MIXED, [], "no plan"),
        (MIXED, [Engine(0, "unbuildable")], "no plan"),
        (routed(padding=[(-1, 0), (0, 0)]), [Engine()], "no negative padding"),
        (routed(dilations=(7, 1)), [Engine()], "never lands in the image"),
    ],
)
def test_without_a_plan_our_kernels_run_and_say_why(stand_in, layer, engines, cause):
    stand_in.script(*engines)
    for pass_name in PASSES:
        report = RoutedPlan(layer).report(pass_name)
        assert (report.calls, report.warning) == (0, "") and cause in report.text


@on_kernels("fma")
def test_a_forced_kernel_takes_every_block(stand_in, kernel):
    assert RoutedPlan(MIXED).report().text == "own kernels: a kernel is forced"


@each_pass
def test_a_bound_pass_keeps_to_its_stream_and_allocates_and_waits_only_at_first(stand_in, shim, no_leaks, pass_name):
    stand_in.script(Engine(100 * KB))
    gc.collect()
    descriptors, plan = stand_in.live_descriptors(), RoutedPlan(MIXED)
    arrays = [DeviceArray.from_numpy(np.ones(shape, np.float32)) for shape in plan.shapes(pass_name, 1)]
    views = [
        type("Array", (), {"__cuda_array_interface__": a.__cuda_array_interface__ | {"stream": None}}) for a in arrays
    ]
    bound = plan.bind(pass_name, *views[:2], out=views[2], stream=0x5000)
    shim.set(memory_bytes=0)
    before = [shim[name] for name in ("copies", "synchronizations", "default_stream_uses")]
    bound()
    assert [shim[name] for name in ("copies", "synchronizations", "default_stream_uses")] == before
    assert stand_in.streams == [0x5000] * 2 and stand_in.live_descriptors() > descriptors
    del plan, bound
    assert stand_in.live_descriptors() == descriptors


def test_threads_share_a_plan(stand_in):
    stand_in.script(Engine(100 * KB), Engine())
    plan = RoutedPlan(MIXED, "autotune")
    with ThreadPoolExecutor(4) as pool:
        assert [report.calls for report in pool.map(lambda seed: plan.report(seed=seed), range(8))] == [2] * 8


@pytest.mark.parametrize("option", [{"cudnn_prefer": "quickest"}, {"workspace_byte_limit": -1}], ids=str)
def test_a_bad_option_is_named_by_the_binding_and_by_the_core(stand_in, option):
    plan = RoutedPlan(MIXED)
    (name,) = option
    with pytest.raises(ValueError, match=name):
        CorePlan(MIXED).run("fprop", *(np.ones(shape) for shape in plan.shapes("fprop", 1)[:2]), **option)
    setattr(plan.context, name, -1)
    with pytest.raises(ValueError, match=f"{name} must be from 0"):
        plan.report()


IN_A_NEW_PROCESS = """
import pathlib, sys
from blocksparse.core import _c_api
_c_api.CORE_LIBRARY = pathlib.Path(sys.argv[1])
from tests.cuda.routed import RoutedPlan, routed

plan = RoutedPlan(routed())
assert "libcudnn" not in pathlib.Path("/proc/self/maps").read_text()
for name in ("fprop", "bprop", "updat"):
    report = plan.report(name)
    print(report.calls, report.warning)
"""


def reports_in_a_new_process(**variables):
    command = [sys.executable, "-c", IN_A_NEW_PROCESS, _c_api.CORE_LIBRARY]
    return subprocess.check_output(command, cwd=Path(__file__).parents[2], env=os.environ | variables, text=True)


@pytest.mark.parametrize(("library", "cause"), [("./no-such-library.so", "did not load"), ("libm.so.6", "lacks cudnn")])
def test_without_cudnn_our_kernels_run_with_one_warning(shim, library, cause):
    first, *later = reports_in_a_new_process(BLOCKSPARSE_CUDNN_LIBRARY=library).splitlines()
    assert first.startswith("0 blocksparse: large blocks cannot go to cuDNN") and cause in first
    assert later == ["0 "] * 2


def test_the_library_of_a_wheel_is_found_and_loaded_on_first_use(shim, tmp_path):
    folder = tmp_path / "nvidia" / "cudnn" / "lib"
    folder.mkdir(parents=True)
    (folder / "libcudnn.so.9").symlink_to(library_path())
    assert reports_in_a_new_process(BLOCKSPARSE_CUDNN_LIBRARY="", PYTHONPATH=str(tmp_path)) == "2 \n" * 3
