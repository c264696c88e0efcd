"""Vectorisation, Jacobians, second derivatives and threads, against the same done to stock layers."""

from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

from blocksparse import BlocksparseConv, layers
from tests.tensorflow.oracle import RAGGED, assert_all_close, full, normal
from tests.tensorflow.twins import sequential

BATCHES = tf.constant(normal(3, 2, 4, 5, 4), tf.float32)


def twin_models():
    """Ours and Keras's, of full blocks so that gradients differ only in layout."""
    down, up = {"strides": 2, "padding": "same", "activation": "relu"}, {"strides": 2, "activation": "tanh"}
    ours = sequential(
        [layers.BlocksparseConv(full(4, 5), 3, **down), layers.BlocksparseConvTranspose(full(5, 2), 2, **up)]
    )
    theirs = sequential([keras.layers.Conv2D(5, 3, **down), keras.layers.Conv2DTranspose(2, 2, **up)])
    ours.set_weights([normal(*weight.shape) / 4 for weight in ours.weights])
    theirs.set_weights([weight for layer in ours.layers for weight in (layer.dense_kernel(), layer.bias)])
    return ours, theirs


def flat(gradients, leading=0):
    """Keras's gradients, with the kernels' laid out as those of one block."""

    def as_block(kernel):
        return np.moveaxis(kernel, (-1, -2), (leading, leading + 1)).reshape(*kernel.shape[:leading], -1)

    return [as_block(np.asarray(part)) if len(part.shape) == leading + 4 else part for part in gradients]


@pytest.mark.parametrize("shape", [BATCHES.shape, (None, None, None, None, 4)], ids=["static", "unknown"])
def test_vectorized_map_folds_values_and_input_gradients_into_the_batch(shape):
    def both(model, images):
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(images)
            outputs = model(images)
        return outputs, tape.gradient(outputs, images)

    ours, theirs = twin_models()

    @tf.function(input_signature=[tf.TensorSpec(shape)], autograph=False)
    def mapped(batches):
        return tf.vectorized_map(lambda images: both(ours, images), batches, fallback_to_while_loop=False)

    expected = zip(*(both(theirs, images) for images in BATCHES), strict=True)
    assert_all_close(mapped(BATCHES), list(expected), 1e-5)


def test_vectorized_map_over_filters():
    op = BlocksparseConv(RAGGED, (3,), (5,))
    filters, images = normal(3, op.sizeF), normal(2, 6, 5)
    expected = [op.fprop_test(np.split(F, [18, 36]), images) for F in filters]
    assert_all_close([tf.vectorized_map(lambda F: op(F, images), filters)], [expected])


def test_per_example_gradients():
    def gradients(model, images):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(images) ** 2)
        return tape.gradient(loss, model.weights)

    ours, theirs = twin_models()
    expected = zip(*(flat(gradients(theirs, images)) for images in BATCHES), strict=True)
    assert_all_close(tf.vectorized_map(lambda images: gradients(ours, images), BATCHES), list(expected), 1e-5)


def test_jacobians():
    def jacobians(model):
        images = BATCHES[0]
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(images)
            outputs = tf.reshape(model(images), (2, -1))
        return [tape.batch_jacobian(outputs, images), *tape.jacobian(outputs, model.weights)]

    ours, theirs = map(jacobians, twin_models())
    assert_all_close(ours, [theirs[0], *flat(theirs[1:], 2)], 1e-5)


@pytest.mark.parametrize("image_size", [(3,), (3, 2), (2, 3, 2)])
def test_the_jacobian_of_a_channels_first_bias(image_size):
    layer = layers.BlocksparseConv(full(1, 2), 1, data_format="channels_first")
    with tf.GradientTape() as tape:
        outputs = layer(tf.ones((2, 1, *image_size)))
    channel = np.indices(outputs.shape)[1]
    np.testing.assert_array_equal(tape.jacobian(outputs, layer.bias), np.eye(2, dtype=np.float32)[channel], strict=True)


@pytest.mark.parametrize("traced", [False, True])
def test_a_gradient_penalty(traced):
    def penalty_gradients(model):
        images = BATCHES[0]
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(images)
                scores = model(images)
            slopes = inner.gradient(scores, [images, *model.weights])
            penalty = (tf.norm(slopes[0]) - 1) ** 2 + sum(tf.reduce_mean(slope**2) for slope in slopes[1:]) / 100
        return outer.gradient(penalty, model.weights)

    ours, theirs = twin_models()
    function = tf.function(penalty_gradients, autograph=False) if traced else penalty_gradients
    assert_all_close(function(ours), flat(penalty_gradients(theirs)), 1e-4)


@pytest.mark.parametrize("traced", [False, True])
def test_many_threads_call_one_model_on_many_sizes(traced):
    ours, theirs = twin_models()
    function = tf.function(ours).get_concrete_function(tf.TensorSpec((None, None, None, 4))) if traced else ours
    inputs = [tf.constant(normal(1 + size % 3, 3 + size, 40 - size, 4), tf.float32) for size in range(24)]

    def results(model, images):
        with tf.GradientTape() as tape:
            tape.watch(images)
            outputs = model(images)
        return outputs, tape.gradient(outputs, images)

    results(function, inputs[0])  # TensorFlow builds a function's gradient on first use, without a lock
    expected = [results(theirs, images) for images in inputs]
    with ThreadPoolExecutor(8) as pool:
        for got, want in zip(pool.map(lambda images: results(function, images), inputs * 4), expected * 4, strict=True):
            assert_all_close(got, want, 1e-5)
