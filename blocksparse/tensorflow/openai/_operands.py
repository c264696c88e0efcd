"""Reads the arguments of the op objects, and of the functions that are made of stock ops: norms, gains and biases."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from .. import Epilogue, as_images
from ..epilogue import ACTIVATIONS

_OTHER_NAMES = {None: "linear", "swish": "silu", "hard_swish": "hard_silu"}


def widest(*dtypes: tf.DType) -> tf.DType:
    """The dtype to compute in, so that half precision is rounded once."""
    return tf.float64 if tf.float64 in dtypes else tf.float32


def check_epsilon(epsilon: Any) -> None:
    if not isinstance(epsilon, int | float | np.integer | np.floating) or not epsilon >= 0:
        raise ValueError(f"epsilon must be a number, 0 or more, got {epsilon!r}")


def as_channels_first(name: str, value: Any) -> tf.Tensor:
    tensor = as_images(name, value)
    if tensor.shape.rank is None or tensor.shape.rank < 2:
        raise ValueError(f"{name} must have a known rank, with axes for batch and channels, got shape {tensor.shape}")
    return tensor


def per_channel(name: str, value: Any, images: tf.Tensor) -> tf.Tensor:
    """`value`, of shape `(C,)` or `(1, C, 1, ...)`, ready to broadcast over `images` in the dtype to compute in."""
    dtype = widest(images.dtype)
    tensor = tf.convert_to_tensor(value, dtype_hint=dtype)
    _, channels, *image_size = images.shape.as_list()
    ones = [1] * len(image_size)
    rank = tensor.shape.rank
    allowed = [channels] if rank in (None, 0, 1) else [1, channels, *[1] * (rank - 2)]
    if not tensor.shape.is_compatible_with(allowed):
        raise ValueError(f"{name} must have shape ({channels},) or {(1, channels, *ones)}, got {tensor.shape}")
    # Naming the count, rather than -1, refuses a wrong one that shows only at run time.
    return tf.reshape(tf.cast(tensor, dtype), [1, tf.shape(images)[1] if channels is None else channels, *ones])


def read_epilogue(images: tf.Tensor, scale: Any, bias: Any, residual: Any, activation: Any, slope: Any) -> Epilogue:
    """The op checks the shapes."""
    if not isinstance(activation, str | None) or (name := _OTHER_NAMES.get(activation, activation)) not in ACTIVATIONS:
        raise ValueError(f"activation must be a function or one of {', '.join(ACTIVATIONS)}, got {activation!r}")
    if not isinstance(slope, int | float | np.integer | np.floating) or not 0 <= slope < math.inf:
        raise ValueError(f"negative_slope must be a finite number, 0 or more, got {slope!r}")
    vectors = {
        own: as_images(own, tf.convert_to_tensor(value, dtype_hint=widest(images.dtype)))
        for own, value in (("scale", scale), ("bias", bias))
        if value is not None
    }
    if residual is not None:
        residual = tf.convert_to_tensor(residual, dtype_hint=images.dtype)
        if residual.dtype != images.dtype:
            raise ValueError(f"residual must be {images.dtype.name}, as I is, got {residual.dtype.name}")
    return Epilogue(vectors, residual, str(name), float(slope))


def is_resource_variable(value: Any) -> bool:
    """Of TensorFlow or Keras. TensorFlow 1's reference variables change in place, so they cannot be prepared."""
    return bool(tf.__internal__.ops.is_resource_variable(value))
