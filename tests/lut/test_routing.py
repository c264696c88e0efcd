"""Which blocks the rule sends to cuDNN."""

import numpy as np
import pytest

from blocksparse import ChannelMap, CudnnRule
from blocksparse.lut import Plan, Window, route, route_bytes


@pytest.mark.parametrize(
    ("channel_map", "taps", "calls", "reason"),
    [
        (ChannelMap.grouped(384, 384, 3), 9, ((0, 1, 2),), "cuDNN, in place"),
        (ChannelMap.grouped(381, 768, 3), 9, (), "fewer than 128 inputs or outputs"),
        (ChannelMap.grouped(768, 381, 3), 9, (), "fewer than 128 inputs or outputs"),
        (ChannelMap.grouped(128, 128, 1), 8, ((0,),), "cuDNN, in place"),
        (ChannelMap.grouped(128, 128, 1), 7, (), "fewer than 131072 weights"),
        (ChannelMap.grouped(900, 128, 1), 49, ((0,),), "cuDNN, in place"),
        (ChannelMap.shuffled(512, 512, 2), 9, ((0, 1),), "cuDNN, on copies"),
        (ChannelMap.shuffled(510, 512, 2), 9, (), "cuDNN would need copies"),
        (ChannelMap.banded(512, 512, 256), 9, ((0, 1, 2),), "cuDNN, on copies"),
        (ChannelMap.grouped(769, 768, 3), 9, ((0,), (1, 2)), "cuDNN, on copies"),
        (ChannelMap([(range(128), range(128))], in_channels=129), 9, (), "cuDNN would need copies"),
    ],
)
def test_the_default_rule(channel_map, taps, calls, reason):
    routing = route(channel_map, taps)
    assert routing.calls == calls
    assert all(reason in routing.reason(block) for block in range(len(channel_map)))
    assert bool(route_bytes(channel_map, routing)) == bool(calls)


def test_a_plan_shows_where_each_block_goes_under_the_users_rule():
    blocks = [
        ([0], [0]),
        (range(8), range(8)),
        (range(4), range(8)),
        (range(8, 0, -1), range(2, 10)),
        (range(3), range(9)),
    ]
    plan = Plan(blocks, Window(3).on(5), CudnnRule(min_copied_channels=np.int64(4), min_weights=4))
    assert plan.routing.calls == ((1, 3), (2,))
    assert plan.routing.summary() == [
        "3 of 5 blocks (1, 2, 3): cuDNN, on copies of its channels",
        "1 of 5 blocks (4): own kernels: cuDNN would need copies, which fewer than 4 inputs or outputs do not repay",
        "1 of 5 blocks (0): own kernels: fewer than 4 weights",
    ]
    assert route(ChannelMap.depthwise(99), 9).summary()[0].startswith("99 of 99 blocks (0, 1, 2, 3, 4, 5, 6, 7, ...)")


@pytest.mark.parametrize("name", vars(CudnnRule()))
@pytest.mark.parametrize("value", [0, 1.5, None, True, 2**63])
def test_a_bad_threshold_is_named(name, value):
    with pytest.raises(ValueError, match=f"{name} must be an integer"):
        CudnnRule(**{name: value})
