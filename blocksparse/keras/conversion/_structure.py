"""Reads and rebuilds a model's graph. Keras has no public way to replace several layers by one, or one by several."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras

from .._private import Functional, Node, inner_layers, layers_within, made_like, nodes_in_order, producer_of, wired
from ._copies import copy_state, copy_whole, copy_without_state, distributed_like
from ._hidden import Call, calls_within, is_linear, replaceable_parts
from ._holders import as_converted, replace_parts
from ._subclasses import copy_attributes, held_layers, refuse_saving_without_graph


class Rewrite(NamedTuple):
    """A chain of nodes, and the layers that run in its place, one after another."""

    nodes: Sequence[Node]
    layers: Sequence[keras.Layer]
    source: keras.KerasTensor
    residual: keras.KerasTensor | None
    adder: Any  # which of the layers takes the residual
    training: bool | None

    @classmethod
    def of(cls, node: Node, layers: Sequence[keras.Layer]) -> "Rewrite":
        """Of a node with one input."""
        return cls([node], layers, node.input_tensors[0], None, None, None)


def named_arguments(node: Node) -> dict[str, Any]:
    names = inspect.signature(node.operation.call).parameters
    return dict(zip(names, node.arguments.args, strict=False)) | dict(node.arguments.kwargs)


def runs_its_graph(layer: Any) -> bool:
    """Whether a layer is a Functional or Sequential model, of a class that has no `call` of its own."""
    if isinstance(layer, keras.Sequential):
        return type(layer).call is keras.Sequential.call and wired(layer) is not None
    return isinstance(layer, Functional) and type(layer).call is Functional.call


def is_graph(layer: Any) -> bool:
    """Whether a layer is a model that its graph describes wholly, in a saved file too."""
    base = keras.Sequential if isinstance(layer, keras.Sequential) else Functional
    names = "__init__", "get_config"
    return runs_its_graph(layer) and all(getattr(type(layer), name) is getattr(base, name) for name in names)


def _is_subclass(model: keras.Model) -> bool:
    return type(model) not in (Functional, keras.Sequential)


def unwrapped(layer: Any) -> Any:
    """What a `TimeDistributed` holds, which can be replaced within it. Any other layer is itself."""
    return layer.layer if type(layer) is keras.layers.TimeDistributed else layer


class Structure:
    """A model and those nested in it. If it `looks_inside`, also the layers that custom layers hold."""

    def __init__(self, model: Any, looks_inside: bool = False) -> None:
        if not isinstance(model, keras.Model):
            raise TypeError(f"model must be a keras.Model, got {type(model).__name__}")
        if isinstance(model, keras.Sequential) and wired(model) is None:
            raise ValueError(f"model {model.name!r} has no input shape yet: begin it with keras.Input, or call it once")
        if not runs_its_graph(model):
            raise ValueError(
                f"model {model.name!r} cannot be rebuilt, since its class, {type(model).__name__}, is neither "
                "Functional nor Sequential, or has a call of its own. Convert the Functional and Sequential models "
                "that it holds, or express it as keras.Model(inputs, outputs)."
            )
        self.held: set[keras.Layer] = set()  # those that a subclass's methods may call
        self.model = model
        self.nodes: dict[Any, list[Node]] = {}  # of each layer or operation, unwrapped, from the inputs on
        self.models: list[keras.Model] = []  # whose graphs those are
        self._visit(model)
        self.held |= {part for own in self.held - self.nodes.keys() for part in layers_within(own)}
        self._hidden: list[keras.Layer] = []  # those in custom layers that can be replaced
        self.untraceable: dict[keras.Layer, Exception] = {}  # custom layers
        self._hidden_calls: dict[keras.Layer, list[Call]] = {}
        for layer, nodes in list(self.nodes.items()) if looks_inside else ():
            if isinstance(layer, keras.Layer) and not is_graph(layer) and nodes[0].operation is layer:
                self._look_into(layer, nodes)

    def _look_into(self, holder: keras.Layer, nodes: list[Node]) -> None:
        if not any(map(is_linear, layers_within(holder)[1:])):
            return
        try:
            found = [calls_within(holder, node.arguments) for node in nodes]
        except Exception as problem:  # a user's call can raise anything
            self.untraceable[holder] = problem
            return
        for layer, own in (item for calls_of_node in found for item in calls_of_node.items()):
            self._hidden_calls.setdefault(layer, []).extend(own)
        waiting = [holder]
        while waiting:
            for part in replaceable_parts(waiting.pop()):
                if part in self.nodes or part in self._hidden:
                    continue
                if is_graph(part):
                    known = set(self.nodes)
                    self._visit(part)
                    waiting += [
                        own
                        for own in self.nodes
                        if own not in known and isinstance(own, keras.Layer) and not is_graph(own)
                    ]
                else:
                    self._hidden.append(part)
                    waiting.append(part)

    def replaceable(self) -> list[Any]:
        """A hidden layer that never runs may be there for its weights."""
        return [*self.nodes, *(layer for layer in self._hidden if layer in self._hidden_calls)]

    def calls(self, layer: keras.Layer) -> list[Call]:
        return [*calls(self.model, layer), *self._hidden_calls.get(layer, ())]

    def _visit(self, model: keras.Model) -> None:
        self.held.update(held_layers(model) if _is_subclass(model) else ())
        self.models.append(model)
        for node in nodes_in_order(model):
            layer = unwrapped(node.operation)
            is_new = layer not in self.nodes
            self.nodes.setdefault(layer, []).append(node)
            if is_new and is_graph(layer):
                self._visit(layer)

    def rebuild(
        self, rewrites: Iterable[Rewrite], hidden: Mapping[keras.Layer, Sequence[keras.Layer]] | None = None
    ) -> keras.Model:
        """A model with weights of its own. The new layers must have theirs already. Those of `hidden` have no nodes."""
        holders: dict[int, keras.Layer] = {}
        for layer in _outer_layers(self.model):
            for weight in layer.weights if isinstance(layer, keras.Layer) and not is_graph(layer) else ():
                if (other := holders.setdefault(id(weight), layer)) is not layer:
                    raise ValueError(
                        f"layers {other.name!r} and {layer.name!r} hold the same weight, {weight.path!r}, which their "
                        "copies could not; share a whole layer by calling it twice instead"
                    )
        return _Rebuilding(rewrites, hidden or {}).run(self.model)


def calls(model: keras.Model, layer: keras.Layer) -> Iterator[Call]:
    """Also where a nested model is called more than once."""
    for node in nodes_in_order(model):
        inner = unwrapped(node.operation)
        if inner is not layer and not is_graph(inner):
            continue
        shapes = node.input_tensors[0].shape, node.outputs[0].shape
        steps = 1
        if inner is not node.operation:
            steps, shapes = shapes[0][1], (shapes[0][:1] + shapes[0][2:], shapes[1][:1] + shapes[1][2:])
        for call in [Call(*shapes, 1)] if inner is layer else calls(inner, layer):
            yield call._replace(repeats=call.repeats and steps and call.repeats * steps)


def _outer_layers(model: keras.Model) -> Iterator[Any]:
    """Those of its graph and of the graphs nested in that, as against those inside custom layers."""
    for layer in (unwrapped(node.operation) for node in nodes_in_order(model)):
        yield from _outer_layers(layer) if is_graph(layer) else [layer]


def _as_one(old: keras.Layer, layers: Sequence[keras.Layer]) -> keras.Layer:
    if len(layers) == 1:
        return layers[0]
    return keras.Sequential(
        [keras.Input(batch_shape=layers[0].get_build_config()["input_shape"]), *layers], name=old.name
    )


class _Rebuilding:
    def __init__(self, rewrites: Iterable[Rewrite], hidden: Mapping[keras.Layer, Sequence[keras.Layer]]) -> None:
        self._rewrites = {node: rewrite for rewrite in rewrites for node in rewrite.nodes}
        self._hidden = {layer: _as_one(layer, parts) for layer, parts in hidden.items()}
        self._changed = {*self._hidden, *(unwrapped(node.operation) for node in self._rewrites)}
        self._copies: dict[Any, Any] = {}
        self._rewritten = {node.operation: node for node, own in self._rewrites.items() if len(own.nodes) == 1}
        self._inner_holders: dict[int, keras.Layer] = {}  # several layers may hold the same one
        self._wrappers: dict[tuple[Any, Any], keras.Layer] = {}

    def run(self, model: keras.Model) -> keras.Model:
        rebuilt = self._copies[model] = self._copy_model(model)
        filled = 0
        while filled < len(self._copies):  # a custom layer or a subclass may hold further graphs
            waiting, filled = list(self._copies.items())[filled:], len(self._copies)
            for layer, copy in waiting:
                if layer is model or is_graph(layer):
                    if _is_subclass(layer):
                        copy_attributes(layer, copy, self._copy_held)
                elif isinstance(layer, keras.Layer):
                    copy_state(layer, copy)
                    self._replace_within(layer, copy)
        if self._changed and _is_subclass(model):
            refuse_saving_without_graph(rebuilt)
        return rebuilt

    def _copy_held(self, layer: keras.Layer) -> keras.Layer:
        """Of what a subclass's attribute names: a layer of the graph, a model around some of those, or any other."""
        if layer in self._copies or layer in self._rewritten or is_graph(layer):
            return self._copy(layer)
        shared = (part for part in layers_within(layer) if part in self._copies or part in self._changed)
        if part := next((own for own in shared if own.weights), None):
            raise ValueError(
                f"layer {layer.name!r} holds {part.name!r}, a layer of the graph, which their copies could not share; "
                "let an attribute of the model name it instead"
            )
        return copy_whole(layer)

    def _replace_within(self, holder: keras.Layer, copy: keras.Layer) -> None:
        parts, copies = {}, inner_layers(copy)
        for place, part in enumerate(inner_layers(holder)):
            if part in self._hidden:
                parts[place] = self._hidden[part]
            elif self._holds_changes(part) and is_graph(part):
                parts[place] = self._copy(part)
            elif self._holds_changes(part):
                parts[place] = self._inner_holders.setdefault(id(vars(copies[place])), as_converted(copies[place]))
                self._replace_within(part, parts[place])
        if parts:
            replace_parts(copy, parts)

    def _holds_changes(self, layer: Any) -> bool:
        return isinstance(layer, keras.Layer) and not self._changed.isdisjoint(layers_within(layer)[1:])

    def _copy(self, layer: Any) -> Any:
        if layer in self._rewritten:  # called by a further model, which a subclass holds
            return _as_one(layer, self._layers_for(self._rewritten[layer]))
        if (inner := unwrapped(layer)) is not layer:
            return self._wrapped(layer, self._copy(inner), layer.name)
        if layer not in self._copies:
            copy = self._copy_model(layer) if is_graph(layer) else copy_without_state(layer)
            self._copies[layer] = as_converted(copy) if self._holds_changes(layer) and not is_graph(layer) else copy
        return self._copies[layer]

    def _wrapped(self, wrapper: keras.Layer, layer: keras.Layer, name: str) -> keras.Layer:
        if (wrapper, layer) not in self._wrappers:
            self._wrappers[wrapper, layer] = distributed_like(wrapper, layer, name)
        return self._wrappers[wrapper, layer]

    def _layers_for(self, node: Node) -> Sequence[keras.Layer]:
        """What runs in a node's place."""
        if (rewrite := self._rewrites.get(node)) is None:
            return [self._copy(node.operation)]
        wrapper, (*first, last) = node.operation, rewrite.layers
        if unwrapped(wrapper) is wrapper:
            return rewrite.layers
        before = [self._wrapped(wrapper, layer, f"{wrapper.name}_{layer.name}") for layer in first]
        return [*before, self._wrapped(wrapper, last, wrapper.name)]

    def _copy_model(self, model: keras.Model) -> keras.Model:
        graph = wired(model)
        inputs = keras.tree.map_structure(lambda x: copy_without_state(producer_of(x)).output, graph.input)
        # A rewrite runs where its chain ended, since only there is its residual sure to exist.
        nodes = [node for node in nodes_in_order(model) if not node.is_input]
        nodes = [node for node in nodes if node not in self._rewrites or node is self._rewrites[node].nodes[-1]]
        if isinstance(model, keras.Sequential):
            # Older releases of Keras also record the operations that compute a mask.
            parts = [self._layers_for(node) for node in nodes if isinstance(node.operation, keras.Layer)]
            copy = made_like(model, keras.Sequential, [inputs, *(layer for part in parts for layer in part)])
        else:
            tensors = dict(zip(map(id, graph.inputs), keras.tree.flatten(inputs), strict=True))
            for node in nodes:
                tensors.update(zip(map(id, node.outputs), keras.tree.flatten(self._call(node, tensors)), strict=False))
            outputs = keras.tree.map_structure(lambda tensor: tensors[id(tensor)], graph.output)
            copy = made_like(model, Functional, inputs, outputs)
        return copy

    def _call(self, node: Node, tensors: dict[int, keras.KerasTensor]) -> Any:
        """`tensors` has the new model's tensors by the ids of the old one's."""
        if (rewrite := self._rewrites.get(node)) is None:
            args, kwargs = node.arguments.fill_in(tensors)
            return self._copy(node.operation)(*args, **kwargs)
        tensor = tensors[id(rewrite.source)]
        for layer in self._layers_for(node):
            takes_mode = rewrite.training is not None and "training" in inspect.signature(layer.call).parameters
            options: dict[str, Any] = {"training": rewrite.training} if takes_mode else {}
            if layer is not rewrite.adder or rewrite.residual is None:
                tensor = layer(tensor, **options)
            elif isinstance(layer, keras.layers.Add):
                tensor = layer([tensor, tensors[id(rewrite.residual)]])
            else:
                tensor = layer(tensor, residual=tensors[id(rewrite.residual)], **options)
        return tensor
