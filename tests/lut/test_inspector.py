"""The inspector's functions. test_inspector_command.py has the command."""

import numpy as np
import pytest

from blocksparse.lut import ChannelMap, CudnnRule, Plan, Window, inspector
from blocksparse.lut.inspector import replay
from blocksparse.lut.inspector.tables import read_tables
from blocksparse.lut.layouts import LAYOUTS
from tests.cases import PASSES, make_plan, random_plan

PLAN = Plan(
    ChannelMap([(range(70), [0, 1, 2]), ([3, 1], [2, 4]), ([5], [4, 0])]),
    Window((3, 2), (2, 1), padding="same").on((19, 30)),
    CudnnRule(1, 2, 1),
)


@pytest.mark.parametrize("seed", range(40))
def test_the_planners_tables_pass(seed):
    assert inspector.check(random_plan(np.random.default_rng(seed))) == []


@pytest.mark.parametrize("name", [name for name in LAYOUTS if not name.startswith("quad")])
def test_check_catches_a_change_to_any_field_of_each_table(name, monkeypatch):
    tables = read_tables(PLAN)
    assert inspector.check(PLAN) == []
    for field, column in LAYOUTS[name].unpack(tables[name]).items():
        for row in {0, len(column) - 1}:
            for change in (2**14, 1) if field not in ("multiplier", "tile_length", "tile_samples") else (2**14,):
                columns = {other: LAYOUTS[other].unpack(words) for other, words in tables.items()}
                columns[name][field][row] += change
                monkeypatch.setattr(replay, "read_columns", lambda _, columns=columns: columns)
                (fault,) = inspector.check(PLAN)
                assert fault.table.split("_")[0] == name.split("_")[0], (field, row, change, fault)
                if change > 1 and not name.endswith(("links", "results")):
                    assert (fault.table, fault.row) == (name, row), (field, fault)


@pytest.mark.parametrize("pass_name", PASSES)
def test_the_work_items_together_do_every_product_once(pass_name):
    plan = make_plan(ChannelMap([(range(70), [0, 1]), ([3, 1], [1, 2])]), 3, 300, strides=2)
    work = inspector.summary(plan)["passes"][pass_name]
    done = []
    for index in np.ndindex(work["items"], work["tiles"], work["phases"]):
        item = inspector.work_item(plan, pass_name, *index)
        (axis,) = item["axes"]
        for tap, sources in axis["taps"].items():
            joined = [pair for pair in zip(sources, axis["results"], strict=True) if pair[0] is not None]
            for channels in ((s, r) for s in item["source_channels"] for r in item["result_channels"]):
                order = -1 if pass_name == "bprop" else 1
                done += [(*channels[::order], tap, *positions[::order]) for positions in joined]
    pairs = [(c, k) for inputs, outputs in plan.channel_map.blocks for c in inputs for k in outputs]
    taps = [(tap, 2 * out + tap, out) for tap in range(3) for out in range(150) if 2 * out + tap < 300]
    assert sorted(done) == sorted((*pair, *tap) for pair in pairs for tap in taps)


def test_advice_comes_only_where_a_change_would_pay():
    assert inspector.summary(make_plan(ChannelMap.random(128, 128, 16, 0.25), (3, 3), (28, 28)))["advice"] == []
    (advice,) = inspector.summary(make_plan(ChannelMap.grouped(64, 36, 4), (3, 3), (28, 28)))["advice"]
    assert "forward pass fills 56%" in advice


@pytest.mark.parametrize("seed", range(6))
def test_any_plan_can_be_drawn(seed):
    plan = random_plan(np.random.default_rng(seed))
    assert len(inspector.plot(plan, pass_name=PASSES[seed % 3]).axes) == 3


def test_the_pictures_show_the_plan():
    plan = make_plan(ChannelMap([([0, 1], [0, 1]), ([1, 2], [1])], out_channels=3), (3, 3), (32, 64))
    matrix, walk, footprint = inspector.plot(plan).axes
    filled, shared = (~image.get_array().mask for image in matrix.images)
    assert filled.tolist() == [[1, 1, 0], [1, 1, 0], [0, 1, 0]]
    assert np.argwhere(shared).tolist() == [[1, 1]]
    assert walk.lines[0].get_xydata()[:4].tolist() == [[7.5, 3.5], [23.5, 3.5], [7.5, 11.5], [23.5, 11.5]]
    assert [len(dots.get_offsets()) for dots in footprint.collections] == [9 * 17, 10 * 18 - 9 * 17]
