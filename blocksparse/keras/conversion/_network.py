"""Runs the nodes of a Keras model, for calibration."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from ...graph import Convolution, Graph, Node
from ...pruning._network import Hook, Layer, Network
from ...pruning._samples import Array
from ..backends import op_class
from ..layers._overrides import overridden
from ._structure import Structure


class KerasNetwork(Network):
    def __init__(self, graph: Graph, outputs: Sequence[Hashable], structure: Structure) -> None:
        super().__init__(graph, outputs)
        self._structure = structure

    def apply(self, node: Node, *inputs: Any) -> Sequence[Any]:
        call = self._structure.nodes[node.origin][0] if isinstance(node, Convolution) else node.origin
        if call is None:
            return inputs
        args, kwargs = call.arguments.fill_in(dict(zip(map(id, call.input_tensors), inputs, strict=True)))
        return list(keras.tree.flatten(call.operation(*args, **kwargs)))

    def assign(self, convolution: Layer, weights: Array, offsets: Array) -> None:
        layer = convolution.node.origin
        layer.kernel.assign(weights.reshape(layer.kernel.shape))
        if layer.use_bias:
            layer.bias.assign(layer.bias.numpy() + offsets)
        elif convolution.norm:
            mean = convolution.norm.origin.operation.moving_mean
            mean.assign(mean.numpy() - offsets)

    @contextmanager
    def intercepting(self, hooks: Mapping[Layer, Hook]) -> Iterator[None]:
        def call(own: Layer, inputs: Any) -> Any:
            layer, sums = own.node.origin, hooks[own](inputs)
            if layer.use_bias:
                sums = sums + ops.cast(own.along_channels(layer.bias.numpy()), sums.dtype)
            return layer.activation(sums)

        with ExitStack() as stack:
            for own in hooks:
                stack.enter_context(overridden(own.node.origin, call=partial(call, own)))
            yield

    def hook(self, convolution: Layer, weights: Array, added: Any = None) -> Hook:
        layer = convolution.node.origin
        kernel = ops.convert_to_tensor(weights.reshape(layer.kernel.shape))
        padding = "valid" if layer.padding == "causal" else layer.padding

        def convolve(images: Any) -> Any:
            cast = partial(ops.cast, dtype=images.dtype)
            if layer.padding == "causal":
                sides = [(0, 0), (layer.dilation_rate[0] * (layer.kernel_size[0] - 1), 0)]
                images = ops.pad(images, [*sides, (0, 0)] if layer.data_format == "channels_last" else [(0, 0), *sides])
            sums = ops.conv(images, cast(kernel), layer.strides, padding, layer.data_format, layer.dilation_rate)
            return sums if added is None else sums + cast(added)

        return convolve

    def tensor(self, array: Array) -> Any:
        return ops.convert_to_tensor(array)

    def array(self, tensor: Any) -> Array:
        return np.asarray(ops.convert_to_numpy(tensor), np.float32)

    def gradients(
        self, function: Callable[[list[Any]], Sequence[Any]], arrays: list[Array], seeds: list[Array]
    ) -> list[Array]:
        def total(tensors: list[Any]) -> Any:
            pairs = zip(function(tensors), seeds, strict=True)
            nothing = 0 * ops.sum(tensors[0])  # PyTorch refuses a total that depends on none of them
            return sum((ops.sum(ops.cast(output, "float32") * self.tensor(seed)) for output, seed in pairs), nothing)

        return op_class().gradients(total, arrays)
