"""Models as users write them: with wrappers, and with objects that were never registered for saving."""

import keras
import numpy as np
import pytest
from keras import layers as stock

from blocksparse import densify, freeze_batch_norms, layers, sparsify
from blocksparse.lut import inspector
from tests.keras.helpers import assert_same_results, data, randomised, sparse_layers, stack


@pytest.mark.parametrize("steps", [3, None])
@pytest.mark.parametrize("holds", ["a layer", "a separable layer", "a model"])
def test_time_distributed(tmp_path, holds, steps):
    inner = {
        "a layer": lambda: stock.Conv2D(32, 3, activation="tanh"),
        "a separable layer": lambda: stock.SeparableConv2D(32, 3),
        "a model": lambda: stack(
            (5, 5, 32), stock.Conv2D(32, 3), stock.BatchNormalization(), stock.ReLU(), stock.Flatten()
        ),
    }[holds]()
    model = stack((steps, 5, 5, 32), stock.TimeDistributed(inner, name="frames"), stock.BatchNormalization())
    (kernel,) = (weight for weight in model.weights if weight.shape[-2:] == (32, 32))
    kernel.assign(kernel * np.kron(np.eye(2), np.ones((16, 16))))
    sparse, report = sparsify(model, verbose=False, return_report=True, fuse=True)
    (row,) = report.layers
    assert (row.skipped, row.density) == (None, 0.5)
    assert row.flops_before == (steps and 2 * steps * 9 * (32 * 32 + 9 * 32 if "separable" in holds else 9 * 32 * 32))
    assert type(sparse.get_layer("frames")) is stock.TimeDistributed
    sparse.save(tmp_path / "model.keras")
    for other in (sparse, keras.saving.load_model(tmp_path / "model.keras"), dense := densify(sparse)):
        assert_same_results(other, model)
    assert not sparse_layers(dense)
    assert [*inspector.load(tmp_path / "model.keras").plans.values()][-1].geometry.output_size == (3, 3)


def test_a_shared_wrapper_stays_shared():
    inputs, wrapper = keras.Input((2, 5, 8)), stock.TimeDistributed(stock.Conv1D(8, 3, padding="same", groups=2))
    model = randomised(keras.Model(inputs, wrapper(wrapper(inputs))))
    sparse = sparsify(model, verbose=False)
    assert len(sparse.layers) == 2 and len(sparse_layers(sparse)) == 1
    assert_same_results(sparse, model)


def test_objects_that_are_not_registered():
    def wave(x):
        return keras.ops.sin(x)

    def relu(x):  # not Keras's
        return x * 2

    class Half(keras.initializers.Initializer):
        def __call__(self, shape, dtype=None):
            return keras.ops.full(shape, 0.5, dtype)

    class Penalty(keras.Regularizer):  # which has no configuration
        def __call__(self, weights):
            return keras.ops.sum(weights**2)

    class Gain(keras.Layer):
        def build(self, shape):
            self.gain = self.add_weight(shape=shape[-1:], initializer=Half())

        def call(self, inputs):
            return inputs * self.gain

        def compute_output_shape(self, shape):
            return shape

    with keras.saving.custom_object_scope({"wave": wave, "Half": Half}):  # this wrapper copies its layer
        recurrent = stock.Bidirectional(stock.GRU(4, activation=wave, kernel_initializer=Half()))
    model = stack(
        (6, 8),
        stock.Conv1D(8, 3, groups=2, activation=wave, kernel_initializer=Half(), kernel_regularizer=Penalty()),
        stock.Conv1D(8, 1, groups=2, bias_initializer=Half()),
        stock.BatchNormalization(gamma_initializer=Half()),
        stock.Dense(8, activation=lambda x: wave(x) + 1, kernel_regularizer=Penalty(), bias_initializer=Half()),
        stock.Dense(8, activation=relu),
        stock.TimeDistributed(Gain()),
        stock.TimeDistributed(stock.Dense(8, activation=lambda x: wave(x) - 1)),
        recurrent,
    )
    sparse = sparsify(model, verbose=False)
    for other in (sparse, sparsify(sparse, verbose=False, fuse=True), densify(sparse)):
        assert_same_results(other, model)
        np.testing.assert_allclose(sum(other.losses), sum(model.losses), rtol=1e-5)


def test_one_call_freezes_every_batch_norm_and_the_report_names_it():
    nested = stack((4, 8), stock.BatchNormalization())
    model = stack((6, 8), stock.Conv1D(8, 3, groups=2), stock.BatchNormalization(), nested, stock.BatchNormalization())
    sparse, report = sparsify(model, fold_batch_norm=True, verbose=False, return_report=True)
    assert "freeze_batch_norms(model)" in str(report)
    assert len(freeze_batch_norms(sparse)) == 3 and len(sparse.trainable_weights) == 2
    assert_same_results(lambda images: sparse(images, training=True), model)
    freeze_batch_norms(sparse, frozen=False)
    assert len(sparse.trainable_weights) == 8
    assert "freeze" not in str(sparsify(model, verbose=False, return_report=True)[1])


def test_the_inspector_knows_the_sizes_of_a_converted_model(tmp_path):
    sparsify(stack((5, 2), stock.Conv1D(2, 1, groups=2)), verbose=False).save(tmp_path / "model.keras")
    (plan,) = inspector.load(tmp_path / "model.keras").plans.values()
    assert plan.geometry.input_size == (5,)


@pytest.mark.parametrize("fuse", [False, True])
def test_a_model_that_pads_by_hand_stays_causal(fuse):
    model = stack((16, 14, 32), stock.ZeroPadding2D(((2, 0), (1, 1))), stock.Conv2D(32, 3, groups=2))
    sparse, images = sparsify(model, verbose=False, fuse=fuse), data(model)
    past = sparse(images)[:, :9]
    images[:, 9:] = -99999
    np.testing.assert_array_equal(sparse(images)[:, :9], past)


def test_the_algorithm_reaches_every_new_layer():
    model = stack((9, 32), stock.SeparableConv1D(32, 3), stock.Conv1DTranspose(32, 3))
    sparse = sparsify(model, 0.25, 8, verbose=False, algorithm="direct")
    assert [layer.algorithm for layer in sparse.layers] == ["direct"] * 3
    assert isinstance(sparse.layers[-1], layers.BlocksparseConvTranspose)
    with pytest.raises(ValueError, match="algorithm must be"):
        sparsify(model, algorithm=None)
