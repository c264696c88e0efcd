"""A gain and a bias for each channel."""

from typing import Any

import tensorflow as tf

from ._operands import as_channels_first, per_channel, widest


@tf.autograph.experimental.do_not_convert
def cwise_linear(
    x: Any, gain: Any = None, bias: Any = None, relu: bool = False, bias_first: bool = False, use_tf: bool = False
) -> tf.Tensor:
    """`x * gain + bias` on a channels-first tensor, with each of shape `(C,)` or `(1, C, 1, ...)`, or None.

    `bias_first` makes it `(x + bias) * gain`, and `relu` comes last. `use_tf` changes nothing: these are stock ops.

    >>> cwise_linear([[[1.0, 2.0], [3.0, 4.0]]], gain=[10.0, -1.0], bias=[0.0, 3.5], relu=True).numpy().tolist()
    [[[10.0, 20.0], [0.5, 0.0]]]
    """
    images = as_channels_first("x", x)
    result = tf.cast(images, widest(images.dtype))
    if bias is not None and bias_first:
        result += per_channel("bias", bias, images)
    if gain is not None:
        result *= per_channel("gain", gain, images)
    if bias is not None and not bias_first:
        result += per_channel("bias", bias, images)
    return tf.cast(tf.nn.relu(result) if relu else result, images.dtype)
