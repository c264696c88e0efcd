"""The core follows the planner's BSR tables, refuses damaged ones, and migrates plans that have none."""

import copy
from pathlib import Path

import numpy as np
import pytest

from blocksparse.core import CorePlan
from blocksparse.lut import ChannelMap
from blocksparse.lut.layouts import LAYOUTS
from blocksparse.lut.packing import deserialize
from tests.cases import PASSES, check_pass, make_plan, pruned_map, random_map
from tests.cuda.adapter import GpuPlan, on_kernels
from tests.tables import BSR_TABLES, accepted_mutants, as_released, with_tables

RELEASED_MODEL = Path(__file__).parents[1] / "tensorflow" / "saved" / "0.1.0" / "exported" / "saved_model.pb"
# In either direction and order, the block rows have the columns [0] and [1].
LAYER = make_plan(ChannelMap.grouped(16, 16, 2), 2, 5)
MATRICES = [
    ("mma8", "fprop_bsr", "fprop"),
    ("mma8", "fprop_bsr", "updat"),
    ("mma8", "bprop_bsr", "bprop"),
    ("mma8-sorted", "fprop_sorted", "fprop"),
    ("mma8-sorted", "bprop_sorted", "bprop"),
]
each_matrix = pytest.mark.parametrize(("kernel", "name", "pass_name"), MATRICES, indirect=["kernel"])


def words(*rows):
    return np.array(rows, np.int64).astype(np.uint32).reshape(len(rows), -1)


def flops(plan, pass_name):
    return CorePlan(plan).explain_cuda(pass_name, batch=1, dtype="float16").flops


@each_matrix
def test_the_kernels_multiply_the_blocks_that_the_table_lists(kernel, name, pass_name):
    """With a block of zeros more in each row, the results are the same and the work is not."""
    padded = with_tables(LAYER, **{f"{name}_groups": words([0, 2, 0, 2]), f"{name}_columns": words(0, 1)})
    GpuPlan(padded).check(pass_name, np.random.default_rng(0))
    assert flops(padded, pass_name) == 2 * flops(LAYER, pass_name)
    if pass_name != "updat":
        plan = GpuPlan(padded)
        source, weights = (np.ones(shape, np.float16) for shape in plan.shapes(pass_name, 1)[:2])
        source[..., 0] = np.nan
        assert np.isnan(plan.run(pass_name, source, weights)).all()
        assert np.isnan(GpuPlan(LAYER).run(pass_name, source, weights)).mean() == 0.5


@pytest.mark.parametrize("name", ["sorted_inputs", "sorted_outputs"])
@on_kernels("mma8-sorted")
def test_the_kernels_put_channels_at_the_places_that_the_table_lists(kernel, name):
    dense = make_plan(ChannelMap.grouped(8, 8, 1), 2, 5)
    taller, wider = ("bprop", "fprop") if name == "sorted_inputs" else ("fprop", "bprop")
    tables = {
        name: words(*range(15, 0, -2)),
        f"{taller}_sorted_groups": words([0, 2, 0, 1]),
        f"{wider}_sorted_groups": words([0, 1, 0, 2]),
        f"{wider}_sorted_columns": words(0, 1),
    }
    for pass_name in PASSES:
        GpuPlan(with_tables(dense, **tables)).check(pass_name, np.random.default_rng(0))
        assert flops(with_tables(dense, **tables), pass_name) == 2 * flops(dense, pass_name)


@pytest.mark.parametrize(
    ("table", "rows", "cause"),
    [
        ("columns", None, "is missing"),
        ("columns", [1, 1], "lacks a block that block row 0 needs"),
        ("columns", [0, 2], "out of range"),
        ("columns", [-1, 1], "out of range"),
        ("groups", [[0, 1, 0, 1]], "lacks 1 entries"),
        ("groups", [[0, 1, 0, 1], [0, 1, 1, 1]], "repeated"),
        ("groups", [[0, 1, 0, 1], [2**31 - 1, 2, 1, 1]], "not below 2"),
        ("groups", [[0, 1, 0, 1], [1, 1, 1, 2]], "row 1 is out of range"),
        ("groups", [[0, 1, 0, 1], [1, 1, -1, 1]], "row 1 is out of range"),
        ("groups", [[0, 2**31 - 1, 0, 2]], "row 0 is out of range"),
    ],
)
@pytest.mark.parametrize(("kernel", "name", "pass_name"), MATRICES[::4], indirect=["kernel"])
def test_a_damaged_matrix_is_refused(kernel, name, pass_name, table, rows, cause):
    plan = GpuPlan(with_tables(LAYER, **{f"{name}_{table}": rows and words(*rows)}))
    with pytest.raises(ValueError, match=f"damaged plan: {name}_{table} .*{cause}"):
        plan.run_random(pass_name)


