"""What the core makes of a call's weights on any back end. `run` takes `CorePlan.run`'s arguments and a batch norm."""

import numpy as np

from blocksparse.core import PreparedWeights
from blocksparse.lut import ChannelMap
from tests.cases import DTYPES, make_plan
from tests.oracle import answer, apply_epilogue, assert_close

LAYER = make_plan(ChannelMap.banded(12, 20, 4), 3, 7)


def check_batch_norm(run, pass_name, dtype, seed):
    """Any of the vectors, in any dtypes. A second call finds them folded, and does not read them again."""
    rng = np.random.default_rng(seed)
    inputs, outputs = (12, 20) if pass_name == "fprop" else (20, 12)
    source, weights = (rng.standard_normal(s).astype(DTYPES[dtype]) for s in ((2, 7, inputs), LAYER.weight_count))
    names = ["mean", "variance", *(name for name in ("scale", "bias", "gamma", "beta") if rng.random() < 0.6)]
    vectors = {name: rng.standard_normal(outputs).astype(DTYPES[rng.choice(list(DTYPES))]) for name in names}
    vectors["variance"] = np.abs(vectors["variance"])

    wide = {"scale": 1, "bias": 0, "gamma": 1, "beta": 0} | {k: v.astype(np.float64) for k, v in vectors.items()}
    gain = wide["gamma"] / np.sqrt(wide["variance"] + 0.1)
    sums, magnitude = answer(LAYER, pass_name, source, weights), answer(LAYER, pass_name, abs(source), abs(weights))
    bias = gain * (wide["bias"] - wide["mean"]) + wide["beta"]
    want, magnitude = apply_epilogue(sums, magnitude, gain * wide["scale"], bias)

    prepared = PreparedWeights()
    for own in (None, prepared):
        assert_close(run(pass_name, source, weights, epsilon=0.1, prepared=own, **vectors), want, magnitude + 1)
    packings, poisoned = prepared.packings, {name: np.full_like(vector, np.nan) for name, vector in vectors.items()}
    assert_close(run(pass_name, source, weights, epsilon=0.1, prepared=prepared, **poisoned), want, magnitude + 1)
    assert prepared.packings == packings > 0


def check_rounding(make_run, dtype):
    """A float32 filter is rounded as NumPy rounds: ties, subnormals, overflow and NaN included."""
    with np.errstate(all="ignore"):
        exact = np.arange(0, 2**16, 37, dtype=np.uint16).view(DTYPES[dtype]).astype(np.float32)
        following = np.arange(1, 2**16, 37, dtype=np.uint16).view(DTYPES[dtype]).astype(np.float32)
        ties = exact / 2 + following / 2
        odd = np.float32([65519.99, 65520, 3.4e38, np.inf, -np.inf, np.nan, 2**-25, 2**-24 * 0.75])
        weights = np.concatenate([exact, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), odd])
        if dtype == "bfloat16":  # a processor may flush these in its products
            weights = weights[~(np.abs(weights) < 2**-126)]
        want = weights.astype(DTYPES[dtype]).astype(np.float32)
    run = make_run(make_plan(ChannelMap.grouped(1, len(weights), 1), 1, 1))
    got = run("fprop", np.ones((1, 1, 1), DTYPES[dtype]), weights)
    np.testing.assert_array_equal(got.ravel().astype(np.float32), want)
