"""Small models with random weights."""

import keras
import numpy as np

from blocksparse import layers


def randomised(model, seed=0):
    """Every weight differs from its initial value, and variances stay positive."""
    rng = np.random.default_rng(seed)
    for weight in model.weights:
        if "kernel" in weight.name:
            weight.assign(rng.standard_normal(weight.shape) * 0.1)
        elif "float" in weight.dtype:
            weight.assign(
                rng.uniform(0.5, 1.5, weight.shape)
                * (1 if "variance" in weight.name else rng.choice([-1, 1], weight.shape))
            )
    return model


def stack(shape, *parts):
    return randomised(keras.Sequential([keras.Input(shape), *parts]))


def data(model, batch=2, seed=1):
    rng = np.random.default_rng(seed)
    return rng.standard_normal([batch, *(size or 7 for size in model.inputs[0].shape[1:])]).astype("float32")


def assert_same_results(got, want, images=None, tolerance=1e-4, **options):
    images = data(want) if images is None else images
    assert_close(got(images, **options), want(images, **options), tolerance)


def assert_close(got, want, tolerance=1e-4):
    for ours, theirs in zip(keras.tree.flatten(got), keras.tree.flatten(want), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        theirs = np.asarray(theirs, np.float64)
        assert np.abs(theirs).max() > 0
        np.testing.assert_allclose(np.asarray(ours, np.float64), theirs, rtol=0, atol=tolerance * np.abs(theirs).max())


def sparse_layers(model):
    kinds = layers.BlocksparseConv, layers.BlocksparseConvTranspose
    return [layer for layer in model._flatten_layers() if isinstance(layer, kinds)]
