"""Odd input, on each instruction set."""

import numpy as np
import pytest

from blocksparse.core import CorePlan
from blocksparse.lut import ChannelMap
from tests import edge_cases
from tests.cases import PASSES, make_plan
from tests.core.algorithms import ALGORITHMS, check, on_algorithms


@pytest.mark.parametrize("name", edge_cases.ODD_LAYERS)
def test_odd_layers(isa, name):
    plan, rng = CorePlan(edge_cases.ODD_LAYERS[name]()), np.random.default_rng(0)
    for pass_name in PASSES:
        for channels_last in (True, False):
            check(plan, pass_name, rng, channels_last=channels_last, fused=True)


@on_algorithms(None, "direct-packed")
@pytest.mark.parametrize("name", edge_cases.KNOWN_ANSWERS)
def test_known_answers(isa, name):
    edge_cases.check_known_answer(CorePlan, name)


@pytest.mark.parametrize("pass_name", PASSES)
def test_an_image_of_more_than_65536_tiles(pass_name):
    edge_cases.check_more_than_65536_tiles(CorePlan, pass_name)


def test_an_empty_batch():
    edge_cases.check_empty_batch(CorePlan)


@on_algorithms("direct-packed", "indirect")
@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize("position", edge_cases.NAN_POSITIONS)
def test_a_nan_reaches_what_depends_on_it_and_no_other_sample(isa, channels_last, position):
    edge_cases.check_nan(CorePlan, channels_last, position)


@on_algorithms(None, *ALGORITHMS)
@pytest.mark.parametrize("pass_name", PASSES)
def test_scratch_does_not_grow_with_the_batch_or_the_image(pass_name):
    for batch, size in [(8, 512), (8000, 512), (8, 4096)]:
        plan = CorePlan(make_plan(ChannelMap.grouped(64, 64, 8), (3, 3), (size, size)))
        text = plan.explain(pass_name, batch=batch, dtype="float32", channels_last=True, threads=2)
        assert int(text.split()[-4]) < 32 << 20, text
