"""Recognises the activations that run inside our kernels, however a model spells them."""

from typing import Any

import keras
from keras.src.activations.activations import ReLU as ReluOperation
from keras.src.ops import nn as operations

_NAMES = ("relu", "relu6", "leaky_relu", "silu", "hard_silu", "gelu")
# `keras.ops.gelu` is left out: unlike the activation, it approximates unless told not to.
_FUNCTIONS = {
    **{getattr(keras.activations, name): name for name in _NAMES},
    **{getattr(keras.ops, name): name for name in _NAMES if name != "gelu"},
}
_OPERATIONS = {
    operations.Relu: "relu",
    operations.Relu6: "relu6",
    operations.Silu: "silu",
    operations.HardSilu: "hard_silu",
}


def fused_activation(step: Any, policy: keras.DTypePolicy) -> Any:
    """The `activation` of our layer that computes the same as a layer, operation or function, or None."""
    kind = type(step)
    if kind is keras.layers.Activation:
        is_plain = not isinstance(step.activation, keras.Layer) or step.activation.dtype_policy == policy
        return fused_activation(step.activation, policy) if is_plain else None
    if kind in (keras.layers.LeakyReLU, operations.LeakyRelu):
        return _leaky(step.negative_slope, policy)
    if kind in (keras.layers.ReLU, ReluOperation) and step.threshold == 0:
        if step.max_value is None:
            return _leaky(step.negative_slope, policy)
        return "relu6" if (step.max_value, step.negative_slope) == (6, 0) else None
    if kind is operations.Gelu:
        return None if step.approximate else "gelu"
    return _OPERATIONS.get(kind) or next((name for function, name in _FUNCTIONS.items() if step is function), None)


def is_relu_layer(step: Any) -> bool:
    if type(step) is keras.layers.ReLU:
        return (step.max_value, step.negative_slope, step.threshold) == (None, 0, 0)
    return type(step) is keras.layers.Activation and step.activation is keras.activations.relu


def _leaky(slope: Any, policy: keras.DTypePolicy) -> Any:
    if not isinstance(slope, int | float) or not 0 <= slope < float("inf"):
        return None
    return keras.layers.LeakyReLU(slope, dtype=policy) if slope else "relu"
