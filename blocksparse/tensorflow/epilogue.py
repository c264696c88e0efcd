"""The epilogue as an op's inputs and attributes, and its activations as stock ops."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from ..core import _epilogue

# The kernels' activations as stock ops, each a function of the values and the slope below zero.
ACTIVATIONS: dict[str, Callable[[tf.Tensor, float], tf.Tensor]] = {
    "linear": lambda x, _: x,
    "relu": lambda x, _: tf.nn.relu(x),
    "relu6": lambda x, _: tf.nn.relu6(x),
    "leaky_relu": tf.nn.leaky_relu,
    "silu": lambda x, _: tf.nn.silu(x),
    "hard_silu": lambda x, _: x * (tf.nn.relu6(x + 3) / 6),
    "gelu": lambda x, _: x * (tf.math.erfc(x * -math.sqrt(0.5)) / 2),  # tf.nn.gelu's constant is float32
}

# The gradients that an activation's output gives away, as functions of (gradient, output, slope). The other
# activations need their input.
GRADIENTS_BY_OUTPUT: dict[str, Callable[[tf.Tensor, tf.Tensor, float], tf.Tensor]] = {
    "linear": lambda gradient, *_: gradient,
    "relu": lambda gradient, y, _: tf.raw_ops.ReluGrad(gradients=gradient, features=y),
    "relu6": lambda gradient, y, _: tf.raw_ops.Relu6Grad(gradients=gradient, features=y),
    "leaky_relu": lambda gradient, y, slope: tf.raw_ops.LeakyReluGrad(gradients=gradient, features=y, alpha=slope),
}


class Epilogue(_epilogue.Epilogue):
    @classmethod
    def of(cls, op: tf.Operation, tensors: Sequence[tf.Tensor], is_fused: bool) -> "Epilogue":
        """Read from an op, with `tensors` for its last inputs. An op that is not fused has at most a bias and ReLU."""
        activation = tf.compat.as_str(op.get_attr("activation"))
        if not is_fused:
            return cls({"bias": tensors[0]} if tensors else {}, activation=activation)
        residuals = op.get_attr("residual_count")
        vectors = dict(zip(map(tf.compat.as_str, op.get_attr("vector_names")), tensors[residuals:], strict=True))
        residual = tensors[0] if residuals else None
        return cls(vectors, residual, activation, op.get_attr("negative_slope"), float(op.get_attr("epsilon")))

    def arguments(self) -> dict[str, Any]:
        """The inputs and attributes of a fused op."""
        return {
            "residual": self.residuals,
            "vectors": list(self.vectors.values()),
            "vector_names": list(self.vectors),
            "epsilon": repr(float(self.epsilon)),
            "activation": self.activation,
            "negative_slope": float(self.negative_slope),
        }

    def activate(self, values: tf.Tensor) -> tf.Tensor:
        """The activation alone, as stock ops."""
        return ACTIVATIONS[self.activation](values, self.negative_slope)
