"""The GPU's kernels that fold a batch norm and round a float32 filter."""

import pytest

from tests import folding
from tests.cases import DTYPES
from tests.cuda.adapter import GpuPlan


@pytest.mark.parametrize(("seed", "dtype"), list(enumerate(DTYPES)))
def test_a_batch_norm_is_folded_once(gpu, seed, dtype):
    folding.check_batch_norm(GpuPlan(folding.LAYER).run, ("fprop", "bprop")[seed % 2], dtype, seed)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_float32_filter_is_rounded_to_the_nearest(gpu, dtype):
    folding.check_rounding(lambda plan: GpuPlan(plan).run, dtype)
