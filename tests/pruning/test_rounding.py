"""Ranges, rounded weights, the matrices behind them, and the search for a density."""

import numpy as np
import pytest

from blocksparse.pruning import Measurements, Report
from blocksparse.pruning._matrices import factored, inverted
from blocksparse.pruning._rounding import Range, round_together
from blocksparse.pruning._search import sparsest_within


def gram_of(size, rng):
    rows = (
        rng.standard_normal((4 * size, 3)) @ rng.standard_normal((3, size)) + rng.standard_normal((4 * size, size)) / 9
    )
    return (rows.T @ rows / len(rows)).astype(np.float32)


@pytest.mark.parametrize("size", [1, 49, 301])
def test_factors_and_inverses_of_badly_conditioned_matrices(size):
    gram = gram_of(size, np.random.default_rng(size))
    shifted = gram + 0.3 * np.eye(size)
    np.testing.assert_allclose(factored(gram, 0.3)[0], np.linalg.cholesky(shifted), atol=1e-3)
    np.testing.assert_allclose(inverted(gram, 0.3), np.linalg.inv(shifted), atol=2e-3)


@pytest.mark.parametrize("low", [0, -np.inf])
def test_a_range_clips_where_that_lessens_the_error(low):
    values = np.random.default_rng(0).laplace(size=(4, 200_000)).clip(low).astype(np.float32)
    found, scale = Range.of(list(values)), np.ptp(values) / 255
    whole = Range(scale, round(-values.min() / scale))
    assert np.square(found(values) - values).sum() < 0.9 * np.square(whole(values) - values).sum()
    assert (found.zero_point == 0) == (low == 0) and len(np.unique(found(values))) <= 256


@pytest.mark.parametrize("value", [0, 3, -1e-3, 1e30])
def test_a_constant_keeps_its_value(value):
    values = np.full(5, value, np.float32)
    np.testing.assert_allclose(Range.of([values])(values), values, rtol=1e-6)


@pytest.mark.parametrize("density", [1, 0.5])
def test_later_weights_make_up_for_earlier_ones(density):
    rng = np.random.default_rng(0)
    gram, scales = gram_of(300, rng), rng.uniform(0.5, 2, (300, 1)).astype(np.float32)
    is_kept = rng.random((300, 20)) < density
    weights = rng.standard_normal((300, 20), np.float32) * is_kept
    rounded, steps = round_together(weights, is_kept, gram, scales)
    np.testing.assert_allclose(rounded / steps, np.rint(rounded / steps).clip(-64, 64) * is_kept, atol=1e-4)
    ours, nearest = ((own - weights) * scales for own in (rounded, np.rint(weights / steps) * steps))
    assert np.trace(ours.T @ gram @ ours) < np.trace(nearest.T @ gram @ nearest) / 4


@pytest.mark.parametrize("seed", range(20))
def test_the_search_comes_near_the_limit_in_a_few_fits(seed):
    rng, tried = np.random.default_rng(seed), []
    floor, size, power, limit = rng.uniform([0, 0.2, 2, 0.06], [0.05, 4, 3.5, 0.3])

    def change_at(density):
        return np.sqrt(floor**2 + size * (1 - density) ** power)

    def fitted(density):
        tried.append(density)
        return density, Report((), Measurements(8, change_at(density), 1, 1, 1, 1))

    found, _ = sparsest_within(limit, lambda density: (1 - density) ** 2.7, fitted)
    assert change_at(found) <= limit < change_at(found - 0.06) and len(tried) <= 5
