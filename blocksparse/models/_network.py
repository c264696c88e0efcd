"""A Keras model as calibration sees it. It runs a layer at a time over all samples, both dense and pruned."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras.src.ops.numpy import Add as AddOperation

from ..pruning._calibration import MOST_FEEDS, Convolution
from ..pruning._cost import is_wide
from ..pruning._fitting import Fit
from ..pruning._moments import Example, Patches
from ..pruning._samples import Array, in_batches
from ._graph import Graph, Node, calls, is_graph
from ._stock import PLAIN, read_kernel

Batches = list[Array]
Fitter = Callable[[Convolution, Iterator[Example]], Fit | None]


class Both(NamedTuple):
    """A tensor's values. They are one list until a layer before it has changed."""

    dense: Batches
    pruned: Batches


def obstacle_to_calibration(graph: Graph, layer: keras.Layer) -> str | None:
    if not isinstance(layer, PLAIN) or layer.groups > 1:
        return "calibration takes only plain convolutions without groups"
    if not is_wide(kernel := read_kernel(layer)):
        return f"only {kernel.channels[0]} input channels"
    if [call.repeats for call in calls(graph.model, layer)] != [1] or graph.nodes[layer][0].operation is not layer:
        return "calibration takes no layer that is shared or wrapped"
    return f"over {MOST_FEEDS} inputs times taps" if kernel.channels[0] * kernel.taps > MOST_FEEDS else None


def predictor(model: keras.Model) -> Callable[[Array], Array]:
    """Compiled, and with a row for each sample. It leaves the model's own `predict_function` alone."""
    own = keras.Model(model.inputs[0], model.outputs)
    own.jit_compile = keras.config.backend() == "jax"

    def predict(batch: Array) -> Array:
        return np.hstack(
            [np.reshape(output, (len(batch), -1)) for output in keras.tree.flatten(own.predict_on_batch(batch))]
        )

    return predict


class _Unit:
    """A convolution, with the batch norm and the residual add that follow it."""

    def __init__(self, graph: Graph, layer: keras.Layer, input_size: tuple[int, ...], positions: int) -> None:
        self.layer, self.norm, self.residual = layer, None, None
        self._is_last, (result,) = layer.data_format == "channels_last", graph.nodes[layer][0].outputs
        reader = graph.sole_reader(result) if layer.activation is keras.activations.linear else None
        self.gains = np.ones(layer.filters, np.float32)
        is_norm = reader and type(reader.operation) is keras.layers.BatchNormalization
        if (
            reader
            and is_norm
            and len(graph.nodes[norm := reader.operation]) == 1
            and norm.axis % (layer.rank + 2) == (layer.rank + 1 if self._is_last else 1)
        ):
            self.norm, (result,) = norm, reader.outputs
            self.gains = (norm.gamma.numpy() if norm.scale else 1) / np.sqrt(
                norm.moving_variance.numpy() + norm.epsilon
            )
            reader = graph.sole_reader(result)
        if reader and type(reader.operation) in (keras.layers.Add, AddOperation) and len(reader.input_tensors) == 2:
            self.residual = next(term for term in reader.input_tensors if term is not result)

        reach = (np.array(layer.kernel_size) - 1) * layer.dilation_rate
        same = np.maximum(reach - (np.array(input_size) - 1) % layer.strides, 0) // 2
        padding = {"same": same, "causal": reach, "valid": 0 * reach}[layer.padding]
        patches = Patches(layer.kernel_size, layer.strides, layer.dilation_rate, tuple(padding.tolist()))
        self.convolution = Convolution(
            read_kernel(layer), patches, positions, self.gains**2, bool(layer.use_bias or self.norm)
        )
        self._trained = layer.get_weights()
        self._trained_means = self.norm.moving_mean.numpy() if self.norm else np.zeros(0)

    def change_kernel(self, fit: Fit | None) -> None:
        kernel, *bias = self._trained
        if fit is not None:
            kernel, bias = fit.weights.reshape(kernel.shape), [own + fit.offsets for own in bias]
        self.layer.set_weights([kernel, *bias])

    def change_norm(self, fit: Fit | None) -> None:
        if self.norm and not self.layer.use_bias:
            self.norm.moving_mean.assign(self._trained_means - (0 if fit is None else fit.offsets))

    def examples(self, images: Both, residual: Both | None) -> Iterator[Example]:
        """With a residual, the layer is aimed at the dense sum, and so makes up for the other term's error."""
        undoing = self.gains / (self.gains**2 + (0.05 * np.mean(self.gains**2) or 1))
        for index, (dense, pruned) in enumerate(zip(*images, strict=True)):
            targets = outputs = self._channels_last(self._trained_sums(dense))
            if residual is not None and residual.dense is not residual.pruned:
                owed = self._channels_last(residual.dense[index] - residual.pruned[index])
                targets = outputs + owed * undoing if owed.shape == outputs.shape else outputs
            yield Example(self._channels_last(pruned), outputs, targets)

    def _trained_sums(self, images: Array) -> Any:
        layer, padding = self.layer, self.layer.padding
        if padding == "causal":
            images, padding = np.pad(images, layer._compute_causal_padding()), "valid"
        operands = (keras.ops.cast(own, "float32") for own in (images, self._trained[0]))
        return keras.ops.convert_to_numpy(
            keras.ops.conv(*operands, layer.strides, padding, layer.data_format, layer.dilation_rate)
        )

    def _channels_last(self, values: Array) -> Array:
        return np.asarray(values if self._is_last else np.moveaxis(values, 1, -1), np.float32)


