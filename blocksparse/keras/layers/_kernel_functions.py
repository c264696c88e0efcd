"""Keras's initializers, regularizers and constraints, made to act on a flat kernel as they would on the dense one.

Those that treat every weight alike skip the dense kernel, which can be far larger than the layer.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from ._kernel_layout import KernelLayout

Initializer = Callable[..., Any]
KernelFunction = Callable[[Any], Any]

_ELEMENTWISE_INITIALIZERS = (
    keras.initializers.Zeros,
    keras.initializers.Ones,
    keras.initializers.RandomNormal,
    keras.initializers.RandomUniform,
    keras.initializers.TruncatedNormal,
)
_ELEMENTWISE_REGULARIZERS = (keras.regularizers.L1, keras.regularizers.L2, keras.regularizers.L1L2)


def flat_initializer(initializer: Any, layout: KernelLayout) -> Initializer:
    def on_dense(shape: tuple[int], dtype: str) -> Any:
        return layout.to_flat(ops.cast(initializer(layout.dense_shape, dtype=dtype), dtype))

    def on_real_fans(shape: tuple[int], dtype: str) -> Any:
        # Keras takes a vector's length for both its fans, so the draw only needs scaling to the real ones.
        drawn = initializer(shape, dtype="float64" if dtype == "float64" else "float32")
        scale = np.sqrt(layout.size / _fans(layout, initializer.mode))
        by_pair = ops.reshape(drawn, [-1, layout.taps]) * ops.convert_to_tensor(scale[:, None], drawn.dtype)
        return ops.cast(ops.reshape(by_pair, shape), dtype)

    if _is_elementwise(initializer):
        elementwise: Initializer = initializer
        return elementwise
    return on_real_fans if _scales_by_fans(initializer) else on_dense


def flat_regularizer(regularizer: KernelFunction | None, layout: KernelLayout) -> KernelFunction | None:
    if regularizer is None or (type(regularizer) in _ELEMENTWISE_REGULARIZERS and not layout.repeats_pairs):
        return regularizer
    return _DenseRegularizer(regularizer, layout)


def flat_constraint(constraint: KernelFunction | None, layout: KernelLayout) -> KernelFunction | None:
    if constraint is None or (type(constraint) is keras.constraints.NonNeg and not layout.repeats_pairs):
        return constraint
    return _DenseConstraint(constraint, layout)


# Older releases of Keras take no plain function for a variable.
@dataclass
class _DenseRegularizer(keras.Regularizer):
    regularizer: KernelFunction
    layout: KernelLayout

    def __call__(self, flat: Any) -> Any:
        return self.regularizer(self.layout.to_dense(flat))


@dataclass
class _DenseConstraint(keras.constraints.Constraint):
    constraint: KernelFunction
    layout: KernelLayout

    def __call__(self, flat: Any) -> Any:
        return self.layout.to_flat(self.constraint(self.layout.to_dense(flat)))


def _is_elementwise(initializer: Any) -> bool:
    if type(initializer) is keras.initializers.Constant:
        return np.ndim(initializer.value) == 0
    return type(initializer) in _ELEMENTWISE_INITIALIZERS


def _scales_by_fans(initializer: Any) -> bool:
    """Glorot, He, LeCun and their base class, unless a subclass or a choice of axes gives the shape another meaning."""
    base = keras.initializers.VarianceScaling
    if not isinstance(initializer, base) or type(initializer).__call__ is not base.__call__:
        return False
    return getattr(initializer, "input_axes", None) is None or initializer.output_axes is None


def _fans(layout: KernelLayout, mode: str) -> Any:
    """For each pair: the weights that feed its output, those that its input feeds, or their mean."""
    inputs, outputs = layout.channel_map.pair_channels()
    fan_in, fan_out = layout.channel_map.fan_in[outputs], layout.channel_map.fan_out[inputs]
    return layout.taps * {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}[mode]
