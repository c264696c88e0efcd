"""Both layers inside Keras models, each trained beside a twin of Keras's own layers."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from blocksparse.layers import BlocksparseConv, BlocksparseConvTranspose
from tests.tensorflow.oracle import RAGGED, assert_all_close, normal
from tests.tensorflow.twins import IMAGES, fit, sequential, twin_layers, weights_as_in_keras, weights_of


def functional(layers):
    images = keras.Input((6, 6, 4))
    return keras.Model(images, layers[1](layers[0](images)) + images[..., :3])


class Subclassed(keras.Model):
    def __init__(self, layers):
        super().__init__()
        self.down, self.up = layers

    def call(self, images):
        return self.up(self.down(images))


def assert_train_alike(ours, theirs, make=sequential, tolerance=1e-5):
    start = weights_of(theirs)
    assert_all_close(fit(make(ours)), fit(make(theirs)), tolerance)
    assert_all_close(weights_as_in_keras(ours), weights_of(theirs), tolerance)
    assert np.abs(weights_of(theirs)[2] - start[2]).max() > 5 * tolerance


@pytest.mark.parametrize("make", [sequential, functional, Subclassed])
def test_each_kind_of_model(make):
    assert_train_alike(*twin_layers(), make)


@pytest.mark.parametrize(("policy", "tolerance"), [("mixed_float16", 2e-3), ("mixed_bfloat16", 1e-2)])
def test_mixed_precision(policy, tolerance):
    _, in_float32 = twin_layers()
    keras.config.set_dtype_policy(policy)
    try:
        ours, _ = twin_layers()
        model = sequential(ours)
        fit(model)
    finally:
        keras.config.set_dtype_policy("float32")
    assert model(IMAGES).dtype.name == policy.removeprefix("mixed_")
    assert {weight.dtype for weight in model.weights} == {"float32"}
    assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer) == (policy == "mixed_float16")
    fit(sequential(in_float32))
    assert_all_close(weights_as_in_keras(ours), weights_of(in_float32), tolerance)


def test_regularizers_and_constraints():
    assert_train_alike(
        *twin_layers(
            kernel_regularizer=keras.regularizers.L2(0.05),
            bias_regularizer="l1",
            activity_regularizer=keras.regularizers.L2(1e-3),
            kernel_constraint=keras.constraints.UnitNorm([0, 1, 2]),
            bias_constraint="non_neg",
        )
    )


def test_a_frozen_layer_keeps_its_weights_and_passes_gradients_on():
    ours, theirs = twin_layers()
    ours[1].trainable = theirs[1].trainable = False
    start = weights_of(ours)
    assert_all_close(fit(sequential(ours)), fit(sequential(theirs)), 1e-5)
    assert_all_close(weights_as_in_keras(ours), weights_of(theirs), 1e-5)
    assert [np.array_equal(*pair) for pair in zip(start, weights_of(ours), strict=True)] == [False, False, True, True]


@pytest.mark.parametrize("make", [sequential, functional])
def test_clone_model_gives_new_weights_in_the_same_layers(make):
    model, twin = map(make, twin_layers())
    clone = keras.models.clone_model(model)
    assert not np.allclose(clone(IMAGES), model(IMAGES))
    clone.set_weights(model.get_weights())
    assert_all_close([clone(IMAGES)], [twin(IMAGES)], 1e-5)


def test_one_trace_serves_every_batch_and_image_size():
    model, twin = map(sequential, twin_layers())
    function = tf.function(model).get_concrete_function(tf.TensorSpec((None, None, None, 4)))
    for shape in [(1, 1, 1, 4), (3, 7, 4, 4), (2, 10, 33, 4)]:
        images = tf.constant(normal(*shape), tf.float32)
        assert_all_close([function(images)], [twin(images)], 1e-5)


@pytest.mark.parametrize("kind", [BlocksparseConv, BlocksparseConvTranspose])
def test_another_back_end_is_told_what_to_do(kind, monkeypatch):
    monkeypatch.setattr(keras.config, "backend", lambda: "numpy")
    with pytest.raises(RuntimeError, match=r"its 'numpy' back end. Set KERAS_BACKEND"):
        kind(RAGGED, 3)
