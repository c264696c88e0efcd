"""From a Keras model to the graph. A node's origin is Keras's record of the call, and a convolution's its layer."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from ...graph import ROLES, Activation, Add, Affine, Convolution, Graph, Opaque, Padding, Tensor
from ...graph import Node as GraphNode
from ...lut import Window
from ...pruning._network import INPUT
from .._private import AddOperation, Node, nodes_in_order, producer_of, wired
from ..layers._activations import is_relu_layer, read_activation
from ._stock import (
    PLAIN,
    SEPARABLE,
    SPARSE,
    ZERO_PADDING,
    find_convolutions,
    groups_of,
    is_transposed,
    kernel_of,
    read_kernel,
)
from ._structure import Structure, is_graph, named_arguments

_MIXING_ACTIVATIONS = ("softmax", "log_softmax", "glu", "sparsemax")


class Reader:
    """A nested model that runs once is part of the graph. Any other is an opaque node, and has nodes of its own too.

    Args:
        fuses: Without it, only a batch norm and the ReLU layer after it may be taken in. Weight files depend on that.
        folds: Whether a batch norm may be taken in.
        prunes: Whether block-sparse layers may lose more blocks.

    Attributes:
        layers: Every convolution layer.
        outputs: The keys of the model's own outputs.
        tensors: Keras's, by their keys.
    """

    def __init__(
        self, structure: Structure, excluded: Collection[keras.Layer], fuses: bool, folds: bool, prunes: bool
    ) -> None:
        self._structure, self._excluded, self._fuses, self._folds = structure, excluded, fuses, folds
        self.layers = {
            layer: self._convolution(layer, obstacle, prunes)
            for layer, obstacle in find_convolutions(structure, excluded).items()
        }
        self.tensors: dict[Tensor, keras.KerasTensor] = {}
        self._nodes, self._unwired = list[GraphNode](), dict(self.layers)
        self._sources: dict[Tensor, frozenset[Tensor]] = {}  # the inputs of its own model that a tensor depends on
        self._waiting = list(structure.models)
        self._nodes.append(Opaque(inputs=(INPUT,), outputs=self._keys(structure.model, "inputs")))
        while self._waiting:
            self._add_model(self._waiting[0])
        self.outputs = self._keys(structure.model, "outputs")
        exposed = (key for model in structure.models for key in self._keys(model, "outputs"))
        self.graph = Graph([*self._nodes, *self._unwired.values()], exposed)

    def _keys(self, model: keras.Model, tensors: Any) -> tuple[Tensor, ...]:
        """Of some tensors, or of the model's "inputs" or "outputs". Two models may hold the same tensor."""
        found = [
            ((id(model), id(own)), own)
            for own in (getattr(wired(model), tensors) if isinstance(tensors, str) else tensors)
        ]
        self.tensors.update(found)
        return tuple(key for key, _ in found)

    def _add_model(self, model: keras.Model) -> None:
        self._waiting.remove(model)
        for node in (node for node in nodes_in_order(model) if not node.is_input):
            inner = node.operation
            inputs, outputs = self._keys(model, node.input_tensors), self._keys(model, node.outputs)
            sources = [self._sources.get(key, frozenset([key])) for key in inputs]
            self._sources |= dict.fromkeys(outputs, frozenset().union(*sources))
            if is_graph(inner) and inner in self._waiting and len(self._structure.nodes[inner]) == 1:
                # These two only hand tensors on, and so end any chain.
                self._nodes.append(Opaque(inputs=inputs, outputs=self._keys(inner, "inputs")))
                self._add_model(inner)
                self._nodes.append(Opaque(inputs=self._keys(inner, "outputs"), outputs=outputs))
            elif inner in self.layers and len(self._structure.nodes[inner]) == 1:
                self._nodes.append(replace(self._unwired.pop(inner), inputs=inputs, outputs=outputs))
            else:
                own = self._step(node, is_of_same_inputs=len(set(sources)) == 1)
                self._nodes.append(replace(own, origin=node, name=inner.name, inputs=inputs, outputs=outputs))

    def _convolution(self, layer: keras.Layer, obstacle: str | None, prunes: bool) -> Convolution:
        structure, is_ours = self._structure, isinstance(layer, SPARSE)
        is_open = type(layer) in SPARSE and layer not in self._excluded and layer in structure.replaceable()
        kernel = read_kernel(layer) if obstacle is None or (is_open and prunes and not layer.lora_enabled) else None
        variables = [kernel_of(layer), *([layer.depthwise_kernel] if isinstance(layer, SEPARABLE) else [])]
        image_axes = slice(1, -1) if layer.data_format == "channels_last" else slice(2, None)
        sizes: list[Any] = [
            (call.repeats, *(call.input_shape if is_transposed(layer) else call.output_shape)[image_axes])
            for call in structure.calls(layer)
        ]
        size = np.broadcast_to(layer.kernel_size, layer.rank).tolist()
        return Convolution(
            origin=layer,
            name=layer.name,
            precision=layer.dtype_policy,
            treats_channels_alike=_is_symmetric(layer, "kernel", "bias"),
            window=Window(size, layer.strides, layer.dilation_rate, layer.padding),
            channel_map=layer.channel_map if is_ours else (kernel or read_kernel(layer)).own_map(),
            kernel=kernel,
            weights=sum(math.prod(variable.shape) for variable in variables),
            positions=sum(map(math.prod, sizes)) if sizes and all(None not in own for own in sizes) else None,
            channels_last=layer.data_format == "channels_last",
            has_bias=layer.use_bias,
            is_plain=isinstance(layer, PLAIN) and groups_of(layer) == 1,
            is_ours=is_ours,
            keeps_order=layer in structure.held,
            room=self._room_in(layer) if (obstacle is None or is_open) and layer not in structure.held else (),
            skipped=obstacle or "",
        )

    def _room_in(self, layer: keras.Layer) -> tuple[str, ...]:
        has_residual = any(
            named_arguments(own).get("residual") is not None for own in self._structure.nodes.get(layer, [])
        )
        is_linear = layer.activation is keras.activations.linear and layer.activity_regularizer is None
        has_norm = getattr(layer, "batch_norm", None) is not None
        room = (
            not is_transposed(layer),
            is_linear and not (has_norm or has_residual),
            is_linear and not has_residual,
            is_linear,
        )
        return tuple(role for role, has_room in zip(ROLES, room, strict=True) if has_room)

    def _step(self, node: Node, is_of_same_inputs: bool) -> GraphNode:
        """Any node but a convolution, as yet without its tensors."""
        step, structure = node.operation, self._structure
        is_layer, is_called_once = isinstance(step, keras.Layer), len(structure.nodes.get(step, [])) == 1
        # Losses and metrics refer to an output by its layer's name.
        stays = any(node.outputs[0] is output for output in structure.model.outputs)
        stays |= any(value is not None for value in node.arguments.kwargs.values())
        stays |= is_layer and (
            step in self._excluded or step in structure.held or step.activity_regularizer is not None
        )
        options: dict[str, Any] = {
            "precision": step.dtype_policy if is_layer else None,
            "stays": stays or not self._fuses,
        }
        if type(step) is keras.layers.BatchNormalization and is_called_once:
            rank, variance = len(node.outputs[0].shape), _as_array(step.moving_variance)
            if (axis := step.axis % rank) in (1, rank - 1):
                options["stays"] = stays or not self._folds
                return Affine(
                    gains=(_as_array(step.gamma) if step.scale else 1) / np.sqrt(variance + step.epsilon),
                    channels_last=axis == rank - 1,
                    treats_channels_alike=_is_symmetric(step, "gamma", "beta"),
                    **options,
                )
        elif type(step) in (keras.layers.Add, AddOperation) and _adds_alike(node, is_of_same_inputs):
            return Add(**options)
        elif type(step) in ZERO_PADDING:
            sides = tuple(map(tuple, np.reshape(step.padding, (-1, 2)).tolist()))
            return Padding(sides=sides, channels_last=step.data_format == "channels_last", **options)
        elif found := read_activation(step):
            before = producer_of(node.input_tensors[0])
            if is_relu_layer(step) and is_called_once and type(before) is keras.layers.BatchNormalization:
                options["stays"] = stays
            return Activation(function=found[0], slope=found[1], **options)
        return Opaque()


def _adds_alike(node: Node, is_of_same_inputs: bool) -> bool:
    """Whether a sum neither broadcasts nor converts. Unknown image sizes agree if they come of the same inputs."""
    if not len(keras.tree.flatten(node.arguments.args)) == len(node.input_tensors) == 2:
        return False
    kinds = {(own.shape, own.dtype, own.sparse, own.ragged) for own in (*node.input_tensors, *node.outputs)}
    return len(kinds) == 1 and (is_of_same_inputs or None not in node.outputs[0].shape[1:])


def _is_symmetric(layer: keras.Layer, *weights: str) -> bool:
    """Whether it treats all channels alike. A user's own activation, regularizer or constraint might not."""
    names = (
        "activation",
        "activity_regularizer",
        *(f"{own}_{part}" for own in weights for part in ("regularizer", "constraint")),
    )
    functions = [own for name in names if (own := getattr(layer, name, None)) is not None]
    return all(
        own.__module__.startswith("keras.") and getattr(own, "__name__", "") not in _MIXING_ACTIVATIONS
        for own in functions
    )


def _as_array(variable: keras.Variable) -> Any:
    return np.asarray(keras.ops.convert_to_numpy(variable), np.float32)
