"""Reads and rebuilds a model's graph. Keras has no public way to replace several layers by one, or one by several."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import keras
from keras.src.models import Functional

from ._copies import copy_state, copy_without_state

# The layers that take a layer's place, in order. With none, its input passes through.
Replacements = dict[keras.Layer, Sequence[keras.Layer]]


def is_graph(layer: Any) -> bool:
    """Whether a layer is a model that its graph describes wholly. A subclass may add anything."""
    return type(layer) is Functional or (type(layer) is keras.Sequential and layer._functional is not None)


class Graph:
    """A model and those nested in it. A node is one call of a layer."""

    def __init__(self, model: Any) -> None:
        if not isinstance(model, keras.Model):
            raise TypeError(f"model must be a keras.Model, got {type(model).__name__}")
        if type(model) is keras.Sequential and not is_graph(model):
            raise ValueError(f"model {model.name!r} has no input shape yet: begin it with keras.Input, or call it once")
        if not is_graph(model):
            raise ValueError(
                f"model {model.name!r} cannot be rebuilt, since its class, {type(model).__name__}, is neither "
                "Functional nor Sequential. Convert the Functional and Sequential models that it holds, or express it "
                "as keras.Model(inputs, outputs)."
            )
        self.model = model
        self.nodes: dict[Any, list[Any]] = {}
        self._uses: Counter[int] = Counter()  # of each tensor
        self._readers: dict[int, Any] = {}
        self._visit(model)

    def _visit(self, model: keras.Model) -> None:
        graph = _functional(model)
        self._uses.update(map(id, graph.outputs))
        for depth in sorted(graph._nodes_by_depth, reverse=True):
            for node in graph._nodes_by_depth[depth]:
                self._uses.update(map(id, node.input_tensors))
                self._readers |= dict.fromkeys(map(id, node.input_tensors), node)
                is_new = node.operation not in self.nodes
                self.nodes.setdefault(node.operation, []).append(node)
                if is_new and is_graph(node.operation):
                    self._visit(node.operation)

    def sole_follower(self, layer: keras.Layer) -> Any:
        """The layer that alone reads this one's output, if each is called once and may vanish unnoticed."""
        (node, *others) = self.nodes[layer]
        reader = self._readers.get(id(node.outputs[0]))
        if others or reader is None or self._uses[id(node.outputs[0])] > 1 or len(self.nodes[reader.operation]) > 1:
            return None
        has_options = any(value is not None for value in reader.arguments.kwargs.values())
        # Losses and metrics refer to an output by its layer's name.
        names_an_output = any(reader.outputs[0] is output for output in self.model.outputs)
        return None if has_options or names_an_output else reader.operation

    def call_shapes(self, layer: keras.Layer) -> Iterator[tuple[tuple[int | None, ...], ...]]:
        """The shapes of the input and the output in each call, also where a nested model is called more than once."""
        return _call_shapes(self.model, layer)

    def rebuild(self, replacements: Replacements) -> keras.Model:
        """A model with weights of its own. The replacements must have theirs already."""
        holders: dict[int, keras.Layer] = {}
        for layer in self.nodes:
            for weight in layer.weights if isinstance(layer, keras.Layer) and not is_graph(layer) else ():
                if (other := holders.setdefault(id(weight), layer)) is not layer:
                    raise ValueError(
                        f"layers {other.name!r} and {layer.name!r} hold the same weight, {weight.path!r}, which their "
                        "copies could not; share a whole layer by calling it twice instead"
                    )
        return _Rebuilding(replacements).run(self.model)


def _call_shapes(model: keras.Model, layer: keras.Layer) -> Iterator[tuple[tuple[int | None, ...], ...]]:
    for nodes in _functional(model)._nodes_by_depth.values():
        for node in nodes:
            if node.operation is layer:
                yield node.input_tensors[0].shape, node.outputs[0].shape
            elif is_graph(node.operation):
                yield from _call_shapes(node.operation, layer)


def _functional(model: keras.Model) -> Any:
    return model._functional if isinstance(model, keras.Sequential) else model


class _Rebuilding:
    def __init__(self, replacements: Replacements) -> None:
        self._replacements = replacements
        self._copies: dict[Any, Any] = {}

    def run(self, model: keras.Model) -> keras.Model:
        rebuilt = self._copy(model)
        for layer, copy in self._copies.items():
            if isinstance(layer, keras.Layer) and not is_graph(layer):
                copy_state(layer, copy)
        return rebuilt

    def _copy(self, layer: Any) -> Any:
        if layer not in self._copies:
            self._copies[layer] = self._copy_model(layer) if is_graph(layer) else copy_without_state(layer)
        return self._copies[layer]

    def _copy_model(self, model: keras.Model) -> keras.Model:
        graph = _functional(model)
        inputs = keras.tree.map_structure(lambda x: copy_without_state(x._keras_history.operation).output, graph.input)
        if isinstance(model, keras.Sequential):
            parts = [self._replacements[x] if x in self._replacements else [self._copy(x)] for x in model.layers]
            copy = keras.Sequential([inputs, *(layer for part in parts for layer in part)], name=model.name)
        else:
            copy = keras.Model(inputs, graph._run_through_graph(inputs, call_fn=self._call), name=model.name)
        copy._trainable = model.trainable  # the property would overwrite each layer's own
        return copy

    def _call(self, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if layer not in self._replacements:
            return self._copy(layer)(*args, **kwargs)
        tensor = args[0] if args else kwargs["inputs"]
        for part in self._replacements[layer]:
            takes_mode = kwargs.get("training") is not None and part._call_has_context_arg.get("training")
            tensor = part(tensor, training=kwargs["training"]) if takes_mode else part(tensor)
        return tensor
