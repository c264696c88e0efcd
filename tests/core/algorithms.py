"""The CPU's algorithms, and a check that holds a pass to the error bound of the one that runs it."""

from pathlib import Path

import pytest

from blocksparse.core import current_isa
from tests.cases import check_pass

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
