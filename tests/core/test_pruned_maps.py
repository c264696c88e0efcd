"""Maps as pruning leaves them, on the default choice and on each algorithm, and the special cases that they reach."""

import functools
import itertools
import re

import numpy as np
import pytest

from blocksparse.core import CorePlan
from blocksparse.lut import ChannelMap
from tests.cases import GAPPED_MAPS, PASSES, make_plan, pruned_map, random_epilogue
from tests.core.algorithms import ALGORITHMS, LANES, check, has_dot_products, on_algorithms

# What `explain` says of each special case. Some pruned layer must reach it in every pass, on every instruction set.
GAP = "of a lone half before a gap"
SPECIAL_CASES = {
    None: ["unconnected"],
    "direct-packed": ["scattered", "unconnected", "with private weights"],
    "winograd-1d": ["scattered", "unconnected", "with private weights"],
    "indirect": [r"\d wide tiles", "unconnected", "with idle lanes"],
    "winograd-2d": [
        "folded tiles",
        GAP,
        "with an unconnected half",
        r"\d tiles \(.*unconnected",
        r"\d tiles \(.*with idle lanes",
        "4 subfilters",
        "with private weights",
    ],
}


@functools.cache
def pruned_layers():
    rng, layers = np.random.default_rng(0), []
    for _ in range(60):
        filter_size, strides = [((3, 3), 1), ((3, 3), 1), ((3, 3), 1), ((3, 3), 2), ((1, 1), 1)][rng.integers(5)]
        plan = make_plan(pruned_map(rng), filter_size, rng.integers(4, 15, 2), strides=strides)
        layers.append(
            (CorePlan(plan), str(rng.choice(["float32"] * 4 + ["float16", "bfloat16"])), int(rng.integers(1, 4)))
        )
    # Folding needs every tile to be half a vector wide, which few of those are.
    for lanes, empty in itertools.product(LANES.values(), [[3], [0], [2, 5], [1, 4, 7]]):
        mask = rng.random((8, 8)) < 0.5
        mask[empty] = mask[:, empty] = False
        layers.append((CorePlan(make_plan(ChannelMap.from_mask(mask, lanes // 2), (3, 3), (14, 14))), "float32", 1))
    return layers


def missing(cases, texts, algorithm):
    texts = [text for text in texts if ALGORITHMS.get(algorithm, "") in text]
    return [case for case in cases if not any(re.search(case, text) for text in texts)]


@on_algorithms(None, *ALGORITHMS)
def test_random_pruned_layers(isa, algorithm):
    rng, texts = np.random.default_rng(1), {name: [] for name in PASSES}
    for number, (plan, dtype, batch) in enumerate(pruned_layers()):
        channels_last = algorithm in ("indirect", "winograd-2d") or number % 4 != 0
        for name in PASSES:
            if ALGORITHMS.get(algorithm, "") in plan.explain(
                name, batch=batch, dtype=dtype, channels_last=channels_last
            ):
                texts[name].append(check(plan, name, rng, dtype, batch, channels_last, fused=random_epilogue(rng)))
    # With four lanes, halves that lie apart share a register tile, so the layer is left to direct convolution.
    unreachable = [GAP] if (isa, algorithm) == ("baseline", "winograd-2d") else []
    for name in PASSES:
        assert missing(SPECIAL_CASES[algorithm], texts[name], algorithm) == unreachable, name
        assert any("private" not in text for text in texts[name])
    assert not missing(["split-K"], texts["updat"], algorithm)
    if algorithm is None:  # which pass gets which depends on the size of the cache
        assert not missing(ALGORITHMS.values(), [text for name in PASSES for text in texts[name]], None)


@on_algorithms(None, *ALGORITHMS)
@pytest.mark.parametrize("name", GAPPED_MAPS)
def test_results_with_gaps_between_them(isa, name):
    for size in {8, LANES[isa] // 2}:
        forward = GAPPED_MAPS[name](size)
        backward = ChannelMap([block[::-1] for block in forward.blocks], forward.out_channels, forward.in_channels)
        for channel_map in (forward, backward):
            plan = CorePlan(make_plan(channel_map, (3, 3), (14, 14)))
            for pass_name in PASSES:
                check(plan, pass_name, np.random.default_rng(0), batch=1)


def twice(size):
    """Two tiles of outputs, of which one is in two blocks with the same inputs."""
    first, second = range(size), range(size, 2 * size)
    return ChannelMap([(first, first), (first, first), (second, second)])


# The special cases that pruning a dense layer seldom or never leaves. Each map is a function of a vector's lanes.
@pytest.mark.parametrize(
    ("algorithm", "case", "make_map"),
    [
        ("direct-packed", "with merged feeds", twice),
        ("winograd-1d", "with merged feeds", twice),
        ("indirect", "wide tiles .*with merged feeds", twice),
        ("indirect", r"diagonal tiles;", lambda lanes: ChannelMap.grouped(2 * lanes, 2 * lanes, lanes)),
        ("indirect", "diagonal tiles .*overlapping", lambda lanes: ChannelMap.depthwise(2 * lanes + 1)),
        ("winograd-2d", r"\d tiles .*with merged feeds", twice),
        ("winograd-2d", "folded tiles .*with merged feeds", lambda lanes: twice(lanes // 2)),
    ],
    indirect=["algorithm"],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_other_special_cases(isa, algorithm, case, make_map):
    plan, rng = CorePlan(make_plan(make_map(LANES[isa]), (3, 3), (14, 14))), np.random.default_rng(0)
    for name in PASSES:
        assert not missing([case], [check(plan, name, rng, fused=random_epilogue(rng))], algorithm)


@on_algorithms("indirect")
def test_pruned_layers_in_bfloat16_get_dot_products_where_the_processor_has_them():
    rng = np.random.default_rng(0)
    for name in ("fprop", "bprop"):
        texts = [check(plan, name, rng, "bfloat16", 1, fused=random_epilogue(rng)) for plan, *_ in pruned_layers()[:30]]
        cases = ["dot products .*unconnected", "dot products .*with idle lanes"]
        assert missing(cases, texts, "indirect") == ([] if has_dot_products() else cases)
