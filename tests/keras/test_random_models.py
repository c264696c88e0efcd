"""Random models go through `sparsify`, saving, loading, `fit` and `densify`, beside the stock model at each step."""

import keras
import numpy as np
import pytest
from keras import layers as stock

from blocksparse import densify, sparsify
from tests.keras.helpers import assert_close, data, randomised, sparse_layers


class WithinBlocks(keras.constraints.Constraint):
    """Holds a stock kernel to a mask, so that training it is training the block-sparse layer."""

    def __init__(self, mask):
        self.mask = mask

    def __call__(self, kernel):
        return kernel * self.mask


def random_model(rng):
    rank, pick = int(rng.integers(1, 3)), lambda *options: options[rng.integers(len(options))]

    def layer(name, *arguments, **options):
        return getattr(stock, name.format(f"{rank}D"))(*arguments, **options)

    x = inputs = keras.Input((*[pick(None, int(rng.integers(5, 10)))] * rank, 16))
    for _ in range(rng.integers(2, 5)):
        before, size = x, pick(1, 2, 3, 3, 5)
        options = {"use_bias": pick(True, False), "activation": pick(None, None, None, "tanh"), "padding": "same"}
        kind = pick("Conv{}", "Conv{}", "Conv{}", "DepthwiseConv{}", "SeparableConv{}", "Conv{}Transpose")
        strides = pick(1, 1, 1, 2)
        if kind == "Conv{}" and strides == 1 and rng.random() < 0.4:
            x, options["padding"] = (
                layer("ZeroPadding{}", pick(size // 2, (size - 1, 0) if rank == 1 else 2))(x),
                "valid",
            )
        x = layer(kind, *[pick(16, 24)] * ("Depthwise" not in kind), size, strides, **options)(x)
        if rng.random() < 0.6:
            x = stock.BatchNormalization(center=pick(True, False), scale=pick(True, False))(x)
        if strides == 1 and options["padding"] == "same" and x.shape == before.shape:
            x = pick(lambda a, b: a + b, lambda a, b: stock.Add()([b, a]), lambda a, _: a)(x, before)
        x = pick(stock.ReLU(), stock.ReLU(6), stock.LeakyReLU(0.1), stock.Activation(pick("silu", "gelu", "elu")))(x)
    return randomised(keras.Model(inputs, stock.Dense(3)(layer("GlobalAveragePooling{}")(x))), rng)


def prune(model, rng):
    """Returns the masked kernels, by their layers' names."""
    masked = {}
    for layer in model.layers:
        if "Conv" in type(layer).__name__ and "Depthwise" not in type(layer).__name__:
            kernel = layer.pointwise_kernel if hasattr(layer, "pointwise_kernel") else layer.kernel
            tiles = rng.random(np.array(kernel.shape[-2:]) // 8) < 0.3
            tiles.flat[0], tiles.flat[1:4] = True, False
            masked[layer.name] = kernel, np.kron(tiles, np.ones((8, 8), np.float32))
            kernel.assign(kernel * masked[layer.name][1] * 3)
    return masked


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.large) for seed in range(6, 80))])
def test_a_random_model(tmp_path, seed):
    rng = np.random.default_rng(seed)
    model = random_model(rng)
    masked, images, targets = prune(model, rng), data(model, batch=8), rng.standard_normal((8, 3))
    options = {"fuse": seed % 2 == 1, "fold_batch_norm": seed % 5 != 4, "algorithm": ("auto", "direct")[seed % 3 == 2]}
    sparse = sparsify(model, block=8, verbose=False, **options)
    assert sparse_layers(sparse)
    assert_close(sparse(images), model(images))

    sparse.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(loaded(images), sparse(images))

    for name in {layer.name for layer in sparse_layers(sparse)} & masked.keys():
        masked[name][0].constraint = WithinBlocks(masked[name][1])
    for own in (loaded, model):
        own.compile(keras.optimizers.SGD(0.01), "mse", run_eagerly=own is model)
        own.fit(images, targets, batch_size=4, shuffle=False, verbose=0)
    assert_close(loaded(images), model(images), 1e-3)

    loaded.save_weights(tmp_path / "trained.weights.h5")
    sparse.load_weights(tmp_path / "trained.weights.h5")
    assert_close(densify(sparse)(images), model(images), 1e-3)
