"""Recognises the activations that run inside our kernels, however a model spells them."""

from dataclasses import replace
from typing import Any

import keras
import numpy as np

from ...core._epilogue import ACTIVATION_NAMES, DEFAULT_SLOPE, Epilogue
from .._private import ReluOperation, operations

# `keras.ops.gelu` is left out: unlike the activation, it approximates unless told not to.
_FUNCTIONS = {
    **{getattr(keras.activations, name): name for name in ACTIVATION_NAMES[1:]},
    **{getattr(keras.ops, name): name for name in ACTIVATION_NAMES[1:] if name != "gelu"},
}
_OPERATIONS = {
    operations.Relu: "relu",
    operations.Relu6: "relu6",
    operations.Silu: "silu",
    operations.HardSilu: "hard_silu",
}


def fuse(epilogue: Epilogue, activation: Any, dtype: str) -> Epilogue | None:
    """The epilogue ending in the activation, or None if that has to run after the op."""
    if activation is keras.activations.linear:
        return epilogue
    # Calling the layer would also convert its input, or add a loss.
    if isinstance(activation, keras.Layer) and (activation.compute_dtype != dtype or activation.activity_regularizer):
        return None
    if type(activation) is keras.layers.Activation:
        return fuse(epilogue, activation.activation, dtype)
    found = read_activation(activation)
    return replace(epilogue, activation=found[0], negative_slope=found[1] or DEFAULT_SLOPE) if found else None


def read_activation(step: Any) -> tuple[str, float] | None:
    """The name and the slope of what a layer, an operation or a function computes."""
    kind = type(step)
    if kind is keras.layers.Activation:
        is_plain = not isinstance(step.activation, keras.Layer) or step.activation.dtype_policy == step.dtype_policy
        return read_activation(step.activation) if is_plain else None
    if kind in (keras.layers.LeakyReLU, operations.LeakyRelu):
        return _leaky(step.negative_slope)
    if kind in (keras.layers.ReLU, ReluOperation) and step.threshold == 0:
        if step.max_value is None:
            return _leaky(step.negative_slope)
        return ("relu6", 0) if (step.max_value, step.negative_slope) == (6, 0) else None
    if kind is operations.Gelu:
        return None if step.approximate else ("gelu", 0)
    name = _OPERATIONS.get(kind) or next((name for function, name in _FUNCTIONS.items() if step is function), None)
    return (name, DEFAULT_SLOPE) if name else None


def is_relu_layer(step: Any) -> bool:
    if type(step) is keras.layers.ReLU:
        return (step.max_value, step.negative_slope, step.threshold) == (None, 0, 0)
    return type(step) is keras.layers.Activation and step.activation is keras.activations.relu


def _leaky(slope: Any) -> tuple[str, float] | None:
    if not isinstance(slope, int | float | np.floating) or not 0 <= slope < float("inf"):
        return None
    return "leaky_relu" if slope else "relu", float(slope)
