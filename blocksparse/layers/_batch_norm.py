"""A batch norm inside a convolution layer. Once its statistics are fixed, it is part of the op's epilogue."""

from typing import Any

import keras

from ._backends import op_class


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


def train(batch_norm: keras.Layer, sums: Any) -> Any:
    """What `batch_norm(sums, training=True)` does."""
    is_plain = not (batch_norm.synchronized or getattr(batch_norm, "renorm", False) or batch_norm.activity_regularizer)
    if is_plain and batch_norm.axis in (-1, len(sums.shape) - 1) and batch_norm.compute_dtype == "float32":
        read, shape = op_class().read, batch_norm.moving_mean.shape
        gamma = read(batch_norm.gamma) if batch_norm.scale else keras.ops.ones(shape, "float32")
        beta = read(batch_norm.beta) if batch_norm.center else keras.ops.zeros(shape, "float32")
        if fused := op_class().normalise(sums, gamma, beta, batch_norm.epsilon):
            outputs, *moments = fused
            for moving, moment in zip((batch_norm.moving_mean, batch_norm.moving_variance), moments, strict=True):
                moving.assign(moving * batch_norm.momentum + moment * (1 - batch_norm.momentum))
            return outputs
    return batch_norm(sums, training=True)


def weights(batch_norm: keras.Layer) -> dict[str, keras.Variable]:
    """By the names of the epilogue's vectors."""
    return {
        **({"gamma": batch_norm.gamma} if batch_norm.scale else {}),
        **({"beta": batch_norm.beta} if batch_norm.center else {}),
        "mean": batch_norm.moving_mean,
        "variance": batch_norm.moving_variance,
    }
