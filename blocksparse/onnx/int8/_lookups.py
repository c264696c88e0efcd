"""Finds the 8-bit tensors that are a function of one other, element by element, and so a table of 256 bytes.

Quantisers round between the pieces of an activation such as SiLU, which no fused activation could reproduce.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import onnxruntime
from numpy.typing import NDArray

from .._values import ELEMENTWISE, constant, extension, is_constant, operator
from ._steps import EIGHT_BITS, QUANTISED_ELEMENTWISE, rounding_of, steps_at, widening_of

_ROUNDING = frozenset({"QuantizeLinear", "DequantizeLinear"})
_PIECES = ELEMENTWISE | _ROUNDING
_MOST_PIECES = 32


class Lookup(NamedTuple):
    source: ir.Value
    dtype: ir.DataType
    table: NDArray[np.uint8]  # from the source's quads to the result's
    passes: int  # over the tensor, that the runtime makes for it


class _Function(NamedTuple):
    source: ir.Value
    source_dtype: ir.DataType
    dtype: ir.DataType
    pieces: tuple[ir.Node, ...]  # each after those that it reads, with those that dequantise constants

    def table(self, opsets: dict[str, int]) -> NDArray[np.uint8]:
        """As the runtime computes the pieces one by one."""
        values = {self.source: ir.val("source", self.source_dtype, [256])}
        nodes, constants = list[ir.Node](), list[ir.Value]()
        for node in self.pieces:
            for value in (own for own in node.inputs if own is not None and own not in values):
                scalar = ir.tensor(np.asarray(constant(value)).reshape(()))
                constants.append(values.setdefault(value, ir.val(f"constant{len(constants)}", const_value=scalar)))
            inputs = [values.get(value) for value in node.inputs]
            nodes.append(ir.node(node.op_type, inputs, dict(node.attributes), domain=node.domain))
            values[node.outputs[0]] = nodes[-1].outputs[0]
        nodes[-1].outputs[0].dtype = self.dtype
        ends = [values[self.source]], nodes[-1].outputs
        graph = ir.Graph(*ends, nodes=nodes, initializers=constants, opset_imports=opsets, name="lookup")
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        model = ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString()
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        (results,) = session.run(None, {"source": _flipped(np.arange(256, dtype=np.uint8), self.source_dtype)})
        return np.asarray(_flipped(results, self.dtype).view(np.uint8))


def _flipped(values: NDArray[Any], dtype: ir.DataType) -> NDArray[Any]:
    """Between quads and the model's own values."""
    return (values.view(np.uint8) ^ np.uint8(128)).view(np.int8) if dtype == ir.DataType.INT8 else values


def find_lookups(graph: ir.Graph, starts: Collection[ir.Value]) -> dict[ir.Value, Lookup]:
    """None reaches back past the `starts`, which our layers will give."""
    found: dict[ir.Value, _Function] = {}
    numbers: dict[ir.Value, ir.Node] = {}  # constants of one element that are dequantised
    for node in graph:
        is_piece = operator(node) in _PIECES or extension(node) in QUANTISED_ELEMENTWISE
        if not is_piece or node.outputs[0] in starts:
            continue
        given = [value for value in node.inputs if value is not None]
        if any(array.size != 1 or array.ndim > 1 for array in map(constant, given) if array is not None):
            continue
        images = [value for value in given if not is_constant(value) and value not in numbers]
        if not images:
            numbers |= {node.outputs[0]: node} if widening_of(node) and all(map(is_constant, given)) else {}
            continue
        # The runtime's own nodes take and give the same type.
        own = steps_at(node, 1) if extension(node) else widening_of(node)
        parts = [found.get(value) or (own and _Function(value, own.dtype, own.dtype, ())) for value in images]
        if (first := parts[0]) and all(part and part.source is first.source for part in parts):
            before = [
                *(numbers[value] for value in given if value in numbers),
                *(n for p in parts if p for n in p.pieces),
            ]
            result = own if extension(node) else rounding_of(node)
            if len(pieces := (*dict.fromkeys(before), node)) <= _MOST_PIECES:
                dtype = result.dtype if result else ir.DataType.FLOAT
                found[node.outputs[0]] = first._replace(dtype=dtype, pieces=pieces)
    opsets = {domain: graph.opset_imports[domain] for domain in ("", "com.microsoft") if domain in graph.opset_imports}
    return {
        value: Lookup(
            own.source, own.dtype, own.table(opsets), sum(piece.op_type not in _ROUNDING for piece in own.pieces)
        )
        for value, own in found.items()
        if own.dtype in EIGHT_BITS
    }
