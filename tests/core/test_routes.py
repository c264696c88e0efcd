"""The core refuses damaged route tables, and the CPU passes over sound ones."""

import copy

import numpy as np
import pytest

from blocksparse.core import CorePlan
from blocksparse.lut import ChannelMap
from blocksparse.lut.channel_tables import channel_tables
from blocksparse.lut.layouts import LAYOUTS
from blocksparse.lut.packing import serialize
from tests.cases import PASSES, check_pass
from tests.cuda.routed import MIXED, routed

PLAN = routed()
SMALL_BLOCKS = [MIXED.blocks[0], MIXED.blocks[3]]


def with_routes(route_bytes):
    plan = copy.copy(PLAN)
    plan.route_bytes = route_bytes
    return CorePlan(plan)


def routes(calls=((0, 2), (2, 1)), blocks=(1, 4, 2), rest=SMALL_BLOCKS, channels=(24, 24)):
    tables = {"cudnn_calls": np.uint32(calls).reshape(-1, 2), "cudnn_blocks": np.uint32(blocks).reshape(-1, 1)}
    return serialize(tables | (channel_tables(ChannelMap(rest, *channels)) if rest else {}), LAYOUTS)


def test_the_cpu_runs_every_block_of_a_routed_plan():
    assert routes() == PLAN.route_bytes
    for pass_name in PASSES:
        check_pass(CorePlan(PLAN), pass_name, np.random.default_rng(0))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"blocks": (1, 4, 5)}, "cudnn_blocks holds 5"),
        ({"blocks": (1, 1, 2)}, "cudnn_blocks holds 1, which is repeated"),
        ({"blocks": (1, 2, 4)}, "row 0 holds blocks of different sizes"),
        ({"calls": ((0, 2),)}, "holds 2 of 3"),
        ({"calls": (), "blocks": ()}, "holds 0 of 0"),
        ({"calls": ((0, 2), (1, 1))}, "row 1 does not follow"),
        ({"calls": ((0, 2), (2, 0))}, "row 1 does not follow"),
        ({"calls": ((0, 2), (2, 2**31 - 1))}, "row 1 does not follow"),
        ({"rest": None}, "sizes is missing"),
        ({"rest": SMALL_BLOCKS[:1]}, "not those of the blocks"),
        ({"rest": SMALL_BLOCKS[::-1]}, "not those of the blocks"),
        ({"channels": (25, 24)}, "not those of the blocks"),
        ({"channels": (24, 23)}, "not those of the blocks"),
    ],
    ids=str,
)
def test_damaged_routes_are_refused(damage, message):
    with pytest.raises(ValueError, match=f"damaged plan: .*{message}"):
        with_routes(routes(**damage))


def test_bytes_cut_anywhere_are_refused():
    for length in range(1, len(PLAN.route_bytes)):
        with pytest.raises(ValueError, match="damaged plan"):
            with_routes(PLAN.route_bytes[:length])
