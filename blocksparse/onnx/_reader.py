"""From an ONNX model to the graph.

The tensors are the model's values, but for constants. A convolution's origin is a `Layer`, and any other node's the
ONNX nodes that it stands for.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from ..graph import Activation, Add, Affine, Graph, Node, Opaque, Padding, Transposition
from ._activations import activation_ending_at
from ._editor import order_of, to_first, to_last
from ._layers import LeftAlone, is_layer, is_quantised, name_of, read_layer
from ._layouts import Move, axes_of, plan_move
from ._shapes import Shapes, pads_of
from ._values import CONVOLUTIONS, attribute, constant, has_disputed_padding, is_constant, operand, operator, scalar

_IMAGE_RANKS = (3, 4, 5)
_OLDEST_OPSET = 11  # before it, many operators take their constants as attributes


class Reader:
    """
    Attributes:
        layers: The nodes that the report lists, in the model's order.
        reasons: Why some of those are not in the graph as convolutions.
    """

    def __init__(self, model: ir.Model, exclude: Collection[str] = ()) -> None:
        self.model, self.shapes, self._opset = model, Shapes(model), model.opset_imports.get("", 0)
        places = dict(layers_of(model))
        self.layers = list(places)
        self.reasons = {node: f"it is inside {place}" for node, place in places.items() if place}
        self.reasons |= {node: "excluded" for node in self.layers if name_of(node) in exclude}
        if self._opset < _OLDEST_OPSET:
            remedy = f"convert the model to opset {_OLDEST_OPSET} or later with onnx.version_converter"
            in_floats = (node for node in self.layers if not is_quantised(node))
            self.reasons |= dict.fromkeys(in_floats, f"its opset is {self._opset}; {remedy}")
        self._channels_first: set[ir.Value] = set()  # convolutions' results, and what is made of them
        self.graph = self._read()

    def plan_move(self, node: ir.Node) -> Move | None:
        """To channels last."""
        rank = self.shapes.rank(node.outputs[0])
        return plan_move(node, to_last(rank), self.shapes.rank, self._opset) if rank in _IMAGE_RANKS else None

    def pool_of(self, node: ir.Node) -> str | None:
        """The pool of ours that can stand for a node."""
        kind, rank = operator(node), self.shapes.rank(operand(node, 0))
        if rank not in _IMAGE_RANKS or any(own.uses() or own.is_graph_output() for own in node.outputs[1:]):
            return None
        if kind == "ReduceMean" and sorted(axis % rank for axis in axes_of(node) or ()) == list(range(2, rank)):
            return "GlobalAveragePool"
        is_pool = kind in ("MaxPool", "AveragePool", "GlobalAveragePool")
        return kind if is_pool and not has_disputed_padding(node) else None

    def _read(self) -> Graph:
        main, nodes = self.model.graph, dict[ir.Node, Node]()
        for node in main:
            own = nodes[node] = self._read_node(node)
            if isinstance(own, Activation):
                for piece in own.origin[:-1]:
                    nodes.pop(piece, None)
            is_passed_on = not isinstance(own, Transposition) and not self._channels_first.isdisjoint(own.inputs)
            is_image = not isinstance(own, Opaque) or own.takes_any_layout
            if operator(node) in CONVOLUTIONS or (is_passed_on and is_image and not is_layer(node)):
                self._channels_first.update(own.outputs)
        values = (value for node in main for value in node.outputs)
        captured = [value for value in values if any(reader.graph is not main for reader in value.consumers())]
        return Graph(nodes.values(), [*main.outputs, *captured])

    def _read_node(self, node: ir.Node) -> Node:
        if is_layer(node) and node not in self.reasons:
            try:
                return read_layer(node, self.shapes)
            except LeftAlone as reason:
                self.reasons[node] = str(reason)
        inputs = tuple(value for value in node.inputs if value is not None and not is_constant(value))
        if inputs and self._is_float(node) and (found := activation_ending_at(node)):
            own: Node = Activation(function=found.function, slope=found.slope)
            pieces, inputs = found.pieces, (found.source,)
        else:
            own, pieces = self._step(node, inputs), (node,)
        return replace(own, origin=pieces, name=name_of(node), inputs=inputs, outputs=tuple(node.outputs))

    def _is_float(self, node: ir.Node) -> bool:
        """Whether it is a standard node on a float32 image or matrix. Types are unknown after unknown operators."""
        value = node.inputs[0] if operator(node) == "Shape" else node.outputs[0]
        is_float = operator(node) and value.dtype in (ir.DataType.FLOAT, None)
        return bool(is_float) and self.shapes.rank(value) in (2, *_IMAGE_RANKS)

    def _step(self, node: ir.Node, inputs: tuple[ir.Value, ...]) -> Node:
        """As yet without its tensors."""
        kind = operator(node)
        if kind == "ReduceMean" and inputs and self.pool_of(node) and node.outputs[0].dtype == ir.DataType.FLOAT:
            return Opaque(takes_any_layout=True)
        if not inputs or not self._is_float(node):
            return Opaque()
        if len(inputs) == 1 and (affine := self._affine(node, inputs[0])):
            return affine
        shapes = [self.shapes[value] for value in inputs]
        if kind in ("Add", "Sum") and len(node.inputs) == len(inputs) == 2 and shapes[0] == shapes[1]:
            return Add()
        rank = len(shapes[0] or ())
        if kind == "Pad" and len(inputs) == 1 and (padding := _padding(node, rank)):
            return padding
        if rank in _IMAGE_RANKS and (order := order_of(node)) in (to_last(rank), to_first(rank)):
            # For sequences the two orders are the same, so only what came before can tell.
            return Transposition(to_last=inputs[0] in self._channels_first if rank == 3 else order == to_last(rank))
        if self.pool_of(node) or (kind == "Shape" and rank in _IMAGE_RANKS):
            return Opaque(takes_any_layout=kind == "Shape" or node.outputs[0].dtype == ir.DataType.FLOAT)
        move = self.plan_move(node)
        return Opaque(takes_any_layout=True, passes_lost=move.passes_lost) if move else Opaque()

    def _affine(self, node: ir.Node, source: ir.Value) -> Affine | None:
        shape = self.shapes[source]
        if shape is None or shape != self.shapes[node.outputs[0]]:
            return None
        arrays = [array.astype(np.float64) for array in map(constant, node.inputs) if array is not None]
        if node.op_type == "BatchNormalization":
            is_training = attribute(node, "training_mode") or len(node.outputs) > 1
            if is_training or source is not node.inputs[0] or [own.shape for own in arrays] != [arrays[0].shape] * 4:
                return None
            gamma, beta, mean, variance = arrays
            with np.errstate(all="ignore"):
                gains = gamma / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
                return _finite(gains, beta - mean * gains, len(shape) == 2)
        if node.op_type == "Identity":
            return _finite(1, 0, None)
        if node.op_type not in ("Add", "Sub", "Mul", "Div") or len(arrays) != 1:
            return None
        (array,), is_first = arrays, source is node.inputs[0]
        axes = [len(shape) - array.ndim + axis for axis, size in enumerate(array.shape) if size != 1]
        if axes not in ([], [1], [len(shape) - 1]) or (node.op_type == "Div" and not (is_first and array.all())):
            return None
        values, channels_last = array.ravel(), axes == [len(shape) - 1] if axes else None
        match node.op_type:
            case "Add":
                return _finite(1, values, channels_last)
            case "Sub":
                return _finite(1, -values, channels_last) if is_first else _finite(-1, values, channels_last)
        return _finite(values if node.op_type == "Mul" else 1 / values, 0, channels_last)


def _finite(gains: Any, shifts: Any, channels_last: bool | None) -> Affine | None:
    """An infinite gain would turn the zeros of a kernel into NaN."""
    gains, shifts = np.broadcast_arrays(np.atleast_1d(gains).astype(np.float64), shifts)
    if not (np.abs([gains, shifts]) <= np.finfo(np.float32).max).all():
        return None
    return Affine(gains=gains, shifts=shifts, channels_last=channels_last)


def _padding(node: ir.Node, rank: int) -> Padding | None:
    pads = pads_of(node, rank) if rank in _IMAGE_RANKS else None
    is_zero = attribute(node, "mode", "constant") == "constant" and (
        not operand(node, 2) or scalar(node.inputs[2]) == 0
    )
    if not (pads and is_zero) or np.any(pads[:2]) or np.min(pads) < 0:
        return None
    return Padding(sides=tuple(pads[2:]), channels_last=False)


def layers_of(model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
    """Each with what it lies inside, unless that is the main graph."""
    for node in model.graph:
        if is_layer(node):
            yield node, ""
        for own in node.attributes.values():
            if own.type in (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS):
                for graph in own.value if own.type == ir.AttributeType.GRAPHS else [own.value]:
                    yield from ((inner, node.op_type) for inner in graph.all_nodes() if is_layer(inner))
    for function in model.functions.values():
        yield from ((node, f"the function {function.name}") for node in function.all_nodes() if is_layer(node))
