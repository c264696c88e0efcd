"""Every front end keeps the past and the signs exact, in its result and in its input gradient."""

import numpy as np
import pytest

from blocksparse import ChannelMap

from .ends import on_jax, on_tensorflow, on_torch

GROUPS = ChannelMap.grouped(64, 64, 2)
pytestmark = pytest.mark.parametrize("end", [on_torch, on_jax, on_tensorflow])


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.mark.parametrize("is_masked", [False, True], ids=["padded by hand", "masked"])
def test_later_rows_leave_earlier_ones(end, is_masked):
    kernel = normal(GROUPS.pair_count, 9) * (np.arange(9) < (5 if is_masked else 9))

    def run(late, early):
        images, cotangent = normal(2, 16, 16, 64), normal(2, 16, 16, 64)
        images[:, 9:] *= late
        cotangent[:, :9] *= early
        padded = images if is_masked else np.pad(images, [(0, 0), (2, 0), (1, 1), (0, 0)])
        outputs, gradient, _ = end(padded, kernel.ravel(), lambda _: cotangent, GROUPS, (3, 3), 1, int(is_masked), 1)
        return outputs[:, :9], gradient[:, -7:]

    np.testing.assert_equal(run(1e8, 1e8), run(1, 1))


def test_a_blur_is_never_negative(end):
    images = np.maximum(normal(2, 16, 16, 64) - 3, 0)
    outputs, gradient, _ = end(images, np.abs(normal(GROUPS.pair_count * 9)), lambda _: images, GROUPS, (3, 3), 1, 1, 1)
    is_lit = np.pad(images.reshape(2, 16, 16, 2, 32).any(axis=-1), [(0, 0), (1, 1), (1, 1), (0, 0)])
    is_reached = np.lib.stride_tricks.sliding_window_view(is_lit, (3, 3), axis=(1, 2)).any(axis=(-2, -1))
    for own in outputs, gradient:
        np.testing.assert_array_equal(np.sign(own), np.repeat(is_reached, 32, axis=-1))