@on_kernels("mma8")
def test_columns_out_of_order_and_a_missing_repeat_are_refused(kernel):
    twice = make_plan([(range(16), range(8)), ([0], [0])], 1, 2)
    assert twice.fprop_bsr_columns.ravel().tolist() == [0, 0, 1]
    for columns, cause in [((0, 1, 0), "out of order"), ((0, 1, 1), "lacks a block")]:
        with pytest.raises(ValueError, match=cause):
            GpuPlan(with_tables(twice, fprop_bsr_columns=words(*columns))).run_random("fprop")


@pytest.mark.parametrize("places", [range(15), [0, *range(15)], [-1, *range(15)], [128, *range(15)]], ids=str)
@on_kernels("mma8-sorted")
def test_damaged_places_are_refused(kernel, places):
    with pytest.raises(ValueError, match="damaged plan: sorted_inputs"):
        GpuPlan(with_tables(LAYER, sorted_inputs=words(*places))).run_random("fprop")


@on_kernels("mma8", "mma32", "mma16-sorted")
def test_a_mutated_matrix_is_refused_or_gives_the_right_values(kernel):
    rng, verdicts = np.random.default_rng(0), set()
    layer = make_plan(ChannelMap([(range(0, 30, 2), range(9)), (range(5), range(20, 27)), ([29], [3, 12])]), 1, 3)
    for plan in accepted_mutants(GpuPlan, layer, rng, 100, [n for n in BSR_TABLES if not n.startswith("bprop")]):
        if plan.plan.channel_bytes == layer.channel_bytes:
            continue
        try:
            plan.check(("fprop", "updat")[rng.integers(2)], rng)
            verdicts.add("right")
        except ValueError as error:
            verdicts.add(str(error).partition(":")[0])
    assert verdicts == {"right", "damaged plan"}


def test_the_cpu_does_not_read_the_matrices():
    plan = CorePlan(with_tables(LAYER, **dict.fromkeys(BSR_TABLES, words(-1))))
    for pass_name in PASSES:
        check_pass(plan, pass_name, np.random.default_rng(0))


def released_channel_parts():
    """The channel tables within a SavedModel that release 0.1.0 wrote."""
    for rest in RELEASED_MODEL.read_bytes().split(b"BSLT")[1:]:
        count = int.from_bytes(rest[4:8], "little")
        numbers, starts, rows, columns = np.frombuffer(rest, "<u4", 4 * count, 8).reshape(-1, 4).T
        if numbers.max() < LAYOUTS["cudnn_calls"].number:
            yield (b"BSLT" + rest)[: 4 * int((starts + rows * columns).max())]


@on_kernels("mma8", "mma16-sorted")
def test_the_tables_of_a_released_model_run_on_the_tensor_cores(kernel):
    parts = set(released_channel_parts())
    assert parts
    for part in parts:
        tables = deserialize(part, LAYOUTS)
        listed = tables["ck_lut"].ravel().tolist()
        blocks = [(listed[at:][:c], listed[at + c :][:k]) for at, c, k, _ in tables["block_lut"].tolist()]
        plan = make_plan(ChannelMap(blocks, *tables["sizes"][0, :2].tolist()), 3, 7)
        # So the next tests see what that release would have saved.
        np.testing.assert_equal(deserialize(as_released(plan).channel_bytes, LAYOUTS), tables)
        released = copy.copy(plan)
        released.channel_bytes = part
        for pass_name in PASSES:
            GpuPlan(released).check(pass_name, np.random.default_rng(0))


@on_kernels("mma8", "mma32", "mma16-sorted")
def test_a_released_plan_gets_the_planners_blocks(kernel):
    rng = np.random.default_rng(len(kernel))
    for number in range(40):
        plan = make_plan((pruned_map, random_map)[number % 2](rng), 1, 3)
        # The sorted orders differ where a class takes several items.
        if "sorted" in kernel and 64 in {*(plan.fprop_grid[:, 4] & 0xFFFF), *(plan.bprop_grid[:, 4] & 0xFFFF)}:
            continue
        for pass_name in PASSES:
            assert flops(as_released(plan), pass_name) == flops(plan, pass_name)
            if number < 4:
                GpuPlan(as_released(plan)).check(pass_name, rng)


@on_kernels("mma8", "mma8-sorted")
def test_a_matrix_that_the_planner_left_out_is_derived(kernel):
    plan = make_plan(ChannelMap.shuffled(24, 20, 3), 2, 3)
    without = with_tables(plan, **{name: None for name in BSR_TABLES if not name.startswith("sorted")})
    for pass_name in PASSES:
        GpuPlan(without).check(pass_name, np.random.default_rng(0))
        assert flops(without, pass_name) == flops(plan, pass_name)
