"""The CPU's algorithms, and a check that holds a pass to the error bound of the one that runs it."""

from pathlib import Path

import numpy as np
import pytest

from blocksparse.core import current_isa
from tests.cases import check_pass
from tests.oracle import answer

# Each setting, and how `explain` names the algorithm.
ALGORITHMS = {
    "direct-packed": "by direct convolution",
    "winograd-1d": "by 1-D Winograd",
    "indirect": "by indirect convolution",
    "winograd-2d": "by 2-D Winograd",
}
LANES = {"avx512": 16, "avx2": 8, "baseline": 4}


def on_algorithms(*names):
    """Runs a test with each of these forced. None is the default choice."""
    use, parametrize = pytest.mark.usefixtures("algorithm"), pytest.mark.parametrize("algorithm", names, indirect=True)
    return lambda test: use(parametrize(test))


def forcing(name):
    """The `pytestmark` of a module whose tests all force one algorithm."""
    return [pytest.mark.usefixtures("algorithm"), pytest.mark.parametrize("algorithm", [name], indirect=True, ids=[""])]


def has_dot_products():
    return current_isa() == "avx512" and "avx512_bf16" in Path("/proc/cpuinfo").read_text()


def acausal_padding(rng, window):
    """Random padding that leaves a layer its transforms, as a causal layer has none."""
    padding = []
    for span, stride in zip(window.dilated_size, window.strides, strict=True):
        if span == 1:
            padding.append((-rng.integers(2), 0))
        else:
            padding.append((rng.integers(1, max(span - stride, (span + 1) // 2)), stride + rng.integers(3)))
    return padding


def assert_accurate(plan, pass_name, rng, batch):
    """On random data, as docs/reference/numerics.md promises."""
    arrays = [rng.standard_normal(shape, np.float32) for shape in plan.shapes(pass_name, batch, True)[:2]]
    arrays[0] = np.maximum(arrays[0], 0)  # as after a ReLU
    want = answer(plan.plan, pass_name, *arrays)
    error = np.abs(plan.run(pass_name, *arrays) - want) / np.sqrt(np.mean(want**2))
    assert np.sqrt(np.mean(error**2)) < 5e-6 and error.max() < 1e-4


def check(plan, pass_name, rng, dtype="float32", batch=2, channels_last=True, threads=3, **options):
    """`check_pass`, which returns what `explain` says of the pass."""
    text = plan.explain(pass_name, batch=batch, dtype=dtype, channels_last=channels_last, threads=threads)
    if "Winograd" in text:
        # The worst element of a patch is off by a few times the mean error, which has a test of its own.
        options |= {"is_winograd": True, "term_error": 3e-5 if "2-D" in text else 1e-5}
    try:
        check_pass(plan, pass_name, rng, dtype, batch, channels_last, threads=threads, **options)
    except AssertionError as error:
        error.add_note(f"{plan.plan.channel_map}, {dtype}, {options.get('fused')}: {text}")
        raise
    return text
