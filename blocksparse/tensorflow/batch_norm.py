"""A batch norm over the last axis in training, with its residual and activation, as one op on the CPU."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from .epilogue import GRADIENTS_BY_OUTPUT, Epilogue
from .library import raw_ops

_CLAMPS = ("linear", "relu", "relu6")


def train(sums: tf.Tensor, epilogue: Epilogue) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The output, and the mean and biased variance of the float32 `sums`. The epilogue's vectors are gamma and beta."""
    gamma, beta, is_clamp = epilogue.vectors["gamma"], epilogue.vectors["beta"], epilogue.activation in _CLAMPS
    activation = epilogue.activation if is_clamp else "linear"
    output, mean, variance = raw_ops.blocksparse_batch_norm(
        sums, gamma, beta, epilogue.residuals, epsilon=epilogue.epsilon, activation=activation
    )
    return output if is_clamp else epilogue.activate(output), mean, variance


@tf.RegisterGradient("BlocksparseBatchNorm")
def _gradient(op: tf.Operation, gradient: tf.Tensor, *_: Any) -> list[tf.Tensor]:
    output, mean, variance = op.outputs
    attributes = {name: op.get_attr(name) for name in ("epsilon", "activation")}
    *gradients, for_residual = raw_ops.blocksparse_batch_norm_grad(
        *op.inputs[:3], mean, variance, gradient, [output] * op.get_attr("residual_count"), **attributes
    )
    return [*gradients, *for_residual]


@tf.RegisterGradient("BlocksparseBatchNormGrad")
def _second_gradient(op: tf.Operation, *gradients: tf.Tensor | None) -> Sequence[tf.Tensor | None]:
    """Through the first gradient as stock ops. Its moments are taken anew, so the op's own need no gradient."""
    sums, gamma, beta, _, _, output_gradient, *output = op.inputs
    axes, through = tf.range(tf.rank(sums) - 1), GRADIENTS_BY_OUTPUT[tf.compat.as_str(op.get_attr("activation"))]
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(sources := [sums, gamma, output_gradient])
        centred = sums - tf.reduce_mean(sums, axes)
        inverse_deviation = tf.math.rsqrt(tf.reduce_mean(tf.square(centred), axes) + op.get_attr("epsilon"))
        normalised = centred * inverse_deviation
        inner = through(output_gradient, tf.stop_gradient(output[0] if output else gamma * normalised + beta), 0)
        removed = tf.reduce_mean(inner, axes) + normalised * tf.reduce_mean(inner * normalised, axes)
        results = [
            gamma * inverse_deviation * (inner - removed),
            tf.reduce_sum(inner * normalised, axes),
            tf.reduce_sum(inner, axes),
            *[inner] * len(output),
        ]
        total = tf.add_n([tf.reduce_sum(a * b) for a, b in zip(results, gradients, strict=True) if b is not None])
    for_sums, for_gamma, for_output_gradient = tape.gradient(total, sources)
    return [for_sums, for_gamma, None, None, None, for_output_gradient, *[None] * len(output)]
