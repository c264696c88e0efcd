"""A batch norm inside a convolution layer. Once its statistics are fixed, it is part of the op's epilogue."""

from typing import Any

import keras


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


def weights(batch_norm: keras.Layer) -> dict[str, keras.Variable]:
    """By the names of the epilogue's vectors."""
    return {
        **({"gamma": batch_norm.gamma} if batch_norm.scale else {}),
        **({"beta": batch_norm.beta} if batch_norm.center else {}),
        "mean": batch_norm.moving_mean,
        "variance": batch_norm.moving_variance,
    }
