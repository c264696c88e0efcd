"""The default choice, and direct convolution, which takes any call, against the float64 answer."""

import numpy as np
import pytest

from blocksparse.core import CorePlan, current_isa
from blocksparse.lut import ChannelMap
from tests.cases import DTYPES, PASSES, make_plan, random_epilogue, random_plan
from tests.core.algorithms import check
from tests.edge_cases import check_every_half_value


@pytest.mark.parametrize(
    ("algorithm", "seed"),
    [(None if seed < 60 else "direct-packed", seed) for seed in range(100)],
    indirect=["algorithm"],
)
def test_random_layers(isa, algorithm, seed):
    assert current_isa() == isa
    rng = np.random.default_rng(seed)
    plan = CorePlan(random_plan(rng))
    dtype, batch, threads = list(DTYPES)[seed % 4], int(rng.integers(1, 6)), int(rng.integers(1, 5))
    for pass_name in PASSES:
        for channels_last in (True, False):
            check(
                plan,
                pass_name,
                rng,
                dtype,
                batch,
                channels_last,
                fused=seed % 3 == 0 and random_epilogue(rng),
                threads=threads,
            )


MANY_TASKS = {
    "groups": make_plan(ChannelMap.grouped(128, 128, 32), (3, 3), (37, 41)),
    "strided": make_plan(ChannelMap.grouped(96, 144, 3), (3, 3), (29, 28), strides=2),
    "pruned": make_plan(ChannelMap.random(256, 256, 16, 0.25), (3, 3), (7, 7)),
    "pointwise": make_plan(ChannelMap.random(512, 128, (1, 16), 0.2), (1, 1), (14, 14)),
    "long": make_plan(ChannelMap.depthwise(40), 5, 9001, dilations=700),
    "volume": make_plan(ChannelMap.banded(48, 48, 16), (3, 3, 3), (6, 11, 12)),
}


@pytest.mark.parametrize(
    ("algorithm", "channels_last"), [(None, True), (None, False), ("direct-packed", True)], indirect=["algorithm"]
)
@pytest.mark.parametrize("name", MANY_TASKS)
def test_results_repeat_bit_for_bit_on_any_number_of_threads(isa, algorithm, name, channels_last):
    plan = CorePlan(MANY_TASKS[name])
    for pass_name in PASSES:
        assert "on 1 threads" not in plan.explain(
            pass_name, batch=3, dtype="float32", channels_last=channels_last, threads=7
        )
        check(plan, pass_name, np.random.default_rng(0), batch=3, channels_last=channels_last, threads=2)
        rng = np.random.default_rng(1)
        arrays = [rng.standard_normal(shape, np.float32) for shape in plan.shapes(pass_name, 3, channels_last)[:2]]
        runs = {plan.run(pass_name, *arrays, channels_last=channels_last, threads=n).tobytes() for n in (1, 2, 2, 7)}
        assert len(runs) == 1


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_half_value_is_read_and_rounded_exactly(isa, dtype):
    check_every_half_value(CorePlan, dtype)
