"""What the core makes of tables: it derives the planner's own, and refuses damaged ones."""

import contextlib
import copy

import numpy as np
import pytest

from blocksparse.core import CorePlan, available_isas, force_isa
from blocksparse.lut import ChannelMap, CudnnRule, Plan, Window
from tests.cases import PASSES, make_plan, random_geometry, random_plan
from tests.derived import derived_image_tables
from tests.guarded import guarded
from tests.oracle import answer
from tests.tables import SENT_TABLES, accepted_mutants, with_tables

PLAN = make_plan(ChannelMap.banded(12, 10, 4), (3, 2), (19, 30), strides=(2, 1))


def test_derived_image_tables_are_the_planners():
    rng = np.random.default_rng(0)
    geometries = [random_geometry(rng) for _ in range(400)] + [
        Window((3, 3), 2, padding="same").on((1000, 777)),
        Window((3, 3, 3), padding="same").on((64, 50, 40)),
        Window(2, 2**31 - 1, 2**31 - 2, padding=[(2**31 - 1, 5)]).on(9),
        Window(1).on(9_000_000),
    ]
    for geometry in geometries:
        plan = Plan(PLAN.channel_map, geometry)
        assert derived_image_tables(plan.channel_bytes, geometry.axes) == plan.image_bytes, geometry


@pytest.mark.parametrize("field", range(6))
@pytest.mark.parametrize("value", [-(2**40), 2**31, 2**61])
def test_absurd_axes_are_refused(field, value):
    axes = np.array(PLAN.geometry.axes)
    axes[2, field] = value
    with pytest.raises(ValueError, match="must"):
        derived_image_tables(PLAN.channel_bytes, axes)


@pytest.mark.parametrize("name", SENT_TABLES)
def test_a_missing_or_short_table_is_refused(name):
    with pytest.raises(ValueError, match=f"damaged plan: {name} is missing"):
        CorePlan(with_tables(PLAN, **{name: None}))
    with pytest.raises(ValueError, match="damaged plan"):
        CorePlan(with_tables(PLAN, **{name: PLAN.tables[name][:-1]}))


@pytest.mark.parametrize("name", SENT_TABLES)
@pytest.mark.parametrize("value", [2**31 - 1, 2**32 - 1])
def test_any_word_out_of_range_is_refused(name, value):
    for column in range(PLAN.tables[name].shape[1]):
        table = PLAN.tables[name].copy()
        table[-1, column] = value
        with pytest.raises(ValueError, match="damaged plan"):
            CorePlan(with_tables(PLAN, **{name: table}))


@pytest.mark.parametrize("part", ["channel_bytes", "image_bytes"])
def test_bytes_cut_anywhere_are_refused(part):
    # With no image tables at all, the core derives them.
    for length in range(part == "image_bytes", len(getattr(PLAN, part))):
        plan = copy.copy(PLAN)
        setattr(plan, part, getattr(PLAN, part)[:length])
        with pytest.raises(ValueError, match="damaged plan"):
            CorePlan(plan)


def test_a_later_format_asks_for_an_upgrade():
    plan = copy.copy(PLAN)
    plan.image_bytes = plan.image_bytes[:4] + (2).to_bytes(4, "little") + plan.image_bytes[8:]
    with pytest.raises(ValueError, match=r"format version 2.*upgrade"):
        CorePlan(plan)


@pytest.mark.parametrize("seed", range(30))
def test_a_mutated_plan_is_refused_or_stays_in_bounds_and_writes_everything(seed):
    rng = np.random.default_rng(seed)
    for plan in accepted_mutants(CorePlan, random_plan(rng), rng, 150):
        pass_name, channels_last = PASSES[rng.integers(3)], bool(rng.integers(2))
        source, operand, out = (guarded(np.ones(s, np.float32)) for s in plan.shapes(pass_name, 1, channels_last))
        out[...] = np.nan
        assert np.isfinite(plan.run(pass_name, source, operand, channels_last=channels_last, out=out)).all()


def test_an_unknown_instruction_set_is_refused():
    with pytest.raises(ValueError, match=f'"sse9", but this processor runs: .*{available_isas()[-1]}'):
        force_isa("sse9")


@pytest.mark.parametrize("part", ["channel_bytes", "image_bytes", "route_bytes"])
def test_no_flipped_bit_goes_unnoticed(part):
    """Only the checksum's own number may change, since the tables are then whole."""
    plan = make_plan([([0, 2], [0]), ([1, 2, 3], [1, 2])], 2, 3)
    plan = Plan(plan.channel_map, plan.geometry, CudnnRule(2, 2, 1))
    sound, accepted = getattr(plan, part), set()
    for byte in range(len(sound)):
        setattr(plan, part, sound[:byte] + bytes([sound[byte] ^ 1 << byte % 7]) + sound[byte + 1 :])
        with contextlib.suppress(ValueError):
            CorePlan(plan)
            accepted.add(byte)
    assert sound and accepted <= {12, 13, 14, 15}


def test_a_pass_that_is_bound_on_the_host_follows_its_arrays():
    plan, rng = make_plan([([0, 1], [0, 2])], (3,), (7,)), np.random.default_rng(0)
    images, weights, _ = map(rng.standard_normal, CorePlan(plan).shapes("fprop", 2))
    forward = CorePlan(plan).bind("fprop", images, weights, activation="relu")
    for _ in range(2):
        images[:] = rng.standard_normal(images.shape)
        np.testing.assert_allclose(forward(), np.maximum(answer(plan, "fprop", images, weights), 0), atol=1e-12)
    forward.close()
    with pytest.raises(ValueError, match="closed"):
        forward()
