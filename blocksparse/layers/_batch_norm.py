"""A batch norm inside a convolution layer. Once its statistics are fixed, it only scales the weights."""

from typing import Any

import keras
import tensorflow as tf


def read(batch_norm: Any) -> Any:
    # A subclass may compute something else, which folding would drop.
    if batch_norm is not None and type(batch_norm) is not keras.layers.BatchNormalization:
        raise ValueError(f"batch_norm must be a keras.layers.BatchNormalization or None, got {batch_norm!r}")
    return batch_norm


def build(batch_norm: keras.Layer, shape: tuple[int | None, ...], channel_axis: int) -> None:
    if batch_norm.axis % len(shape) != channel_axis % len(shape):
        raise ValueError(f"batch_norm must have the channels' axis, {channel_axis}, got axis {batch_norm.axis}")
    if not batch_norm.built:
        batch_norm.build(shape)
    if (channels := batch_norm.moving_mean.shape[0]) != shape[channel_axis]:
        raise ValueError(f"batch_norm must have the map's {shape[channel_axis]} outputs, got {channels}")


def fold(batch_norm: keras.Layer, bias: tf.Tensor | None, dtype: tf.DType) -> tuple[tf.Tensor, tf.Tensor]:
    """The factor for each output's weights, in at least float32, and the new bias."""
    wide = tf.float64 if dtype == tf.float64 else tf.float32
    factors = tf.math.rsqrt(tf.cast(batch_norm.moving_variance, wide) + batch_norm.epsilon)
    if batch_norm.scale:
        factors *= tf.cast(batch_norm.gamma, wide)
    mean = tf.cast(batch_norm.moving_mean, wide)
    shift = factors * (-mean if bias is None else tf.cast(bias, wide) - mean)
    if batch_norm.center:
        shift += tf.cast(batch_norm.beta, wide)
    return factors, tf.cast(shift, dtype)
