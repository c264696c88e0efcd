"""Finds the neighbours that a convolution can take in.

Our layer computes `activation(batch_norm(convolution(pad(x))) + residual)`, so it can stand for a chain of those steps
in that order, any of which may be missing. Each tensor inside the chain vanishes, so it must have no other reader.
That also rules out cycles: the residual cannot depend on a tensor that only the chain reads.
"""

from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
from keras.src.ops.numpy import Add as AddOperation

from ...lut import Window
from ._activations import fused_activation, is_relu_layer
from ._stock import ZERO_PADDING, Epilogue, is_transposed
from ._structure import Graph, Node, Rewrite, named_arguments, unwrapped


@dataclass
class Fusion:
    """One call of a convolution, and what it takes in."""

    node: Node
    source: keras.KerasTensor
    residual: keras.KerasTensor | None
    before: dict[str, Node] = field(default_factory=dict)  # by their roles, in order
    after: dict[str, Node] = field(default_factory=dict)
    padding: Any = None  # for the new layer, if not the convolution's own
    epilogue: Epilogue = field(default_factory=Epilogue)

    @classmethod
    def of_nothing(cls, node: Node) -> "Fusion":
        arguments = named_arguments(node)
        return cls(node, arguments["inputs"], arguments.get("residual"))

    @property
    def end(self) -> Node:
        return [self.node, *self.after.values()][-1]

    @property
    def taken(self) -> dict[str, Node]:
        return self.before | self.after

    def rewrite(self, layers: list[keras.Layer]) -> Rewrite:
        # A mode that was given to the convolution never reached the batch norm after it.
        training = None if "batch norm" in self.after else named_arguments(self.node).get("training")
        nodes = [*self.before.values(), self.node, *self.after.values()]
        return Rewrite(nodes, layers, self.source, self.residual, layers[-1], training)


class Fuser:
    """Hands each neighbour to the first convolution that asks and can take it.

    Without `everything`, that is only a batch norm and the ReLU layer after it. Weight files depend on exactly that.
    """

    def __init__(self, graph: Graph, excluded: set[keras.Layer], batch_norms: bool, everything: bool) -> None:
        self._graph, self._excluded = graph, excluded
        self._batch_norms, self._everything = batch_norms, everything
        self._taken: set[Node] = set()

    def fuse(self, layer: keras.Layer) -> list[Fusion]:
        """For each call of the layer. One that is shared, wrapped, hidden or held takes nothing in."""
        fusions = [Fusion.of_nothing(node) for node in self._graph.nodes.get(layer, [])]
        if len(fusions) != 1 or fusions[0].node.operation is not layer or layer in self._graph.held:
            return fusions
        (fusion,) = fusions
        if layer.activation is keras.activations.linear and layer.activity_regularizer is None:
            self._take_batch_norm(fusion)
            self._take_add(fusion)
            self._take_activation(fusion)
        self._take_padding(fusion)
        self._taken.update(fusion.after.values())
        return fusions

    def _take_batch_norm(self, fusion: Fusion) -> None:
        layer, node = fusion.node.operation, self._follower(fusion)
        if not self._batch_norms or node is None or type(norm := node.operation) is not keras.layers.BatchNormalization:
            return
        rank = layer.rank + 2
        is_on_channels = norm.axis % rank == (rank - 1 if layer.data_format == "channels_last" else 1)
        has_room = getattr(layer, "batch_norm", None) is None and fusion.residual is None
        if is_on_channels and has_room and len(self._graph.nodes[norm]) == 1:
            fusion.after["batch norm"], fusion.epilogue.batch_norm = node, norm

    def _take_add(self, fusion: Fusion) -> None:
        node, (ours,) = self._follower(fusion), fusion.end.outputs
        if not self._everything or node is None or fusion.residual is not None:
            return
        terms = keras.tree.flatten(node.arguments.args)
        if (
            type(node.operation) not in (keras.layers.Add, AddOperation)
            or not len(terms) == len(node.input_tensors) == 2
        ):
            return
        (other,) = (term for term in terms if term is not ours)
        if self._are_alike(ours, other):
            fusion.after["add"], fusion.residual = node, other

    def _are_alike(self, ours: keras.KerasTensor, other: keras.KerasTensor) -> bool:
        """Whether a sum neither broadcasts nor converts. Unknown image sizes agree if they come of the same inputs."""
        if (ours.shape, ours.dtype) != (other.shape, other.dtype) or other.sparse or other.ragged:
            return False
        return None not in ours.shape[1:] or self._graph.inputs_of(ours) == self._graph.inputs_of(other)

    def _take_activation(self, fusion: Fusion) -> None:
        if (node := self._follower(fusion)) is None:
            return
        step = node.operation
        if self._everything or (fusion.after and is_relu_layer(step) and len(self._graph.nodes[step]) == 1):
            fusion.epilogue.activation = fused_activation(step, fusion.node.operation.dtype_policy)
        if fusion.epilogue.activation is not None:
            fusion.after["activation"] = node

    def _take_padding(self, fusion: Fusion) -> None:
        layer, node = fusion.node.operation, self._graph.private_source(fusion.source)
        if not self._everything or is_transposed(layer) or node is None or not self._may_vanish(node, layer):
            return
        step = node.operation
        if type(step) is not ZERO_PADDING[layer.rank - 1] or step.data_format != layer.data_format:
            return
        if (own := _fixed_padding(layer)) is not None:
            fusion.before["padding"], fusion.source = node, node.input_tensors[0]
            fusion.padding = (np.reshape(step.padding, (-1, 2)) + own).tolist()

    def _follower(self, fusion: Fusion) -> Node | None:
        node = self._graph.sole_reader(fusion.end.outputs[0])
        return node if node is not None and self._may_vanish(node, fusion.node.operation) else None

    def _may_vanish(self, node: Node, convolution: keras.Layer) -> bool:
        step = node.operation
        has_options = any(value is not None for value in node.arguments.kwargs.values())
        # Losses and metrics refer to an output by its layer's name.
        if node in self._taken or has_options or self._graph.is_output(node.outputs[0]):
            return False
        if not isinstance(step, keras.Layer):
            return True
        is_watched = step in self._excluded or step in self._graph.held or step.activity_regularizer is not None
        return not is_watched and bool(step.dtype_policy == convolution.dtype_policy)


def follows_causal_padding(graph: Graph, layer: keras.Layer) -> bool:
    """Whether a layer before it pads one side of an axis by the filter's whole reach, which the kernels cannot see."""
    for node in graph.nodes.get(layer, []):
        source = graph.source(node.input_tensors[0])
        if source is not None and type(step := unwrapped(source.operation)) is ZERO_PADDING[layer.rank - 1]:
            reach = (np.array(layer.kernel_size) - 1) * layer.dilation_rate
            if ((np.reshape(step.padding, (-1, 2)).max(axis=1) >= reach) & (reach > 0)).any():
                return True
    return False


def _fixed_padding(layer: keras.Layer) -> Any:
    """A layer's (before, after) for each axis, or None if that depends on the image's size or crops."""
    size = np.broadcast_to(layer.kernel_size, layer.rank).tolist()
    window = Window(size, layer.strides, layer.dilation_rate, layer.padding)
    if window.padding != "same":
        return window.padding if np.min(window.padding) >= 0 else None
    return [((span - 1) // 2, span // 2) for span in window.dilated_size] if max(window.strides) == 1 else None
