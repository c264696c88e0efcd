"""A Keras model as calibration sees it."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops
from keras.src.ops.numpy import Add as AddOperation

from ...pruning._network import INPUT, Convolution, Hook, Network, Step, Tail
from ...pruning._observations import Patches
from ...pruning._samples import Array
from ..backends import op_class
from ..layers._overrides import overridden
from ._stock import read_kernel
from ._structure import Graph, Node, is_graph, nodes_in_order


class KerasNetwork(Network):
    def __init__(self, graph: Graph, layers: Sequence[keras.Layer]) -> None:
        self._graph, self._steps = graph, list[Step]()
        self._keys: dict[int, Hashable] = {}  # by a tensor's id; of its last call, if its model has several
        self._norms: dict[keras.Layer, keras.Layer] = {}
        outputs = self._add_steps(graph.model, [INPUT])
        super().__init__(self._steps, outputs)
        self.layers = {self._describe(layer): layer for layer in layers}

    def _add_steps(self, model: keras.Model, inputs: list[Hashable]) -> list[Hashable]:
        self._keys.update(zip(map(id, model.inputs), inputs, strict=True))
        for node in (node for node in nodes_in_order(model) if not node.is_input):
            given = [self._keys[id(tensor)] for tensor in node.input_tensors]
            results: list[Hashable] = [(len(self._steps), place) for place in range(len(node.outputs))]
            if is_graph(node.operation):
                results = self._add_steps(node.operation, given)
            else:
                self._steps.append(Step(partial(_run, node), given, results))
            self._keys.update(zip(map(id, node.outputs), results, strict=True))
        return [self._keys[id(tensor)] for tensor in model.outputs]

    def _describe(self, layer: keras.Layer) -> Convolution:
        reach = tuple((np.array(layer.kernel_size) - 1) * layer.dilation_rate)
        padding = {"same": None, "causal": reach, "valid": (0,) * layer.rank}[layer.padding]
        patches = Patches(layer.kernel_size, layer.strides, layer.dilation_rate, padding)
        tail = self._tail(layer)
        has_offsets = layer.use_bias or layer in self._norms
        return Convolution(read_kernel(layer), patches, layer.data_format == "channels_last", tail, has_offsets)

    def _tail(self, layer: keras.Layer) -> Tail:
        graph, gains = self._graph, np.ones(layer.filters, np.float32)
        nodes = [node for node in graph.nodes.get(layer, []) if node.operation is layer]
        if not nodes or layer.activation is not keras.activations.linear:
            return Tail(gains)
        (result,) = nodes[0].outputs
        reader, axis = graph.sole_reader(result), layer.rank + 1 if layer.data_format == "channels_last" else 1
        norm: Any = reader and reader.operation
        is_own_norm = type(norm) is keras.layers.BatchNormalization and len(graph.nodes[norm]) == 1
        if reader and is_own_norm and norm.axis % (layer.rank + 2) == axis:
            self._norms[layer], (result,) = norm, reader.outputs
            gamma = self.array(norm.gamma) if norm.scale else 1
            gains = gamma / np.sqrt(self.array(norm.moving_variance) + norm.epsilon)
            reader = graph.sole_reader(result)
        if reader and type(reader.operation) in (keras.layers.Add, AddOperation) and len(reader.input_tensors) == 2:
            term = next(term for term in reader.input_tensors if term is not result)
            return Tail(gains, self._keys.get(id(term)))
        return Tail(gains)

    def assign(self, convolution: Convolution, weights: Array, offsets: Array) -> None:
        layer = self.layers[convolution]
        layer.kernel.assign(weights.reshape(layer.kernel.shape))
        if layer.use_bias:
            layer.bias.assign(layer.bias.numpy() + offsets)
        elif norm := self._norms.get(layer):
            norm.moving_mean.assign(norm.moving_mean.numpy() - offsets)

    @contextmanager
    def intercepting(self, hooks: Mapping[Convolution, Hook]) -> Iterator[None]:
        def call(own: Convolution, inputs: Any) -> Any:
            layer, sums = self.layers[own], hooks[own](inputs)
            if layer.use_bias:
                sums = sums + ops.cast(own.along_channels(layer.bias.numpy()), sums.dtype)
            return layer.activation(sums)

        with ExitStack() as stack:
            for own in hooks:
                stack.enter_context(overridden(self.layers[own], call=partial(call, own)))
            yield

    def hook(self, convolution: Convolution, weights: Array, added: Any = None) -> Hook:
        layer = self.layers[convolution]
        kernel = ops.convert_to_tensor(weights.reshape(layer.kernel.shape))
        padding = "valid" if layer.padding == "causal" else layer.padding

        def convolve(images: Any) -> Any:
            cast = partial(ops.cast, dtype=images.dtype)
            images = ops.pad(images, layer._compute_causal_padding()) if layer.padding == "causal" else images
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


def _run(node: Node, *tensors: Any) -> list[Any]:
    args, kwargs = node.arguments.fill_in(dict(zip(map(id, node.input_tensors), tensors, strict=True)))
    return list(keras.tree.flatten(node.operation(*args, **kwargs)))
