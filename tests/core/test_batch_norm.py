"""The batch norm in training through the C API, against float64."""

import ctypes

import numpy as np
import pytest

from blocksparse.core._c_api import Submit, Threads, core
from tests.guarded import guarded

EPSILON = 1e-3
BOUNDS = [(-np.inf, np.inf), (0, np.inf), (0, 6)]  # by bs_activation


class Norm(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("rows", "channels")),
        *((name, ctypes.c_void_p) for name in ("sums", "gamma", "beta", "residual", "output", "mean", "variance")),
        ("epsilon", ctypes.c_double),
        ("activation", ctypes.c_int32),
        ("threads", Threads),
    )


def random_inputs(rows, channels, has_residual):
    rng, image = np.random.default_rng([rows, channels]), (rows, channels)
    shapes = {"sums": image, "gamma": channels, "beta": channels, "for_output": image}
    shapes |= {"residual": image} if has_residual else {}
    return {name: 3 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def run(inputs, activation, threads=1, in_place=False):
    arrays = {name: guarded(own) for name, own in inputs.items()}
    images = ["output", "for_sums", *["for_residual"] * ("residual" in inputs)]
    vectors = ["mean", "variance", "for_gamma", "for_beta"]
    results = {
        name: guarded(np.full_like(inputs["sums" if name in images else "beta"], np.nan)) for name in images + vectors
    }
    if in_place:
        results |= {"output": arrays.get("residual", results["output"]), images[-1]: arrays["for_output"]}
    addresses = {name: own.ctypes.data for name, own in (arrays | results).items()}
    pool = Threads(threads, None, ctypes.cast(core().bs_cpu_start_thread, Submit))
    norm = Norm(
        *inputs["sums"].shape, *(addresses.get(name) for name, _ in Norm._fields_[2:9]), EPSILON, activation, pool
    )
    gradients = [addresses.get(f"for_{name}") for name in ("output", "sums", "gamma", "beta", "residual")]
    assert core().bs_batch_norm_forward(ctypes.byref(norm)) == 0, core().bs_last_error()
    assert core().bs_batch_norm_backward(ctypes.byref(norm), (ctypes.c_void_p * 5)(*gradients)) == 0
    return results


def expected(inputs, activation, output):
    """The gradient follows `output`, since rounding decides which side of a kink the nearest values fall on."""
    sums, gamma, beta = (inputs[name].astype(float) for name in ("sums", "gamma", "beta"))
    (floor, ceiling), deviation = BOUNDS[activation], np.sqrt(sums.var(axis=0) + EPSILON)
    normalised = (sums - sums.mean(axis=0)) / deviation
    inner = np.where((floor < output) & (output < ceiling), inputs["for_output"].astype(float), 0)
    return {
        "output": np.clip(gamma * normalised + beta + inputs.get("residual", 0), floor, ceiling),
        "mean": sums.mean(axis=0),
        "variance": sums.var(axis=0),
        "for_sums": gamma / deviation * (inner - inner.mean(axis=0) - normalised * (inner * normalised).mean(axis=0)),
        "for_gamma": (inner * normalised).sum(axis=0),
        "for_beta": inner.sum(axis=0),
        "for_residual": inner,
    }


@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.parametrize("activation", range(3))
@pytest.mark.parametrize("shape", [(1, 1), (7, 3), (255, 17), (256, 256), (257, 255), (700, 257), (30, 530)])
def test_both_directions(isa, shape, activation, has_residual):
    inputs = random_inputs(*shape, has_residual)
    results = run(inputs, activation)
    wanted = expected(inputs, activation, results["output"])
    for name, own in results.items():
        np.testing.assert_allclose(own, wanted[name], 1e-5, 1e-5 * (1 + np.abs(wanted[name]).max()), err_msg=name)
    for name, own in run(inputs, activation, threads=3, in_place=True).items():
        np.testing.assert_array_equal(own, results[name], name)


def test_a_large_mean_an_outlier_or_a_long_batch_leaves_the_variance_right(isa):
    inputs = random_inputs(300_000, 5, False)
    inputs["sums"][:, 1] += 1e6
    inputs["sums"][0, 2] = 1e5
    inputs["sums"][:16, 4] = 98765.43
    inputs["sums"][:, 3] = 12345.678
    got, wanted = run(inputs, 0, 2)["variance"], inputs["sums"].astype(float).var(axis=0)
    assert (np.abs(got - wanted) <= np.array([1e-6, 1e-6, 2e-6, 0, 3e-5]) * wanted + 1e-12).all(), (got, wanted)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_spoils_its_own_channel_alone(isa, value):
    inputs = random_inputs(300, 20, False)
    clean = run(inputs, 1)
    inputs["sums"][280, 17] = value
    spoilt = run(inputs, 1)
    for name in ("output", "variance", "for_sums"):
        assert np.isnan(spoilt[name][..., 17]).all()
        np.testing.assert_array_equal(np.delete(spoilt[name], 17, -1), np.delete(clean[name], 17, -1))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"channels": 0}, "needs channels"),
        ({"rows": 2**62}, "exceeds 2^63"),
        ({"epsilon": np.nan}, "epsilon must not be negative"),
        ({"activation": 4}, "linear, relu or relu6"),
        ({}, "is null"),
    ],
)
def test_bad_arguments(fields, message):
    assert core().bs_batch_norm_forward(ctypes.byref(Norm(**{"rows": 2, "channels": 2} | fields))) == 1
    assert message in core().bs_last_error().decode()
