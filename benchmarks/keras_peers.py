"""The peers in TensorFlow, made of stock Keras layers."""

from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from .arrangements import Part, arrange, as_runs
from .keras_calls import calls, configure, image_shape, layer_arguments
from .problem import Array, Call, Problem

__all__ = ["build", "configure"]


def build(problem: Problem, name: str) -> dict[str, Call]:
    """The passes of the arrangement called `name`."""
    arrangement = arrange(problem)[name]
    parts, rank = arrangement.parts, problem.layer.rank
    inner = replace(problem, channels_first=False) if arrangement.transpose else problem
    axis = 1 if inner.channels_first else -1
    layers = [_layer(inner, part) for part in parts]

    def apply(x: Any) -> Any:
        if arrangement.transpose:
            x = tf.transpose(x, [0, *range(2, rank + 2), 1])
        inputs = [_gather(inner, selection, x) for selection in arrangement.selections]
        if arrangement.gather_once:
            inputs = tf.split(inputs[0], arrangement.input_counts, axis)
        pieces = [layer(own) for layer, own in zip(layers, inputs, strict=True)]
        y = tf.concat(pieces, axis) if len(pieces) > 1 else pieces[0]
        return tf.transpose(y, [0, rank + 1, *range(1, rank + 1)]) if arrangement.transpose else y

    def densify(gradients: list[Array]) -> Array:
        kernels = [
            (gradient.swapaxes(-1, -2) if problem.layer.transposed else gradient).reshape(
                *problem.layer.filter_size, -1, len(part.outputs)
            )
            for part, gradient in zip(parts, gradients, strict=True)
        ]
        return arrangement.paste(kernels, problem.layer.channel_map.in_channels)

    return calls(problem, apply, [layer.kernel for layer in layers], densify)


def _layer(problem: Problem, part: Part) -> Any:
    rank, outputs, kernel = problem.layer.rank, len(part.outputs), part.cut(problem.kernel)
    arguments = layer_arguments(problem)
    if problem.layer.transposed:
        if part.groups > 1:
            raise NotImplementedError("Keras has no grouped transposed convolution")
        layer = getattr(keras.layers, f"Conv{rank}DTranspose")(outputs, kernel_initializer="zeros", **arguments)
        kernel = kernel.swapaxes(-1, -2)
    elif part.groups == part.inputs.size > 1 and rank < 3:
        layer = getattr(keras.layers, f"DepthwiseConv{rank}D")(depth_multiplier=outputs // part.groups, **arguments)
    else:
        layer = getattr(keras.layers, f"Conv{rank}D")(
            outputs, groups=part.groups, kernel_initializer="zeros", **arguments
        )
    layer.build(image_shape(problem, problem.layer.image_size, part.inputs.size))
    layer.kernel.assign(kernel.reshape(layer.kernel.shape))
    return layer


def _gather(problem: Problem, selection: Array, x: Any) -> Any:
    channels = problem.layer.channel_map.in_channels
    if (gather := as_runs(selection, channels)) is None:
        return x
    run, indices = gather
    runs = (problem.batch, channels // run, -1) if problem.channels_first else (-1, channels // run, run)
    gathered = tf.gather(tf.reshape(x, runs), indices, axis=1)
    return tf.reshape(gathered, image_shape(problem, problem.layer.image_size, len(selection)))
