"""The ops' gradients. Each op is linear in both its tensors, so each gradient is one of the three ops again."""

from collections.abc import Callable

import tensorflow as tf

from .convolution import HOST, Convolution

Gradients = list[tf.Tensor | None]

_BIAS_ADD_GRAD_LIMIT = 2**31 - 1


@tf.RegisterGradient("BlocksparseFprop")
def _fprop_gradient(op: tf.Operation, gradient: tf.Tensor) -> Gradients:
    convolution = Convolution.of(op)
    inputs, kernel, *biases = op.inputs
    gradient = _before_activation(op, gradient)
    return _wanted(
        op,
        lambda: _input_gradient(convolution, gradient, kernel, inputs),
        lambda: convolution.updat(inputs, gradient),
        *[lambda: _bias_gradient(convolution, gradient)] * len(biases),
    )


@tf.RegisterGradient("BlocksparseBprop")
def _bprop_gradient(op: tf.Operation, gradient: tf.Tensor) -> Gradients:
    convolution = Convolution.of(op)
    output_gradient, kernel, _, *biases = op.inputs
    gradient = _before_activation(op, gradient)
    return _wanted(
        op,
        lambda: convolution.fprop(gradient, kernel),
        lambda: convolution.updat(gradient, output_gradient),
        lambda: None,
        *[lambda: _bias_gradient(convolution, gradient)] * len(biases),
    )


@tf.RegisterGradient("BlocksparseUpdat")
def _updat_gradient(op: tf.Operation, gradient: tf.Tensor) -> Gradients:
    convolution = Convolution.of(op)
    inputs, output_gradient = op.inputs
    return _wanted(
        op,
        lambda: _input_gradient(convolution, output_gradient, gradient, inputs),
        lambda: convolution.fprop(inputs, gradient),
    )


def _wanted(op: tf.Operation, *gradients: Callable[[], tf.Tensor | None]) -> Gradients:
    """Computes only what the tape asks for: eager execution has no graph to prune afterwards."""
    skipped = getattr(op, "skip_input_indices", None) or ()
    return [None if index in skipped else gradient() for index, gradient in enumerate(gradients)]


def _before_activation(op: tf.Operation, gradient: tf.Tensor) -> tf.Tensor:
    if tf.compat.as_str(op.get_attr("activation")) == "relu":
        return tf.raw_ops.ReluGrad(gradients=gradient, features=op.outputs[0])
    return tf.convert_to_tensor(gradient)


def _input_gradient(
    convolution: Convolution, output_gradient: tf.Tensor, kernel: tf.Tensor, inputs: tf.Tensor
) -> tf.Tensor:
    image_axes = slice(1, -1) if convolution.channels_last else slice(2, None)
    static_size = inputs.shape[image_axes]
    # With a static size the graph need not keep the input alive for the sake of its shape.
    shape = None if static_size.is_fully_defined() else tf.shape(inputs, tf.int64)
    with tf.device(HOST):
        size = tf.constant(static_size.as_list(), tf.int64) if shape is None else shape[image_axes]
    return convolution.bprop(output_gradient, kernel, size)


def _bias_gradient(convolution: Convolution, gradient: tf.Tensor) -> tf.Tensor:
    """BiasAddGrad is twice as fast as reduce_sum, but refuses large tensors.

    Left alone, the first would sum bfloat16 in bfloat16, and the second float16 in float16.
    """

    def fast() -> tf.Tensor:
        widened = tf.cast(gradient, tf.float32) if gradient.dtype == tf.bfloat16 else gradient
        if not convolution.channels_last:
            widened = _in_rank_4(widened)
        sums = tf.raw_ops.BiasAddGrad(out_backprop=widened, data_format="NHWC" if convolution.channels_last else "NCHW")
        return tf.cast(sums, gradient.dtype)

    def of_any_size() -> tf.Tensor:
        widened = tf.cast(gradient, tf.float32) if gradient.dtype == tf.float16 else gradient
        rank = tf.rank(gradient)
        axes = tf.range(rank - 1) if convolution.channels_last else tf.concat([[0], tf.range(2, rank)], 0)
        return tf.cast(tf.reduce_sum(widened, axes), gradient.dtype)

    if (count := gradient.shape.num_elements()) is not None:
        return fast() if count < _BIAS_ADD_GRAD_LIMIT else of_any_size()
    count = tf.size(gradient, tf.int64)
    with tf.device(HOST):
        is_small = count < _BIAS_ADD_GRAD_LIMIT
    return tf.cond(is_small, fast, of_any_size)


def _in_rank_4(images: tf.Tensor) -> tf.Tensor:
    """TensorFlow's rule for vectorising BiasAddGrad takes channels-first tensors to have two image axes."""
    if images.shape.rank == 4:
        return images
    shape = tf.shape(images)
    return tf.reshape(images, [shape[0], shape[1], tf.reduce_prod(shape[2:]), 1])
