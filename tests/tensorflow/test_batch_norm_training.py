"""A layer's batch norm in training, against stock ops in float64."""

from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf

from blocksparse import layers
from blocksparse.tensorflow import Epilogue, batch_norm
from blocksparse.tensorflow.epilogue import ACTIVATIONS
from blocksparse.tensorflow.library import raw_ops
from tests.tensorflow.oracle import BAD_INPUT, assert_all_close, full, normal

EPSILON = 0.01
MODES = {
    "eager": lambda function: function,
    "graph": partial(tf.function, autograph=False),
    "xla": partial(tf.function, autograph=False, jit_compile=True),
}


def ours(activation, sums, gamma, beta, residual=None):
    return batch_norm.train(sums, Epilogue({"gamma": gamma, "beta": beta}, residual, activation, epsilon=EPSILON))


def stock(activation, sums, gamma, beta, residual=0):
    moments = tf.nn.moments(sums, list(range(len(sums.shape) - 1)))
    return ACTIVATIONS[activation](
        tf.nn.batch_normalization(sums, *moments, beta, gamma, EPSILON) + residual, 0.2
    ), *moments


def tensors(has_residual, dtype, shape=(4, 5, 6)):
    shapes = [shape, shape[-1:], shape[-1:], *[shape] * has_residual]
    return [tf.constant(3 * normal(*own, seed=seed), dtype) for seed, own in enumerate(shapes)]


def with_two_gradients(function, *inputs):
    with tf.GradientTape() as outer:
        outer.watch(inputs)
        with tf.GradientTape() as inner:
            inner.watch(inputs)
            results = function(*inputs)
            loss = tf.reduce_sum(tf.sin(results[0]))
        first = inner.gradient(loss, inputs)
        penalty = tf.add_n([tf.reduce_sum(tf.square(own)) for own in first])
    return [*results, *first, *outer.gradient(penalty, inputs)]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("activation", "has_residual"), [("linear", False), ("relu", True), ("relu6", False), ("silu", True)]
)
def test_values_and_gradients_of_two_orders(mode, activation, has_residual):
    function = MODES[mode](lambda *inputs: with_two_gradients(partial(ours, activation), *inputs))
    wanted = with_two_gradients(partial(stock, activation), *tensors(has_residual, "float64"))
    assert_all_close(function(*tensors(has_residual, "float32")), wanted, 1e-4)


def test_forward_mode_and_jacobians():
    def derivatives(function, inputs):
        with tf.autodiff.ForwardAccumulator(inputs, [tf.cos(own) for own in inputs]) as forward:
            output = function("relu", *inputs)[0]
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            again = function("relu", *inputs)[0]
        return [forward.jvp(output), *tape.jacobian(again, inputs)]

    wanted = derivatives(stock, tensors(True, "float64", (4, 3)))
    assert_all_close(derivatives(ours, tensors(True, "float32", (4, 3))), wanted, 1e-4)


def test_under_xla_the_batch_size_may_depend_on_values():
    def step(function, keep, sums, *vectors):
        with tf.GradientTape() as tape:
            tape.watch(vectors)
            kept = tf.boolean_mask(sums, keep)
            tape.watch(kept)
            results = function("relu", kept, *vectors)
            loss = tf.reduce_sum(tf.sin(results[0]))
        return [*results, *tape.gradient(loss, [kept, *vectors])]

    keep = tf.constant([True, False, True, True])
    got = MODES["xla"](lambda *inputs: step(ours, *inputs))(keep, *tensors(False, "float32"))
    assert_all_close(got, step(stock, keep, *tensors(False, "float64")), 1e-4)


@pytest.mark.parametrize(
    ("shape", "gpus", "op"),
    [
        ((3, 7, 5), [], "BlocksparseBatchNorm"),
        ((3, 4, 3, 5), [], "BlocksparseBatchNorm"),
        ((3, 2, 3, 2, 5), [], "BlocksparseBatchNorm"),
        ((3, 4, 3, 5), ["a GPU"], "FusedBatchNormV3"),
        ((3, 7, 5), ["a GPU"], "Rsqrt"),
    ],
)
def test_a_layer_takes_the_op_that_its_devices_run(monkeypatch, shape, gpus, op):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: gpus)
    monkeypatch.setattr("blocksparse.tensorflow.library.cuda_architectures", lambda: ["sm_90"])
    norm = keras.layers.BatchNormalization(epsilon=EPSILON, momentum=0.5)
    layer = layers.BlocksparseConv(full(5, 5), 1, activation="relu", batch_norm=norm)
    layer.build(shape)
    images, gamma, beta, residual = tensors(True, "float64", shape)
    norm.gamma.assign(gamma.numpy()), norm.beta.assign(beta.numpy())
    traced = tf.function(partial(layer, training=True), autograph=False).get_concrete_function(
        tf.TensorSpec([None] * (len(shape) - 1) + [5]), residual=tf.TensorSpec(shape)
    )
    assert op in {own.type for own in traced.graph.get_operations()}
    output, mean, variance = stock(
        "relu", images @ np.float64(layer.dense_kernel()).reshape(5, 5), gamma, beta, residual
    )
    got = traced(tf.cast(images, "float32"), residual=tf.cast(residual, "float32"))
    assert_all_close([got, norm.moving_mean, norm.moving_variance], [output, mean / 2, (variance + 1) / 2], 1e-5)


def test_a_saved_training_graph_runs_and_differentiates(tmp_path):
    module, inputs = tf.Module(), tensors(True, "float32")
    module.run = tf.function(lambda *own: ours("relu", *own), list(map(tf.TensorSpec.from_tensor, inputs)))
    tf.saved_model.save(module, str(tmp_path))
    wanted = with_two_gradients(partial(stock, "relu"), *tensors(True, "float64"))
    assert_all_close(with_two_gradients(tf.saved_model.load(str(tmp_path)).run, *inputs), wanted, 1e-4)


def test_inputs_that_others_hold_keep_their_values():
    inputs, gradient = tensors(True, "float32"), tf.ones((4, 5, 6))
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        output = ours("relu", *inputs)[0]
    tape.gradient(output, inputs, gradient)
    assert_all_close([*inputs, gradient], [*tensors(True, "float32"), np.ones((4, 5, 6))], 0)


def test_an_empty_batch_has_gradients_of_zero():
    inputs = tensors(False, "float32", (0, 5, 6))
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        output = ours("relu", *inputs)[0]
    for gradient, own in zip(tape.gradient(output, inputs), inputs, strict=True):
        np.testing.assert_array_equal(gradient, np.zeros(own.shape), strict=False)


@pytest.mark.parametrize("mode", ["eager", "xla"])
@pytest.mark.parametrize(
    ("shapes", "epsilon", "message"),
    [
        ([(6,), (6,), (6,)], 0.1, "must have a batch and channels"),
        ([(4, 0), (0,), (0,)], 0.1, "must have a batch and channels"),
        ([(4, 6), (6,), (5,)], 0.1, "an element for each channel"),
        ([(4, 6), (6,), (6,), (1, 6)], 0.1, "residual must have the output's shape"),
        ([(4, 6), (6,), (6,), (4, 6), (4, 6)], 0.1, "at most one residual"),
        ([(4, 6), (6,), (6,)], -1, "epsilon must not be negative"),
    ],
)
def test_bad_input(mode, shapes, epsilon, message):
    function = MODES[mode](lambda *own: raw_ops.blocksparse_batch_norm(*own[:3], list(own[3:]), epsilon=epsilon))
    with pytest.raises(BAD_INPUT, match=message):
        function(*map(tf.ones, shapes))
