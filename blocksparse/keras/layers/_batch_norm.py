"""A batch norm inside a convolution layer. Once its statistics are fixed, it is part of the op's epilogue."""

from collections.abc import Callable
from typing import Any

import keras

from ...core._epilogue import Epilogue
from ..backends import op_class
from ..backends._common import dtype_of
from . import _activations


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


def train(
    batch_norm: keras.Layer,
    images: Any,
    convolve: Callable[[Epilogue], Any],
    vectors: dict[str, Any],
    residual: Any,
    activation: Callable[[Any], Any],
) -> Any:
    """`activation(batch_norm(convolve(Epilogue(vectors)), training=True) + residual)`. `vectors` holds any bias."""
    has_extras = batch_norm.synchronized or getattr(batch_norm, "renorm", False) or batch_norm.activity_regularizer
    is_last = batch_norm.axis in (-1, len(images.shape) - 1)
    is_plain = not has_extras and is_last and batch_norm.compute_dtype == "float32"
    if not (is_plain and op_class().can_normalise(images, batch_norm.epsilon)):
        normalised = keras.ops.cast(batch_norm(convolve(Epilogue(vectors)), training=True), dtype_of(images))
        return activation(normalised if residual is None else op_class().add_alike(normalised, residual))
    read, shape = op_class().read, batch_norm.moving_mean.shape
    gamma = read(batch_norm.gamma) if batch_norm.scale else keras.ops.ones(shape, "float32")
    beta = read(batch_norm.beta) if batch_norm.center else keras.ops.zeros(shape, "float32")
    if "bias" in vectors:
        # The batch's mean takes the bias away again, so its gradient is zero, and needs no pass over the images.
        beta, vectors = beta + 0 * vectors["bias"], {"bias": keras.ops.stop_gradient(vectors["bias"])}
    linear = Epilogue({"gamma": gamma, "beta": beta}, residual, epsilon=batch_norm.epsilon)
    whole = _activations.fuse(linear, activation, "float32")
    outputs, *moments = op_class().normalise(convolve(Epilogue(vectors)), whole or linear)
    for moving, moment in zip((batch_norm.moving_mean, batch_norm.moving_variance), moments, strict=True):
        moving.assign(moving * batch_norm.momentum + moment * (1 - batch_norm.momentum))
    return outputs if whole else activation(outputs)


def weights(batch_norm: keras.Layer) -> dict[str, keras.Variable]:
    """By the names of the epilogue's vectors."""
    return {
        **({"gamma": batch_norm.gamma} if batch_norm.scale else {}),
        **({"beta": batch_norm.beta} if batch_norm.center else {}),
        "mean": batch_norm.moving_mean,
        "variance": batch_norm.moving_variance,
    }
