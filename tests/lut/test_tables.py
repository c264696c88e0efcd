"""The tables, read back as docs/internals/plan.md describes them."""

import numpy as np
import pytest

from blocksparse.lut import ChannelMap, PackingError, Plan, Window
from blocksparse.lut.channel_tables import norm_lut
from blocksparse.lut.layouts import LAYOUTS
from blocksparse.lut.magic import magic
from blocksparse.lut.zorder import z_order
from tests.cases import make_plan, random_plan


def rows(plan, name):
    fields = LAYOUTS[name].unpack(plan.tables[name])
    return [dict(zip(fields, map(int, row), strict=True)) for row in zip(*fields.values(), strict=True)]


@pytest.mark.parametrize("seed", range(40))
def test_a_grid_holds_every_pair_once(seed):
    plan = random_plan(np.random.default_rng(seed))
    blocks, inputs, outputs = plan.channel_map.blocks, *plan.channel_map.pair_channels()
    for name, side in (("fprop", 1), ("bprop", 0)):
        results, places = plan.tables[f"{name}_results"].ravel(), plan.tables[f"{name}_places"].ravel()
        links, found = rows(plan, f"{name}_links"), []
        for item in rows(plan, f"{name}_grid"):
            for link in links[item["first_link"] :][: item["link_count"]]:
                block = blocks[link["block"]]
                for lane in range(item["result_count"]):
                    result = results[item["first_result"] + lane]
                    assert block[side][places[link["first_place"] + lane]] == result
                    found += [(source, result) if side else (result, source) for source in block[1 - side]]
        assert sorted(found) == sorted(zip(inputs, outputs, strict=True))


@pytest.mark.parametrize("seed", range(60))
def test_runs_give_the_source_of_every_position_and_tap(seed):
    plan = random_plan(np.random.default_rng(seed))
    for name, order in (("mpq", 1), ("dhw", -1)):
        runs = iter(rows(plan, f"{name}_lut"))
        for axis, steps in zip(plan.geometry.axes, rows(plan, f"{name}_axes"), strict=True):
            found = {
                (
                    run["tap"],
                    run["first_result"] + i * steps["result_step"],
                    run["first_source"] + i * steps["source_step"],
                )
                for run in [next(runs) for _ in range(axis.filter_size)]
                for i in range(run["count"])
            }
            assert found == {
                (tap, *(output, read)[::order])
                for tap in range(axis.filter_size)
                for output in range(axis.output_size)
                if 0 <= (read := output * axis.stride + tap * axis.dilation - axis.pad_before) < axis.input_size
            }


def test_norm_lut_finds_each_filter():
    channel_map = ChannelMap([([4, 0, 2], [3, 1]), ([1], [0, 3])])
    assert norm_lut(channel_map).tolist() == [[0, 3, 1], [3, 3, 1], [6, 1, 1], [7, 1, 1]]
    assert norm_lut(channel_map, per_input=True).tolist() == [[0, 2, 3], [1, 2, 3], [2, 2, 3], [6, 2, 1]]


def test_z_order_interleaves_bits():
    points = np.random.default_rng(0).integers(0, [5, 300, 40], (500, 3))
    codes = [int("".join(map("".join, zip(*(f"{c:09b}" for c in point), strict=True))), 2) for point in points]
    np.testing.assert_array_equal(z_order(*points.T), np.argsort(codes, kind="stable"))


def test_tiles_are_in_z_order_and_waste_little():
    plan = make_plan([([0], [0])], (3, 3), (32, 64))
    assert [axis["tile_length"] for axis in rows(plan, "mpq_axes")] == [1, 8, 16]
    assert plan.mpq_tiles.ravel().tolist() == [0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15]


def test_magic_division_is_exact_over_its_whole_range():
    # The estimate never decreases and its excess grows with the dividend, so the largest of each remainder decides.
    rng, top = np.random.default_rng(0), 2**31 - 1
    near_powers = [2**bits + nudge for bits in range(2, 31) for nudge in (-1, 0, 1)]
    for divisor in [*range(1, 70_000), *near_powers, *rng.integers(1, top, 20_000).tolist(), top]:
        _, multiplier, shift = magic(divisor)
        assert 2**shift <= multiplier * divisor and multiplier < 2**32
        for n in (top, top - top % divisor, top - top % divisor - 1):
            assert n * multiplier >> shift == n // divisor


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_every_field_is_checked_as_it_is_packed(layout):
    largest = {field: 2**16 - 1 for word in layout.words if isinstance(word, tuple) for field in word}
    largest |= {word: 2 ** (32 if word == "multiplier" else 31) - 1 for word in layout.words if isinstance(word, str)}
    assert {field: column.item() for field, column in layout.unpack(layout.pack(**largest)).items()} == largest
    for field, limit in largest.items():
        for misfit in (limit + 1, -1):
            with pytest.raises(
                PackingError, match=f"{layout.name}.{field} holds 0 to {limit}, but row 0 needs {misfit}"
            ):
                layout.pack(**largest | {field: misfit})


def test_plans_stay_small():
    for plan, limit in [
        (make_plan(ChannelMap.grouped(64, 64, 4), (3, 3, 3), (64, 64, 64)), 1e6),
        (make_plan(ChannelMap.random(2048, 2048, 8, 0.25), (3, 3), (512, 512)), 16e6),
        (make_plan(ChannelMap.depthwise(8), 255, 10**7), 1e6),
    ]:
        assert sum(table.nbytes for table in plan.tables.values()) < limit


def test_too_many_weights_are_refused():
    with pytest.raises(ValueError, match="make 2415919104 weights, and the limit is"):
        Plan(ChannelMap.grouped(2**14, 2**14, 1), Window((3, 3)).on((3, 3)))
