"""What every front end does in the same way."""

import numpy as np
import pytest

from blocksparse import ChannelMap

from .ends import OVERLAPPING, on_jax, on_tensorflow, on_torch, stock


def cotangent(shape):
    return np.random.default_rng(1).integers(-8, 8, tuple(shape)) / 8


class Suite:
    @pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-12), ("float32", 1e-5), ("float16", 3e-3)])
    @pytest.mark.parametrize("seed", range(6))
    def test_values_and_gradients(self, dtype, tolerance, seed):
        random, rank = np.random.default_rng(seed), seed % 3 + 1
        channel_map = [OVERLAPPING, ChannelMap.random(16, 24, block=8, density=0.5)][seed % 2]
        size = tuple(random.integers(1, 4, rank).tolist())
        geometry = channel_map, size, *random.integers([1, 0, 1], 3).tolist()
        x = random.normal(size=(2, *random.integers(5, 9, rank), channel_map.in_channels)).astype(dtype)
        kernel = random.normal(size=channel_map.pair_count * np.prod(size)).astype(dtype)
        for got, wanted in zip(
            self.end(x, kernel, cotangent, *geometry), stock(x, kernel, cotangent, *geometry), strict=True
        ):
            assert got.dtype == dtype and got.shape == wanted.shape
            np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * np.abs(wanted).max())

    def test_an_empty_batch(self):
        y, of_x, of_kernel = self.end(np.ones((0, 5, 7)), np.ones(39), cotangent, OVERLAPPING, (3,), 1, 0, 1)
        assert (y.shape, of_x.shape, of_kernel.tolist()) == ((0, 3, 8), (0, 5, 7), [0] * 39)

    @pytest.mark.parametrize(
        ("x", "kernel", "message"),
        [
            (np.ones((1, 5, 6)), np.ones(39), r"input .*7.* channels|channels.*7"),
            (np.ones((1, 5, 7)), np.ones(38), r"filter .*39|weight .*\(8, 7, 3\)"),
            (np.ones((1, 5, 7), "int32"), np.ones(39), r"int32"),
            (np.ones((1, 5, 7), "float32"), np.ones(39), r"float64"),
        ],
    )
    def test_bad_tensors_are_named(self, x, kernel, message):
        with pytest.raises(Exception, match=message):
            self.end(x, kernel, cotangent, OVERLAPPING, (3,), 1, 0, 1)


class TestOnTorch(Suite):
    end = staticmethod(on_torch)


class TestOnJax(Suite):
    end = staticmethod(on_jax)


class TestOnTensorflow(Suite):
    end = staticmethod(on_tensorflow)
