"""Weight normalisation, the batch norms and `cwise_linear`, with their references, against stock TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf

from blocksparse import BlocksparseConv, BlocksparseDeconv, batch_norm, cwise_linear, norms
from tests.tensorflow.oracle import BAD_INPUT, RAGGED, assert_all_close, normal, output_gradient, value_and_gradients


def blocks_of(op, flat):
    return tf.split(flat, [int(np.prod(op.f_shape(block))) for block in range(op.blocks)])


@pytest.mark.parametrize("has_gain", [False, True])
@pytest.mark.parametrize(("kind", "output_axis"), [(BlocksparseConv, 0), (BlocksparseDeconv, 1)])
def test_weight_normalisation(kind, output_axis, has_gain):
    op, epsilon = kind(RAGGED, (2, 3), (5, 5)), 1e-3
    F, gain = normal(op.sizeF), normal(6) if has_gain else None
    F[-6:] *= 1e-3  # a filter shorter than epsilon allows

    def stock(flat, gains=None):
        gains = tf.split(tf.ones(6, tf.float64) if gains is None else gains, [2, 3, 1])
        blocks = [tf.reshape(block, [*op.f_shape(i)[:2], 6]) for i, block in enumerate(blocks_of(op, flat))]
        units = [tf.math.l2_normalize(block, [1 - output_axis, 2], epsilon) for block in blocks]
        scaled = [unit * tf.expand_dims(g, 1 - output_axis)[..., None] for unit, g in zip(units, gains, strict=True)]
        return tf.concat([tf.reshape(block, [-1]) for block in scaled], 0)

    def ours(flat, gains=None):
        return op.l2_normalize(flat, gains, epsilon, np.float64)

    arguments = (F, gain) if has_gain else (F,)
    expected = value_and_gradients(stock, *arguments)
    assert_all_close(value_and_gradients(ours, *arguments), expected)
    assert_all_close(value_and_gradients(tf.function(ours, autograph=False), *arguments), expected)
    blocks, U = blocks_of(op, F), blocks_of(op, output_gradient(F.shape))
    dF, dgain = op.l2_normalize_grad_test(blocks, U, gain, epsilon)
    assert (dgain is not None) == has_gain
    assert_all_close([op.l2_normalize_test(blocks, gain, epsilon), dF, dgain][: len(expected)], expected)


def test_weight_normalisation_keeps_the_shape_and_sums_half_precision_in_float32():
    op = BlocksparseConv([(range(4), [0])], (4,), (4,))
    result = op.l2_normalize(np.full(op.f_shape(), 1000, np.float16), dtype=tf.float16)
    np.testing.assert_array_equal(result, np.full((1, 1, 4, 4), 0.25, np.float16), strict=True)
    assert op.l2_normalize(np.zeros(16)).numpy().tolist() == [0] * 16


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"F": np.ones(14)}, "F must have 13 elements, got 14"),
        ({"F": np.ones(13, np.int32)}, "F must be float32, .* got int32"),
        ({"gain": np.ones(1)}, "gain must have 6 elements, got 1"),
        ({"epsilon": -1}, "epsilon .* got -1"),
        ({"dtype": np.int32}, "dtype .* got int32"),
    ],
)
def test_weight_normalisation_names_a_bad_argument(arguments, message):
    with pytest.raises(ValueError, match=message):
        BlocksparseConv(RAGGED, (1,), (4,)).l2_normalize(**{"F": np.ones(13)} | arguments)


@pytest.mark.parametrize("shape", [(5, 3), (2, 3, 3), (2, 3, 4, 2, 3)])
@pytest.mark.parametrize("as_vectors", [True, False])
def test_batch_norms(shape, as_vectors):
    axes, spread = [0, *range(2, len(shape))], (1, 3, *[1] * (len(shape) - 2))
    x, (g, b) = 3 + normal(*shape), normal(2, 3).reshape(2, *((3,) if as_vectors else spread))

    def stock(x, g, b):
        moments = tf.nn.moments(x, axes, keepdims=True)
        return tf.nn.batch_normalization(x, *moments, tf.reshape(b, spread), tf.reshape(g, spread), 0.1)

    y, *gradients = expected = value_and_gradients(stock, x, g, b)
    mean, variance = tf.nn.moments(tf.constant(x), axes)
    assert_all_close(value_and_gradients(lambda *given: batch_norm(*given, 0.1)[0], x, g, b), expected)
    for function in (batch_norm, norms.batch_norm_test):
        assert_all_close(function(x, g, b, 0.1), [y, mean, variance])
    for function in (norms.batch_norm_inference, norms.batch_norm_inf_test):
        assert_all_close([function(x[:1], g, b, mean, variance, 0.1)], [y[:1]])
    dx, dg, db = norms.batch_norm_grad_test(output_gradient(shape), x, g, mean, variance, 0.1)
    assert_all_close([dx, dg.reshape(g.shape), db.reshape(b.shape)], gradients)


def test_batch_norm_keeps_the_statistics_of_half_precision_in_float32():
    y, mean, variance = batch_norm(np.float16([[[-1000, 3000]]]), np.float32([2]), np.float32([1]))
    assert (y.dtype, mean.dtype) == (tf.float16, tf.float32)
    assert (y.numpy().ravel().tolist(), mean.numpy().item(), variance.numpy().item()) == ([-1, 3], 1000, 4e6)


@pytest.mark.parametrize(
    ("options", "formula"),
    [
        ({}, lambda x, g, b: x * g + b),
        ({"bias_first": True}, lambda x, g, b: (x + b) * g),
        ({"relu": True, "use_tf": True}, lambda x, g, b: tf.nn.relu(x * g + b)),
    ],
)
def test_cwise_linear(options, formula):
    x, gain, bias = normal(2, 3, 4, 3), normal(3), normal(1, 3, 1, 1)  # the last axis could pass for the channels
    assert_all_close(
        value_and_gradients(lambda *given: cwise_linear(*given, **options), x, gain, bias),
        value_and_gradients(lambda x, g, b: formula(x, g[:, None, None], b), x, gain, bias),
    )
    assert_all_close([cwise_linear(x, gain, **options)], [formula(x, gain[:, None, None], 0)])
    assert_all_close([cwise_linear(x, bias=bias, **options)], [formula(x, 1, bias)])


def test_a_wrong_number_of_channels_is_never_broadcast():
    x = tf.ones((2, 3, 4))
    with pytest.raises(ValueError, match=r"gain must have shape \(3,\) or \(1, 3, 1\), got \(1,\)"):
        cwise_linear(x, [2.0])
    with pytest.raises(ValueError, match=r"b must have shape .* got \(1, 1, 3\)"):
        batch_norm(x, tf.ones(3), tf.ones((1, 1, 3)))
    with pytest.raises(ValueError, match=r"x must have .* channels, got shape \(3,\)"):
        cwise_linear(tf.ones(3), [2.0])
    with pytest.raises(BAD_INPUT, match=r"1 values.* 3"):
        tf.function(lambda x: cwise_linear(x, [2.0]), input_signature=[tf.TensorSpec([None] * 3)])(x)
