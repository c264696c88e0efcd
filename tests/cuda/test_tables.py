"""The kernels follow the planner's tables: altering one alters the result."""

import ctypes

import numpy as np
import pytest

from blocksparse.core._c_api import Allocator, CudaContext, PlanInfo, core
from blocksparse.lut import ChannelMap
from blocksparse.lut.layouts import LAYOUTS
from blocksparse.lut.magic import magic
from tests.cases import PASSES, make_plan
from tests.cuda.adapter import GpuPlan, Memory, on_kernels
from tests.tables import SENT_TABLES, with_tables

# Two equal blocks, and two equal axes with several tiles.
LAYER = make_plan(ChannelMap.grouped(6, 10, 2), (3, 3), (26, 26), strides=2)
each_family = on_kernels("fma", "mma8", "mma16-sorted")


def swap(first, second, column=0):
    def alter(table):
        table[[first, second], column] = table[[second, first], column]

    return alter


def put(place, value):
    def alter(table):
        table[place] = value

    return alter


def passes_of(name):
    return ["bprop"] if name.startswith(("bprop", "dhw")) else ["fprop", "updat"]


def cases(alterations):
    return [
        pytest.param(name, alter, pass_name, id=f"{name}-{number}-{pass_name}")
        for number, (name, alter, *passes) in enumerate(alterations)
        for pass_name in passes or passes_of(name)
    ]


def table_within(part, name):
    """A writable view of a table in the bytes of a plan (docs/internals/plan.md)."""
    words = np.frombuffer(part, np.uint32)
    entries = words[3 : 3 + 4 * words[2]].reshape(-1, 4)
    ((_, first, rows, columns),) = entries[entries[:, 0] == LAYOUTS[name].number]
    return words[first : first + rows * columns].reshape(rows, columns)


def result(plan, pass_name):
    return plan.run_random(pass_name, batch=1)


VALID = [
    ("ck_lut", swap(0, 1)),
    ("ck_lut", swap(3, 4), "bprop"),
    *((f"{way}_{table}", swap(0, 1)) for way in ("fprop", "bprop") for table in ("grid", "results", "links", "places")),
    *((f"{way}_lut", swap(-1, -2)) for way in ("mpq", "dhw")),  # taps
    *((f"{way}_lut", put(np.s_[-1, 3], 0)) for way in ("mpq", "dhw")),  # a count
    ("mpq_lut", put(np.s_[-2, 2], 0)),  # a first source
]


@pytest.mark.parametrize(("name", "alter", "pass_name"), cases(VALID))
@each_family
def test_a_valid_alteration(kernel, name, alter, pass_name):
    table = LAYER.tables[name].copy()
    alter(table)
    got = result(GpuPlan(with_tables(LAYER, **{name: table})), pass_name)
    assert got != result(GpuPlan(LAYER), pass_name)
    assert np.isfinite(np.frombuffer(got, np.float16)).all()


@each_family
def test_a_run_moved_to_another_phase(kernel):
    runs, phases = LAYER.dhw_lut.copy(), LAYER.tables["dhw_phases"].copy()
    phases[-2] -= 1
    runs[phases[-2, 0], 1] += 1
    altered = GpuPlan(with_tables(LAYER, dhw_lut=runs, dhw_phases=phases))
    assert result(altered, "bprop") != result(GpuPlan(LAYER), "bprop")


# The validator allows these no other values that would change a result. All of them keep the kernels in bounds.
PINNED = [
    *((f"{way}_tiles", put(0, 1)) for way in ("mpq", "dhw")),
    *((f"{way}_axes", put(np.s_[2, 1], 12 if way == "dhw" else 25)) for way in ("mpq", "dhw")),  # a source size
    *((f"{way}_magic", put(2, magic(1))) for way in ("mpq", "dhw")),  # by a tile's length
    *((f"{way}_magic", put(np.s_[3:6, 1], 0)) for way in ("mpq", "dhw")),  # the multipliers for the counts of tiles
    ("magic_trs", put(2, magic(2)), "updat"),
]


@pytest.mark.parametrize(("name", "alter", "pass_name"), cases(PINNED))
@each_family
def test_an_alteration_after_validation(kernel, name, alter, pass_name):
    plan, info = GpuPlan(LAYER), PlanInfo()
    core().bs_plan_describe(plan.handle, None, info)
    alter(table_within((ctypes.c_char * info.image_tables.size).from_address(info.image_tables.data), name))
    assert result(plan, pass_name) != result(GpuPlan(LAYER), pass_name)


class Pool:
    """An allocator for tables, which shows where they went."""

    def __init__(self):
        self.live = {}
        self._functions = (
            ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(self._allocate),
            ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(lambda _, address: self.live.pop(address)),
        )
        self.allocator = Allocator(id(self), *(ctypes.cast(f, ctypes.c_void_p) for f in self._functions))

    def _allocate(self, _, size):
        memory = Memory(size)
        self.live[memory.address] = memory
        return memory.address


POOL = Pool()  # outlives the plans of a test that fails
UPLOADED = [("updat_grid", swap(0, 1), "updat"), ("block_lut", swap(0, 1, column=3), *PASSES)]


@pytest.mark.parametrize(("name", "alter", "pass_name"), cases(UPLOADED))
@on_kernels("fma")  # the others follow the BSR tables, as test_bsr.py shows
def test_an_alteration_on_the_device(kernel, name, alter, pass_name):
    plan = GpuPlan(LAYER)
    plan.context = CudaContext(tables=POOL.allocator)
    want = result(plan, pass_name)
    (upload,) = (memory for memory in POOL.live.values() if memory.size == len(LAYER.channel_bytes))
    part = bytearray(LAYER.channel_bytes)
    alter(table_within(part, name))
    upload.write(np.frombuffer(part, np.uint8))
    assert result(plan, pass_name) != want
    del plan
    assert not POOL.live


def test_no_table_is_left_out():
    altered = {name for name, *_ in VALID + PINNED + UPLOADED} | {"dhw_phases"}
    # The forward pass has one phase, and the sizes only describe the tensors.
    assert set(SENT_TABLES) - altered == {"mpq_phases", "sizes"}
