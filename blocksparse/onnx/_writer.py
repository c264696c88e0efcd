"""Writes the chosen regions of the graph into the model that it was read from.

Each node is written with a Transpose on either side, and the editor cancels those that meet.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from ..graph import Activation, Affine, Convolution, Node, Regions, Transposition
from . import _operators
from ._editor import Editor, order_of, to_last
from ._layouts import write_move
from ._reader import Reader
from ._values import attribute, operator


def write(reader: Reader, regions: Regions) -> None:
    _Writer(reader).write(regions)


class _Writer:
    def __init__(self, reader: Reader) -> None:
        self._reader, self._shapes, self._editor = reader, reader.shapes, Editor(reader.model)

    def write(self, regions: Regions) -> None:
        # Planned first, since a plan looks at the node's inputs, which are then replaced.
        pieces = (piece for node in regions.moved for piece in node.origin)
        self._plans = {piece: self._reader.pool_of(piece) or self._reader.plan_move(piece) for piece in pieces}
        self._shapes.name_sizes()
        for node in regions.graph.nodes:
            result: ir.Value = node.outputs[0]
            self._editor.place = result.producer()
            if isinstance(node, Convolution):
                if node.is_replaced:
                    self._write_layer(node)
            elif isinstance(node, Transposition):
                self._editor.take_over(node.origin[0])
            elif node in regions.moved and self._shapes.rank(node.inputs[0]) != 2:
                self._write_moved(node)
        self._editor.remove_unused()
        for transpose in self._editor.new_transposes():
            self._pin(transpose)
        self._editor.remove_unused()
        self._reader.model.opset_imports[_operators.DOMAIN] = _operators.OPSET

    def _pin(self, transpose: ir.Node) -> None:
        """Puts our own operator in the place of a Transpose that the runtime would push through the nodes after it.

        It pushes one even into nodes that then fail, such as a cubic Resize. Next to a convolution a standard one is
        better, since the runtime merges it with the change to or from its own layout.
        """
        (source,), (result,) = transpose.inputs, transpose.outputs
        is_held = all(own.domain == _operators.DOMAIN or operator(own) == "Conv" for own in result.consumers())
        is_alone = source.is_graph_input() and all(own.domain == _operators.DOMAIN for own in result.consumers())
        if (is_alone or not is_held) and source.dtype == ir.DataType.FLOAT:
            order = order_of(transpose) or ()
            self._editor.place = transpose
            ours = _operators.move_channels(source, last=order == to_last(len(order)), name=transpose.name)
            self._editor.replace(result, self._editor.insert(ours))

    def _write_layer(self, own: Convolution) -> None:
        editor, result, rank = self._editor, own.outputs[0], own.window.rank + 2
        is_matrix = self._shapes.rank(result) == 2
        order = None if own.channels_last else to_last(rank)
        inputs = [editor.transposed(value, order) if order else editor.current(value) for value in own.inputs]
        if is_matrix:
            inputs = list(map(self._as_sequences, inputs))
        node = _operators.conv(_operator_of(own), *inputs, name=editor.new_name(f"{own.name}.blocks"))
        node.name = own.name
        for value in _operators.constants(node):
            editor.add_initializer(value)
        new = editor.insert(node)
        editor.replace(result, editor.along("Squeeze", new, [1]) if is_matrix else new, order)

    def _as_sequences(self, matrix: ir.Value) -> ir.Value:
        """Of one position each."""
        sequences = self._editor.along("Unsqueeze", matrix, [1])
        sequences.dtype = ir.DataType.FLOAT
        if matrix.shape is not None:
            sequences.shape = ir.Shape([matrix.shape[0], 1, matrix.shape[1]])
        return sequences

    def _write_moved(self, own: Node) -> None:
        editor, source, result = self._editor, own.inputs[0], own.outputs[0]
        if isinstance(own, Affine):
            order = to_last(len(self._shapes[result] or ()))
            editor.replace(result, self._affine(own, editor.transposed(source, order)), order)
            return
        for node in own.origin:
            plan = self._plans[node]
            order = to_last(len(self._shapes[source if isinstance(plan, str) or not plan else result] or ()))
            if isinstance(plan, str):
                geometry = None if plan == "GlobalAveragePool" else _operators.Geometry.of(node)
                new = editor.insert(_operators.pool(plan, editor.transposed(source, order), geometry, name=node.name))
                if attribute(node, "keepdims", 1):
                    editor.replace(result, new, order)
                else:
                    editor.replace(result, editor.along("Squeeze", new, range(1, len(order) - 1)))
            elif operator(node) == "Shape":
                places = np.argsort(order)[attribute(node, "start", 0) : attribute(node, "end")]
                sizes = editor.apply("Shape", editor.transposed(source, order))
                editor.replace(result, editor.apply("Gather", sizes, places))
            elif plan:
                write_move(editor, node, plan, order)

    def _affine(self, own: Affine, value: ir.Value) -> ir.Value:
        """On a channels-last image. An affine node of the original's last axis is now one of the axis before."""
        assert own.shifts is not None
        shape = (-1, 1) if own.channels_last else (-1,)
        if (own.gains != 1).any() or not own.shifts.any():
            value = self._editor.apply("Mul", value, own.gains.astype(np.float32).reshape(shape))
        if own.shifts.any():
            value = self._editor.apply("Add", value, own.shifts.astype(np.float32).reshape(shape))
        return value


def _operator_of(own: Convolution) -> _operators.Convolution:
    """With its affine node folded into the weights and the bias, and its channels in their new order."""
    assert own.kernel is not None
    _, geometry, bias = own.origin
    inputs, outputs = own.channel_map.pair_channels()
    weights: Any = own.kernel.filters_of(inputs, outputs)
    if isinstance(affine := own.taken.get("batch norm"), Affine):
        gains = np.broadcast_to(affine.gains, own.channel_map.out_channels)
        weights, bias = weights * gains[outputs, None], (0 if bias is None else bias) * gains + affine.shifts
    if bias is not None and own.output_order is not None:
        bias = bias[own.output_order]
    if "padding" in own.taken:
        geometry = replace(geometry, auto_pad="NOTSET", pads=np.transpose(own.window.padding).ravel().tolist())
    activation = own.taken.get("activation")
    function, slope = (activation.function, activation.slope) if isinstance(activation, Activation) else ("linear", 0)
    return _operators.Convolution(own.ordered_map(), geometry, weights, bias, function, slope, own.is_transposed)
