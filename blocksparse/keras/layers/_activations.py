"""Which of Keras's activations run inside the kernels."""

import math
from dataclasses import replace
from typing import Any

import keras

from ...core._epilogue import ACTIVATION_NAMES, Epilogue


def fuse(epilogue: Epilogue, activation: Any, dtype: str) -> Epilogue | None:
    """The epilogue ending in the activation, or None if that has to run after the op."""
    kind = type(activation)
    if not isinstance(activation, keras.Layer):
        name = next((name for name in ACTIVATION_NAMES if activation is getattr(keras.activations, name)), None)
        return None if name is None else replace(epilogue, activation=name)
    # Calling the layer would also convert its input, or add a loss.
    if activation.compute_dtype != dtype or activation.activity_regularizer is not None:
        return None
    if kind is keras.layers.Activation:
        return fuse(epilogue, activation.activation, dtype)
    is_relu = kind is keras.layers.ReLU and activation.threshold == 0
    if is_relu and (activation.max_value, activation.negative_slope) == (6, 0):
        return replace(epilogue, activation="relu6")
    if kind is keras.layers.LeakyReLU or (is_relu and activation.max_value is None):
        slope = float(activation.negative_slope)
        if slope == 0:
            return replace(epilogue, activation="relu")
        return replace(epilogue, activation="leaky_relu", negative_slope=slope) if 0 < slope < math.inf else None
    return None