class KerasNetwork:
    """Changes the weights of `graph`'s model, in `layers` and their batch norms."""

    def __init__(self, graph: Graph, layers: list[keras.Layer], sample: Array) -> None:
        self._graph, self.predict = graph, predictor(graph.model)
        self.units: dict[keras.Layer, _Unit] = {}

        def measure(node: Node, values: dict[int, Both]) -> None:
            if (layer := node.operation) in layers:
                shape = values[id(node.input_tensors[0])].dense[0].shape
                image = slice(1, -1) if layer.data_format == "channels_last" else slice(2, None)
                self.units[layer] = _Unit(
                    graph, layer, shape[image], math.prod(layer.compute_output_shape(shape)[image])
                )

        self._run(graph.model, [Both(*[[sample]] * 2)], measure)
        self.convolutions: Sequence[Convolution] = [unit.convolution for unit in self.units.values()]

    def change(self, convolution: Convolution, fit: Fit | None) -> None:
        (unit,) = (unit for unit in self.units.values() if unit.convolution is convolution)
        unit.change_kernel(fit)
        unit.change_norm(fit)

    def sweep(self, samples: Array, fit: Fitter) -> None:
        changes: dict[keras.Layer, Callable[[], None]] = {}

        def prepare(node: Node, values: dict[int, Both]) -> Callable[[], None] | None:
            if unit := self.units.get(node.operation):
                examples = unit.examples(values[id(node.input_tensors[0])], values.get(id(unit.residual)))
                if found := fit(unit.convolution, examples):
                    changes[unit.layer], changes[unit.norm] = (
                        lambda: unit.change_kernel(found),
                        lambda: unit.change_norm(found),
                    )
            return changes.pop(node.operation, None)

        self._run(self._graph.model, [Both(*[in_batches(samples)] * 2)], prepare)

    def _run(
        self, model: keras.Model, inputs: list[Both], prepare: Callable[[Node, dict[int, Both]], Any]
    ) -> list[Both]:
        """`prepare` may return a change of weights, which comes between a node's dense run and its pruned one."""
        nodes = self._branch_by_branch(model)
        values = dict(zip(map(id, model.inputs), inputs, strict=True))
        readers = Counter(map(id, [*model.outputs, *(tensor for node in nodes for tensor in node.input_tensors)]))
        for node in nodes:
            given = [values[id(tensor)] for tensor in node.input_tensors]
            change = prepare(node, values)
            readers.subtract(map(id, node.input_tensors))
            values = {key: both for key, both in values.items() if readers[key] > 0}
            if is_graph(node.operation):
                results = self._run(node.operation, given, prepare)
            else:
                is_alike = not change and all(both.dense is both.pruned for both in given)
                # Lists of their own, which alone hold the batches that no later node reads.
                dense_inputs, pruned_inputs = ([list(side) for side in sides] for sides in zip(*given, strict=True))
                del given
                dense = pruned = _apply(node, dense_inputs)
                if change:
                    change()
                if not is_alike:
                    pruned = _apply(node, pruned_inputs)
                del pruned_inputs
                results = list(map(Both, dense, pruned))
                del dense, pruned
            values.update(zip(map(id, node.outputs), results, strict=False))
            del results
        return [values[id(tensor)] for tensor in model.outputs]

    def _branch_by_branch(self, model: keras.Model) -> list[Node]:
        """So that one term of an add is whole before the last layer of the other is fitted."""
        done: dict[Node, None] = {}
        waiting: list[Node] = [self._graph.source(tensor) for tensor in model.outputs]
        while waiting:
            sources = map(self._graph.source, waiting[-1].input_tensors)
            if missing := [node for node in sources if node is not None and node not in done]:
                waiting.append(missing[-1])
            else:
                done[waiting.pop()] = None
        return [node for node in done if not node.is_input]


def _apply(node: Node, inputs: list[Batches]) -> list[Batches]:
    """Empties the lists as it goes, so that a layer's inputs and outputs need not fit memory together."""
    results = []
    while inputs[0]:
        tensors = [keras.ops.convert_to_tensor(batches.pop(0)) for batches in inputs]
        args, kwargs = node.arguments.fill_in(dict(zip(map(id, node.input_tensors), tensors, strict=True)))
        results.append([keras.ops.convert_to_numpy(y) for y in keras.tree.flatten(node.operation(*args, **kwargs))])
    return [list(batches) for batches in zip(*results, strict=True)]
