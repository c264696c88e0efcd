"""The names that hold the process to an algorithm."""

import pytest

from blocksparse.core import CorePlan, force_cpu_algorithm
from blocksparse.lut import ChannelMap
from tests.cases import make_plan
from tests.core.algorithms import ALGORITHMS

GROUPED = ChannelMap.grouped(64, 64, 2)
DEPTHWISE = ChannelMap.depthwise(64)


def explained(channel_map, dtype="float32", channels_last=True):
    plan = CorePlan(make_plan(channel_map, (3, 3), (28, 28)))
    return plan.explain("fprop", batch=2, dtype=dtype, channels_last=channels_last)


@pytest.mark.parametrize("algorithm", [*ALGORITHMS, "WINOGRAD-2D"], indirect=True)
def test_a_name_forces_its_algorithm_and_direct_convolution_takes_what_that_cannot(algorithm):
    assert ALGORITHMS[algorithm.lower()] in explained(GROUPED)
    assert ALGORITHMS["direct-packed"] in explained(GROUPED, "float64")


@pytest.mark.parametrize("algorithm", ["direct"], indirect=True)
def test_direct_is_the_fastest_but_for_winograd(algorithm):
    assert "Winograd" not in explained(GROUPED) + explained(GROUPED, channels_last=False)
    assert ALGORITHMS["indirect"] in explained(DEPTHWISE)
    force_cpu_algorithm(None)
    assert "Winograd" in explained(GROUPED)


def test_an_unknown_name_is_refused_with_the_known_ones():
    with pytest.raises(ValueError, match=r'"fft", but the algorithms are: direct, .*indirect, '):
        force_cpu_algorithm("fft")
