"""Writes our int8 nodes, and keeps tensors in quads from one to the next.

Going forward, each tensor that can be made in quads gets a *twin* there. An 8-bit one is then made from its twin, and
whatever ends up with no reader is dropped.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ...core import Quantized
from ...lut.quad_tables import MAX_QUAD_TAPS, QUAD
from .._editor import Editor, order_of, to_first, to_last
from .._operators import DOMAIN, OPSET, Geometry, move_channels
from .._reader import Reader
from .._values import ELEMENTWISE, attribute, constant, extension, has_disputed_padding, is_constant, operator
from . import _operators
from ._layers import Layer, Operand
from ._lookups import Lookup
from ._steps import EIGHT_BITS, QUANTISED_ELEMENTWISE, rounding_of, widening_of

_FLOAT = ir.DataType.FLOAT
_ARITHMETIC = ELEMENTWISE - {"Where", "Greater", "Less", "GreaterOrEqual", "LessOrEqual"}


class _Twin(NamedTuple):
    quads: ir.Value
    channels: int
    # Of the original.
    channels_last: bool
    dtype: ir.DataType
    steps: Quantized | None = None  # if that is in float32, and the quads are not


def write(
    reader: Reader, grids: Mapping[ir.Value, Quantized], lookups: Mapping[ir.Value, Lookup], layers: Sequence[Layer]
) -> None:
    _Writer(reader, grids, lookups).write(layers)


class _Writer:
    def __init__(self, reader: Reader, grids: Mapping[ir.Value, Quantized], lookups: Mapping[ir.Value, Lookup]) -> None:
        self._model, self._shapes, self._editor, self._grids = reader.model, reader.shapes, Editor(reader.model), grids
        # Every lookup is by the values that the model had, so each node's inputs are noted before any is replaced.
        self._inputs = {node: tuple(node.inputs) for node in self._model.graph}
        self._lookups = lookups
        self._twins: dict[ir.Value, _Twin] = {}
        self._entered: dict[tuple[ir.Value, bool], ir.Value] = {}  # quads that are made from their originals

    def write(self, layers: Sequence[Layer]) -> None:
        ends = {layer.end: layer for layer in layers}
        for node in self._inputs:
            self._editor.place = node
            twins = self._write_layer(ends[node]) if node in ends else self._look_up(node) or self._follow(node)
            for value, twin in zip(node.outputs, twins, strict=False):
                self._adopt(value, twin)
        self._editor.remove_unused()
        self._model.opset_imports[DOMAIN] = OPSET

    def _adopt(self, value: ir.Value, twin: _Twin) -> None:
        self._twins[value] = twin
        twin.quads.dtype = _FLOAT if twin.dtype == _FLOAT and not twin.steps else ir.DataType.UINT8
        if (shape := self._shapes[value]) is not None and len(shape) > 2:
            sizes = shape[1:-1] if twin.channels_last else shape[2:]
            twin.quads.shape = self._shapes.named((-(-twin.channels // QUAD), shape[0], *sizes, QUAD))
        if twin.dtype in EIGHT_BITS:
            name = self._editor.new_name("blocksparse_FromQuads")
            node = _operators.from_quads(twin.quads, twin.channels, twin.channels_last, twin.dtype, name=name)
            self._replace(value, self._editor.insert(node), twin.dtype)

    def _replace(self, value: ir.Value, new: ir.Value, dtype: ir.DataType) -> None:
        if self._shapes.rank(value) == 2:
            new = self._editor.along("Squeeze", new, [0])
        self._editor.replace(value, new)
        new.dtype = dtype
        if (shape := self._shapes[value]) is not None:
            new.shape = self._shapes.named(shape)

    def _write_layer(self, layer: Layer) -> list[_Twin]:
        editor, blocks, is_last = self._editor, layer.convolution.blocks, layer.channels_last
        source = self._bytes(layer.source, blocks.in_channels, is_last)
        residual = layer.residual and self._bytes(layer.residual, blocks.out_channels, is_last)
        node = _operators.conv(layer.convolution, source, residual, name=editor.new_name(f"{layer.name}.blocks"))
        node.name = layer.name
        for value in node.inputs[1:4]:
            editor.add_initializer(value)
        result = editor.insert(node)
        if layer.dtype in EIGHT_BITS:
            return [_Twin(result, blocks.out_channels, is_last, layer.dtype)]
        if is_last:
            result = editor.insert(move_channels(result, last=True, name=editor.new_name("blocksparse_ChannelsLast")))
        self._replace(layer.end.outputs[0], result, _FLOAT)
        return []

    def _bytes(self, operand: Operand, channels: int, channels_last: bool) -> ir.Value:
        """Its quads."""
        editor, (value, steps, is_float) = self._editor, operand
        if (twin := self._twins.get(value)) and (twin.channels, twin.channels_last) == (channels, channels_last):
            return self._rounded(twin, steps) if is_float else twin.quads
        if is_float and widening_of(value.producer()):
            value, is_float = self._inputs[value.producer()][0], False
        if (value, channels_last) not in self._entered:
            images = editor.apply("QuantizeLinear", value, *_arrays(steps)) if is_float else editor.current(value)
            if self._shapes.rank(value) == 2:  # the rows of a matrix are the positions of one sequence
                images = editor.along("Unsqueeze", images, [0])
            node = _operators.to_quads(images, channels, channels_last, name=editor.new_name("blocksparse_ToQuads"))
            self._entered[value, channels_last] = editor.insert(node)
        return self._entered[value, channels_last]

    def _rounded(self, twin: _Twin, steps: Quantized) -> ir.Value:
        if twin.steps == steps:
            return twin.quads
        return self._editor.apply("QuantizeLinear", self._floats(twin), *_arrays(steps))

    def _floats(self, twin: _Twin) -> ir.Value:
        return self._editor.apply("DequantizeLinear", twin.quads, *_arrays(twin.steps)) if twin.steps else twin.quads

    def _look_up(self, node: ir.Node) -> list[_Twin]:
        own = self._lookups.get(node.outputs[0])
        if not own or not (twin := self._twins.get(own.source)):
            return []
        if (own.table == np.arange(len(own.table))).all():
            return [twin._replace(dtype=own.dtype)]
        new = _operators.lookup(
            twin.quads, own.table, name=self._editor.new_name(f"{node.name or 'blocksparse'}.lookup")
        )
        self._editor.add_initializer(new.inputs[1])
        return [twin._replace(quads=self._editor.insert(new), dtype=own.dtype)]

    def _follow(self, node: ir.Node) -> list[_Twin]:
        """The twins of a node's results, if it can work on those of its inputs."""
        kind, inputs = operator(node), self._inputs[node]
        first = next((self._twins[value] for value in inputs if value in self._twins), None)
        if first is None:
            return []
        if kind in _ARITHMETIC or kind == "Concat" or extension(node) in (*QUANTISED_ELEMENTWISE, "QLinearConcat"):
            return self._follow_joint(node, first)
        if self._twins.get(inputs[0]) is not first:
            return []
        rank = self._shapes.rank(inputs[0]) or 0
        if (steps := widening_of(node)) and first.dtype in EIGHT_BITS:
            return [first._replace(dtype=_FLOAT, steps=steps.quantized)]
        if (steps := rounding_of(node)) and first.dtype == _FLOAT:
            return [first._replace(quads=self._rounded(first, steps.quantized), dtype=steps.dtype, steps=None)]
        if rank > 2 and order_of(node) == (to_first if first.channels_last else to_last)(rank):
            return [first._replace(channels_last=not first.channels_last)]
        if kind == "MaxPool" and self._can_pool(node, first):
            name = self._editor.new_name(f"{node.name or kind}.quads")
            pool = _operators.max_pool(first.quads, Geometry.of(node), name=name)
            return [first._replace(quads=self._editor.insert(pool))]
        if kind == "Split" and self._is_along_channels(node, first, 0):
            widths = [self._channels(value, first) for value in node.outputs]
            if (quads := _in_whole_quads(widths)) and self._editor.opset >= 13:
                split = self._editor.add(kind, [first.quads, np.array(quads)], {"axis": 0}, outputs=len(quads))
                return [first._replace(quads=own, channels=n) for own, n in zip(split.outputs, widths, strict=True)]
        return []

    def _can_pool(self, node: ir.Node, twin: _Twin) -> bool:
        is_in_bytes = twin.steps or twin.dtype in EIGHT_BITS
        has_indices = any(value.uses() or value.is_graph_output() for value in node.outputs[1:])
        fits = math.prod(attribute(node, "kernel_shape", ())) <= MAX_QUAD_TAPS and not has_disputed_padding(node)
        return bool(is_in_bytes and fits and not has_indices and not twin.channels_last)

    def _follow_joint(self, node: ir.Node, first: _Twin) -> list[_Twin]:
        """For an element-wise node or a concatenation, which stays the runtime's."""
        inputs, result, is_concat = self._inputs[node], node.outputs[0], node.op_type.endswith("Concat")
        images = [value for value in inputs if value is not None and not is_constant(value)]
        widths = [self._channels(value, first) for value in images]
        if any(array.size != 1 for array in map(constant, inputs) if array is not None) or None in widths:
            return []
        if is_concat:
            takes_constants = len(images) != (len(inputs) // 3 if extension(node) else len(inputs))
            if takes_constants or not (self._is_along_channels(node, first, 1) and _in_whole_quads(widths)):
                return []
        elif any(self._shapes[value] != self._shapes[result] for value in images):
            return []
        # The runtime's own nodes must name their zero points, which change for signed tensors.
        if None in inputs if extension(node) else not is_concat and first.dtype != _FLOAT:
            return []
        twins = {value: self._twin_like(first, value, width) for value, width in zip(images, widths, strict=True)}
        if None in twins.values():
            return []
        grids = {twin.steps for twin in twins.values() if twin}
        steps = first.steps if node.op_type == "Concat" and len(grids) == 1 else None

        def spelled(value: ir.Value | None) -> Any:
            if twin := twins.get(value):
                return twin.quads if steps else self._floats(twin)
            array = constant(value)
            if array is not None and array.dtype == np.int8:
                array = array.view(np.uint8) ^ np.uint8(128)
            return None if array is None else np.asarray(array).reshape(())

        attributes = {**node.attributes, **({"axis": 0} if is_concat else {})}
        new = self._editor.add(node.op_type, list(map(spelled, inputs)), attributes)
        new.domain = node.domain
        channels = sum(filter(None, widths)) if is_concat else first.channels
        return [first._replace(quads=new.outputs[0], channels=channels, steps=steps)]

    def _twin_like(self, other: _Twin, value: ir.Value, channels: Any) -> _Twin | None:
        """A tensor that is in 8 bits, or could be, follows its partner into quads."""
        if twin := self._twins.get(value):
            return twin if (twin.channels_last, twin.dtype) == (other.channels_last, other.dtype) else None
        steps = self._grids.get(value)
        if other.dtype == _FLOAT and not steps:
            return None
        quads = self._bytes(Operand(value, steps or Quantized(1), bool(steps)), channels, other.channels_last)
        return other._replace(quads=quads, channels=channels, steps=steps)

    def _channels(self, value: ir.Value, like: _Twin) -> Any:
        """None unless that is a known number."""
        shape = self._shapes[value] or ()
        size = shape[-1 if like.channels_last else 1] if len(shape) > 1 else None
        return size if isinstance(size, int) and size > 0 else None

    def _is_along_channels(self, node: ir.Node, twin: _Twin, default: int) -> bool:
        rank = self._shapes.rank(node.outputs[0]) or 0
        return rank > 1 and attribute(node, "axis", default) % rank == (rank - 1 if twin.channels_last else 1)


def _in_whole_quads(widths: Sequence[Any]) -> list[int] | None:
    """How many quads each part of a tensor has, unless one ends within a quad that the next shares."""
    if None in widths or any(width % QUAD for width in widths[:-1]):
        return None
    return [-(-width // QUAD) for width in widths]


def _arrays(steps: Quantized) -> tuple[Any, Any]:
    return np.array(steps.scale, np.float32), np.array(steps.zero_point, np.uint8)
