"""The BSR tables, read back as docs/internals/plan.md describes them. tests/cuda/test_bsr.py tests the core's use."""

from collections import Counter

import numpy as np
import pytest

from blocksparse.lut import ChannelMap, bsr_tables, inspector
from tests.cases import make_plan, pruned_map, random_map
from tests.tables import BSR_TABLES, with_tables


def plan_of(channel_map):
    return make_plan(channel_map, 1, 1)


def columns_of_rows(plan, name):
    columns = plan.tables[f"{name}_columns"].ravel().tolist()
    groups = sorted(plan.tables[f"{name}_groups"].tolist())
    assert [first for first, *_ in groups] == [0, *(first + count for first, count, *_ in groups[:-1])]
    return [columns[first:][:count] for _, rows, first, count in groups for _ in range(rows)]


@pytest.mark.parametrize("make_map", [pruned_map, random_map])
@pytest.mark.parametrize("seed", range(25))
def test_a_matrix_lists_just_the_blocks_that_hold_a_pair(make_map, seed):
    plan = plan_of(make_map(np.random.default_rng(seed)))
    pairs = Counter((c, k) for inputs, outputs in plan.channel_map.blocks for c in inputs for k in outputs)
    by_class = [plan.tables[name].ravel().tolist() for name in ("sorted_inputs", "sorted_outputs")]
    for order, places in {"bsr": [range(len(side)) for side in by_class], "sorted": by_class}.items():
        for direction, result in (("fprop", 1), ("bprop", 0)):
            rows = [Counter() for _ in range(max(places[result]) // 8 + 1)]
            for pair, count in pairs.items():
                row, column = (places[side][pair[side]] // 8 for side in (result, 1 - result))
                rows[row][column] = max(rows[row][column], count)
            assert columns_of_rows(plan, f"{direction}_{order}") == [sorted(row.elements()) for row in rows]
    assert inspector.check(plan) == []


def test_a_class_starts_a_block_row_unless_it_fits_the_last_and_unconnected_channels_come_last():
    plan = plan_of(ChannelMap([([0], [1, 3, 5, 7, 9]), ([0], [2, 4, 6]), ([0], [8, *range(10, 18)]), ([0], [18])]))
    by_place = dict(zip(plan.sorted_outputs.ravel().tolist(), range(19), strict=True))
    assert [by_place.get(place) for place in range(19)] == [1, 3, 5, 7, 9, 2, 4, 6, 8, *range(10, 19), 0]
    assert plan_of([([0], range(5)), ([0], range(5, 9))]).sorted_outputs.ravel().tolist() == [*range(5), *range(8, 12)]


def test_sorting_fills_the_blocks_of_a_shuffled_map():
    facts = inspector.summary(plan_of(ChannelMap.shuffled(64, 64, 8)))["bsr"]
    assert [(matrix["order"], matrix["fill"]) for matrix in facts] == [("natural", 1 / 8), ("sorted", 1)] * 2


def test_groups_are_in_z_order():
    plan = plan_of(ChannelMap.from_mask(np.eye(4)[[1, 3, 0, 2]], 8))
    assert [columns for (columns,) in columns_of_rows(plan, "fprop_bsr")] == [2, 0, 3, 1]
    assert plan.fprop_bsr_groups[:, 0].tolist() == [1, 0, 3, 2]


@pytest.mark.parametrize(
    "channel_map",
    [
        lambda: ChannelMap.grouped(2**14, 2**14, 1),
        lambda: ChannelMap.depthwise(2**14),
        lambda: ChannelMap.random(512, 512, 4, 0.25),
    ],
    ids=["dense", "depthwise", "random"],
)
def test_the_tables_grow_with_the_lists_of_the_map_and_not_with_its_pairs(channel_map):
    plan = plan_of(channel_map())
    assert sum(plan.tables[name].size for name in BSR_TABLES) <= 3 * plan.ck_lut.size


def test_a_matrix_that_would_outgrow_the_map_is_left_out(monkeypatch):
    monkeypatch.setattr(bsr_tables, "_FREE_ENTRIES", 0)
    order = np.random.default_rng(0).permutation(4096).reshape(8, -1)
    plan = plan_of([(channels, channels) for channels in order])
    assert {name for name in BSR_TABLES if name not in plan.tables} == {name for name in BSR_TABLES if "bsr" in name}
    assert [matrix["order"] for matrix in inspector.summary(plan)["bsr"]] == ["sorted"] * 2
    assert inspector.check(plan) == []
    with pytest.raises(ValueError, match="leaves out the BSR matrix of fprop in natural order"):
        inspector.block_row(plan)


@pytest.mark.parametrize("pass_name", ["fprop", "bprop"])
@pytest.mark.parametrize("order", ["natural", "sorted"])
def test_the_inspectors_block_rows_cover_the_map(pass_name, order):
    plan = plan_of(ChannelMap([(range(1, 30, 3), range(0, 20, 2)), (range(4), [19, 3])], 32))
    (facts,) = (own for own in inspector.summary(plan)["bsr"] if (own["pass"], own["order"]) == (pass_name, order))
    rows = [inspector.block_row(plan, pass_name, row, order) for row in range(facts["block_rows"])]
    assert sorted(channel for row in rows for channel in row["result_channels"]) == [
        *range(20 if pass_name == "fprop" else 32)
    ]
    pairs = {pair[:: 1 if pass_name == "fprop" else -1] for pair in zip(*plan.channel_map.pair_channels(), strict=True)}
    held = [
        {(source, result) for source in block["source_channels"] for result in row["result_channels"]} & pairs
        for row in rows
        for block in row["blocks"]
    ]
    assert all(held) and len(held) == facts["blocks"] and set().union(*held) == pairs


def test_the_inspector_finds_a_missing_block():
    plan = plan_of(ChannelMap.grouped(16, 8, 1))
    (fault,) = inspector.check(with_tables(plan, fprop_bsr_groups=np.array([[0, 1, 0, 1]], np.uint32)))
    assert str(fault) == "fprop_bsr_groups row 0: the map has another number of blocks there"
