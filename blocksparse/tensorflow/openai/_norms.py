"""Batch normalisation from stock ops, and its NumPy references. `blocksparse.norms` offers them."""

from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike, NDArray

from ...core._reference import Floats, rounded_like
from ._operands import as_channels_first, check_epsilon, per_channel, widest

_Arrays = tuple[NDArray[Any], NDArray[Any], NDArray[Any]]


@tf.autograph.experimental.do_not_convert
def batch_norm(x: Any, g: Any, b: Any, epsilon: float = 1e-6) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Normalises by the batch's own statistics. Returns `(y, mean, biased variance)`.

    The statistics have shape `(C,)`, and are float32 unless `x` is float64.

    >>> [part.numpy().tolist() for part in batch_norm([[[1.0, 5.0]]], g=[3.0], b=[10.0], epsilon=12)]
    [[[[8.5, 11.5]]], [3.0], [4.0]]
    """
    images = as_channels_first("x", x)
    exact, axes = tf.cast(images, widest(images.dtype)), _all_but_channels(images.shape.rank)
    mean = tf.reduce_mean(exact, axes)
    variance = tf.reduce_mean(tf.square(exact - per_channel("mean", mean, images)), axes)
    return tf.cast(batch_norm_inference(exact, g, b, mean, variance, epsilon), images.dtype), mean, variance


@tf.autograph.experimental.do_not_convert
def batch_norm_inference(x: Any, g: Any, b: Any, mean: Any, variance: Any, epsilon: float = 1e-6) -> tf.Tensor:
    """`(x - mean) / sqrt(variance + epsilon) * g + b`.

    >>> batch_norm_inference([[[1.0, 5.0]]], [3.0], [10.0], mean=[1.0], variance=[4.0], epsilon=0).numpy().tolist()
    [[[10.0, 16.0]]]
    """
    check_epsilon(epsilon)
    images = as_channels_first("x", x)
    scale = per_channel("g", g, images) * tf.math.rsqrt(per_channel("variance", variance, images) + epsilon)
    centred = tf.cast(images, scale.dtype) - per_channel("mean", mean, images)
    return tf.cast(centred * scale + per_channel("b", b, images), images.dtype)


def batch_norm_test(x: ArrayLike, g: ArrayLike, b: ArrayLike, epsilon: float = 1e-6) -> _Arrays:
    """The NumPy reference for `batch_norm`.

    >>> batch_norm_test([[[1.0, 5.0]]], [3.0], [10.0], epsilon=0)
    (array([[[ 7., 13.]]]), array([3.]), array([4.]))
    """
    images = np.asarray(x, np.float64)
    axes = _all_but_channels(images.ndim)
    mean, variance = images.mean(axes), images.var(axes)
    return batch_norm_inf_test(x, g, b, mean, variance, epsilon), rounded_like(mean, x), rounded_like(variance, x)


def batch_norm_inf_test(
    x: ArrayLike, g: ArrayLike, b: ArrayLike, mean: ArrayLike, variance: ArrayLike, epsilon: float = 1e-6
) -> NDArray[Any]:
    """The NumPy reference for `batch_norm_inference`.

    >>> batch_norm_inf_test([[[1.0, 5.0]]], [3.0], [10.0], [1.0], [4.0], epsilon=0)
    array([[[10., 16.]]])
    """
    images = np.asarray(x, np.float64)
    standard = (images - _spread("mean", mean, images)) / np.sqrt(_spread("variance", variance, images) + epsilon)
    return rounded_like(standard * _spread("g", g, images) + _spread("b", b, images), x)


def batch_norm_grad_test(
    dy: ArrayLike, x: ArrayLike, g: ArrayLike, mean: ArrayLike, variance: ArrayLike, epsilon: float = 1e-6
) -> _Arrays:
    """The NumPy reference for `(dx, dg, db)` of `batch_norm`, given the statistics that it returned.

    >>> batch_norm_grad_test([[[0.0, 1.0]]], [[[1.0, 5.0]]], [3.0], [3.0], [4.0], epsilon=0)
    (array([[[0., 0.]]]), array([1.]), array([1.]))
    """
    errors, images = np.asarray(dy, np.float64), np.asarray(x, np.float64)
    if errors.shape != images.shape:
        raise ValueError(f"dy must have the shape of x, {images.shape}, got {errors.shape}")
    axes = _all_but_channels(images.ndim)
    deviation = np.sqrt(_spread("variance", variance, images) + epsilon)
    standard = (images - _spread("mean", mean, images)) / deviation
    through_statistics = errors.mean(axes, keepdims=True) + standard * (errors * standard).mean(axes, keepdims=True)
    dx = (errors - through_statistics) * _spread("g", g, images) / deviation
    return rounded_like(dx, x), rounded_like((errors * standard).sum(axes), x), rounded_like(errors.sum(axes), x)


def _all_but_channels(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank))


def _spread(name: str, value: ArrayLike, images: Floats) -> Floats:
    array = np.asarray(value, np.float64)
    if array.size != images.shape[1]:
        raise ValueError(f"{name} must have an element for each of {images.shape[1]} channels, got shape {array.shape}")
    return array.reshape(1, -1, *[1] * (images.ndim - 2))
