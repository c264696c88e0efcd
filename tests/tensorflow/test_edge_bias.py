"""`ConvEdgeBias` against classes found by probing TensorFlow's own convolutions, one tap at a time."""

import numpy as np
import pytest
import tensorflow as tf

from blocksparse import ConvEdgeBias, conv_edge_bias_init, deconv_edge_bias_init
from tests.tensorflow.oracle import assert_all_close, normal, output_gradient, value_and_gradients


def one_tap_each(filter_size):
    return np.eye(np.prod(filter_size), dtype=np.float32).reshape(*filter_size, 1, -1)


def numbered(padded):
    """Each position's class from its padded taps, (positions, taps); -1 for the interior."""
    seen = {}
    return np.array([seen.setdefault(taps.tobytes(), len(seen)) if taps.any() else -1 for taps in padded])


def assert_acts_by(op, classes, image_size, channels_last):
    count = classes.max() + 1
    assert op.shape == ((count, 3) if channels_last else (3, count))
    x = normal(2, *image_size, 3) if channels_last else normal(2, 3, *image_size)
    g, b = normal(2, *op.shape)
    members = (classes[:, None] == np.arange(count)).astype(np.float64)

    def stock(x, g, b):
        def spread(table):
            return tf.reshape(members @ table if channels_last else table @ members.T, x.shape[1:])

        return x * (1 + spread(g - 1)) + spread(b)

    expected = value_and_gradients(stock, x, g, b)
    assert_all_close(value_and_gradients(op, x, g, b), expected)
    assert_all_close(value_and_gradients(tf.function(op), x, g, b), expected)
    assert_all_close([op.edge_bias_test(x, g, b), *op.edge_bias_grad_test(output_gradient(x.shape), x, g)], expected)


@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize(
    ("image_size", "filter_size", "strides", "dilations"),
    [
        ((9,), (4,), (1,), (1,)),
        ((8, 7), (3, 5), (2, 2), (1, 1)),
        ((9, 8), (3, 2), (1, 1), (2, 3)),
        ((2, 5), (2, 3), (1, 1), (4, 1)),  # in some rows every tap is padding
        ((3, 4, 5), (3, 1, 3), (1, 1, 2), (1, 1, 1)),
    ],
)
def test_a_convolution(image_size, filter_size, strides, dilations, channels_last):
    probe = one_tap_each(filter_size)
    inside = tf.nn.convolution(tf.ones((1, *image_size, 1)), probe, strides, "SAME", dilations=dilations).numpy()
    output_size, axes = inside.shape[1:-1], "DHW"[-len(image_size) :]

    def full(size, batch=1, channels=1):
        return [batch, *size, channels] if channels_last else [batch, channels, *size]

    tensors = map(tf.zeros, (full(output_size, 2, 3), full(image_size, 2, 4), (*filter_size, 4, 3)))
    op = conv_edge_bias_init(*tensors, full(strides), "SAME", f"N{axes}C" if channels_last else f"NC{axes}", dilations)
    assert_acts_by(op, numbered(inside.reshape(-1, probe.shape[-1]) == 0), output_size, channels_last)


@pytest.mark.parametrize(
    ("output_size", "taps", "stride", "padding"), [(8, 3, 2, "SAME"), (11, 5, 3, "SAME"), (10, 3, 2, "VALID")]
)
def test_a_transposed_convolution(output_size, taps, stride, padding):
    def reached(size):
        """Which taps feed each output. From a far larger input, all do but those between strides."""
        x = tf.nn.conv1d(tf.ones((1, size, 1)), tf.ones((taps, 1, 1)), stride, padding)
        w = one_tap_each((taps,)).swapaxes(1, 2)
        return x, tf.nn.conv1d_transpose(x, w, (1, size, taps), stride, padding).numpy()[0] > 0

    (x, small), (_, large) = reached(output_size), reached(output_size + 10 * stride)
    y, w = tf.zeros((1, output_size, 3)), tf.zeros((taps, 3, 1))
    op = deconv_edge_bias_init(y, x, w, [1, stride, 1], padding, "NWC")
    assert_acts_by(op, numbered(large[5 * stride :][:output_size] & ~small), (output_size,), True)


def test_without_padding_there_is_no_class():
    op, x = ConvEdgeBias((None, 3, 3, 2), (None, 5, 5, 1), (3, 3, 1, 2), padding="VALID"), normal(1, 3, 3, 2)
    assert op.shape == (0, 2)
    assert_all_close([op(x, np.ones(op.shape), np.ones(op.shape)), op.edge_bias_test(x, *np.ones((2, 0, 2)))], [x, x])


def test_half_precision_takes_float32_parameters_and_rounds_once():
    op = ConvEdgeBias((1, 2, 1), (1, 2, 1), (2, 1, 1), data_format="NWC")
    result = op(np.float16([[[7], [1000]]]), np.float32([[100]]), np.float32([[-99_999]]))
    np.testing.assert_array_equal(result, np.float16([[[7], [1]]]), strict=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y_shape": (1, 4, 5, 2)}, r"y_shape must have image size \(5, 5\)"),
        ({"y_shape": (1, 5, 5, None)}, "y_shape must give the number of channels"),
        ({"x_shape": (1, None, 5, 1)}, "x_shape.* got None"),
        ({"x_shape": None}, "x_shape must be a shape"),
        ({"w_shape": (3, 1, 2)}, "one rank"),
        ({"strides": (2, 1, 1, 1)}, r"strides .* got \[2, 1, 1, 1\]"),
        ({"dilations": (1, 0, 1, 1)}, "dilations.* got 0"),
        ({"padding": "causal"}, "padding .* got 'causal'"),
        ({"data_format": "channels_last"}, "data_format .* got 'channels_last'"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        ConvEdgeBias(**{"y_shape": (1, 5, 5, 2), "x_shape": (1, 5, 5, 1), "w_shape": (3, 3, 1, 2)} | arguments)


def test_mismatched_tensors_give_the_expected_and_the_actual():
    op, x, table = ConvEdgeBias((1, 5, 5, 2), (1, 5, 5, 1), (3, 3, 1, 2)), tf.ones((4, 5, 5, 2)), tf.ones((8, 2))
    with pytest.raises(ValueError, match=r"x must have shape \(N, 5, 5, 2\), got \(4, 5, 5, 1\)"):
        op(x[..., :1], table, table)
    with pytest.raises(ValueError, match=r"b must have shape \(8, 2\), got \(2, 8\)"):
        op(x, table, tf.transpose(table))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"\[4,5,5,1\].*\[\?,5,5,2\]"):
        tf.function(lambda x: op(x, table, table), input_signature=[tf.TensorSpec(None)])(x[..., :1])
