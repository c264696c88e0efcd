"""The library's own contender: the Keras layer, as a user calls it."""

import numpy as np

from blocksparse import layers

from .keras_calls import calls, configure, image_shape, layer_arguments
from .problem import Array, Call, Problem

__all__ = ["build", "configure"]


def build(problem: Problem, name: str) -> dict[str, Call]:
    """The passes of the layer. The arrangement "xla" compiles them."""
    transposed, channel_map = problem.layer.transposed, problem.layer.channel_map
    kind = layers.BlocksparseConvTranspose if transposed else layers.BlocksparseConv
    layer = kind(channel_map, **layer_arguments(problem))
    layer.build(image_shape(problem, problem.layer.image_size, channel_map.in_channels))

    def swap(kernel: Array) -> Array:
        return kernel.swapaxes(-1, -2) if transposed else kernel

    layer.set_dense_kernel(swap(problem.kernel))

    def densify(gradients: list[Array]) -> Array:
        weights = layer.kernel.numpy()
        layer.kernel.assign(gradients[0])
        summed = swap(np.asarray(layer.dense_kernel()))
        layer.kernel.assign(weights)
        # Each block that holds a pair gets that pair's whole gradient.
        gradient: Array = summed / np.maximum(problem.layer.links, 1).astype(np.float32)
        return gradient

    return calls(problem, layer, [layer.kernel], densify, xla=name == "xla")
