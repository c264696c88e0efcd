"""The persistent kernels against the float64 answer, on many of their candidates."""

import re

import numpy as np
import pytest

from blocksparse import core
from blocksparse.lut import ChannelMap, Plan
from tests.cases import PASSES, check_pass, make_plan, pruned_map, random_epilogue, random_geometry, random_map
from tests.cuda.adapter import OnDevice, overlap_error


class Candidates(OnDevice):
    def lines(self, pass_name, batch):
        """Those of its candidates, the cheapest first."""
        found = []
        while True:
            core.force_cuda_kernel(f"persistent:{len(found)}")
            try:
                found.append(self.explain_cuda(pass_name, batch=batch, dtype="float16", device=core.cuda_device()).text)
            except core.UnavailableError:
                return found

    def check(self, rank, pass_name, rng, dtype="float16", batch=2, fused=False):
        core.force_cuda_kernel(f"persistent:{rank}")
        error = overlap_error(self.plan, pass_name, dtype)
        return check_pass(self, pass_name, rng, dtype, batch, fused=fused, term_error=error)


@pytest.fixture(autouse=True)
def ampere(gpu, few_multiprocessors):
    if gpu.architecture < 80:
        pytest.skip("tensor-core kernels need sm_80")
    yield
    core.force_cuda_kernel(None)


def in_eights(channel_map):
    counts = (-(-count // 8) * 8 for count in (channel_map.in_channels, channel_map.out_channels))
    return ChannelMap(channel_map.blocks, *counts)


@pytest.mark.parametrize(
    "seed", [*range(24), *(pytest.param(seed, marks=pytest.mark.large) for seed in range(24, 300))]
)
def test_random_layers_on_random_candidates(seed):
    rng, runs = np.random.default_rng(seed), 0
    while runs < len(PASSES):
        plan = Candidates(Plan(in_eights((pruned_map, random_map)[seed % 2](rng)), random_geometry(rng)))
        batch, dtype = int(rng.integers(1, 5)), ("float16", "bfloat16")[seed // 2 % 2]
        for pass_name in PASSES:
            if lines := plan.lines(pass_name, batch):
                plan.check(rng.integers(len(lines)), pass_name, rng, dtype, batch, fused=random_epilogue(rng))
                runs += 1


# Between them they have every shape of a step, boxes that stream through the ring, segments and phases.
LAYERS = {
    "narrow": make_plan(ChannelMap.random(72, 40, 8, 0.4, seed=1), (3, 3), (15, 9)),
    "strided": make_plan(ChannelMap.random(40, 24, 8, 0.6, seed=2), (5, 3), (17, 11), strides=2),
    "dilated": make_plan(ChannelMap.grouped(32, 32, 2), (3, 2), (17, 6), dilations=(2, 3)),
    "scattered": make_plan(ChannelMap.random(1040, 40, (1, 16), 0.4), (1, 1), (7, 9)),
    "sequence": make_plan(ChannelMap.random(256, 96, 32, 0.4), (3,), (140,), "causal", dilations=2),
    "volume": make_plan(ChannelMap.banded(32, 32, (16, 16), (8, 8)), (2, 3, 2), (3, 7, 5)),
    "dead taps": make_plan(ChannelMap.grouped(16, 16, 2), (5, 5), (2, 1)),
}


@pytest.mark.parametrize("pass_name", PASSES)
@pytest.mark.parametrize("name", LAYERS)
def test_each_number_of_rows_and_width_of_strips_and_boxes(name, pass_name):
    plan, rng, seen = Candidates(LAYERS[name]), np.random.default_rng(0), set()
    for rank, line in enumerate(plan.lines(pass_name, batch=2)):
        traits = set(re.findall(r"in \d+ rows|strips of \d+|boxes of \d+", line))
        if not traits <= seen:
            plan.check(rank, pass_name, rng)
        seen |= traits
    assert {"strips of 16", "strips of 32", "boxes of 16", "boxes of 32", "boxes of 64"} <= seen
