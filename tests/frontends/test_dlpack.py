"""The core takes each framework's tensors as they are."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from blocksparse import ChannelMap
from blocksparse.core import CorePlan
from tests.cases import make_plan
from tests.oracle import answer

PLAN = make_plan(ChannelMap.grouped(8, 8, 2), 3, 6)
IMAGES, WEIGHTS = (np.random.default_rng(0).integers(-2, 3, shape) * 1.0 for shape in [(2, 6, 8), PLAN.weight_count])


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_tensors_of_two_frameworks_in_one_call(dtype):
    images = torch.tensor(IMAGES, dtype=getattr(torch, dtype))
    out = torch.full_like(images, torch.nan)
    assert CorePlan(PLAN).run("fprop", images, jnp.asarray(WEIGHTS, dtype), out=out) is out
    np.testing.assert_array_equal(out.double(), answer(PLAN, "fprop", IMAGES, WEIGHTS))


def test_an_immutable_result_is_refused():
    images, weights = jnp.asarray(IMAGES), jnp.asarray(WEIGHTS)
    with pytest.raises(ValueError, match="out is read-only"):
        CorePlan(PLAN).run("fprop", images, weights, out=images + 1)
