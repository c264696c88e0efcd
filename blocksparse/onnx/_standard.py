"""Writes a pruned or rounded graph into a copy of its model, in standard operators."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ..graph import Convolution, Graph, Kernel, Tensor
from ..pruning._rounding import Range, RoundedKernel, Rounding, range_of
from ._editor import Editor
from ._operators import Geometry
from ._values import PRODUCTS, is_constant, operator

_KEEP_ROUNDING = ("MaxPool", "Concat")  # to round their inputs is to round their results
_LARGEST_BIAS = 2**30  # in steps, which leaves room for the sums in 32 bits


@dataclass(eq=False)
class Source:
    """A layer's origin, with what it has taken in.

    Attributes:
        kernel: The one that computes what the model's own nodes do.
        offsets: What calibration adds to the `bias`.
    """

    node: ir.Node
    geometry: Geometry
    kernel: Kernel
    bias: NDArray[Any]
    offsets: NDArray[Any] | float = 0

    @property
    def is_product(self) -> bool:
        return self.node.op_type in PRODUCTS

    def attributes(self) -> dict[str, Any]:
        return {} if self.is_product else {**self.geometry.attributes(), "group": self.kernel.groups}

    def operand(self, weights: NDArray[Any]) -> NDArray[Any]:
        """From ([tap][input of a group], outputs) to the operator's own layout."""
        if self.is_product:
            return np.ascontiguousarray(weights)
        by_tap = weights.reshape(self.kernel.taps, -1, weights.shape[1])
        if self.node.op_type == "Conv":
            arranged = by_tap.T
        else:
            by_group = by_tap.reshape(*by_tap.shape[:2], self.kernel.groups, -1).transpose(2, 1, 3, 0)
            arranged = by_group.reshape(-1, *by_group.shape[2:])
        return np.ascontiguousarray(arranged.reshape(*arranged.shape[:2], *self.geometry.kernel_shape))


def write_standard(model: ir.Model, graph: Graph) -> ir.Model:
    """`graph` was read from the model. A layer's kernel must have its zeros already."""
    copy = model.clone()
    editor, by_name = Editor(copy), ir.convenience.create_value_mapping(copy.graph, include_subgraphs=False)
    editor.place = next(iter(copy.graph))  # the nodes are sorted in the end
    values: dict[Tensor, ir.Value] = {}
    twins = dict(zip(model.graph, copy.graph, strict=True))

    def value_of(key: Tensor) -> ir.Value:
        return editor.current(values[key] if key in values else by_name[key.name])

    for node in graph.nodes:
        if isinstance(node, Rounding):
            value = value_of(node.inputs[0])
            values[node.outputs[0]] = _rounded(editor, value, node.range) if node.range else value
        elif isinstance(node, Convolution) and node.kernel not in (None, node.origin.kernel):
            result = _layer(editor, node, value_of(node.inputs[0]), range_of(graph, node))
            editor.replace(value_of(node.outputs[0]), result)
        else:
            changed = {value_of(key[0]): values[key] for key in node.inputs if key in values}
            for reader in map(twins.__getitem__, [node.origin.node] if isinstance(node, Convolution) else node.origin):
                for place, value in enumerate(reader.inputs):
                    reader.replace_input_with(place, editor.current(changed.get(value, value)))
    copy.graph.sort()
    editor.remove_unused()
    editor.place = next(iter(copy.graph))
    for node in graph.nodes:
        if isinstance(node, Rounding) and node.range:
            _round_earlier(editor, value_of(node.inputs[0]), node.range)
    copy.graph.sort()
    copy.ir_version = max(copy.ir_version, 4)  # before it, each initializer had to be an input too
    return copy


def _rounded(editor: Editor, value: ir.Value, bounds: Range) -> ir.Value:
    parameters = np.array(bounds.scale, np.float32), np.array(bounds.zero_point, np.uint8)
    whole = editor.add("QuantizeLinear", [value, *parameters])
    return editor.apply("DequantizeLinear", whole.outputs[0], *whole.inputs[1:])


def _round_earlier(editor: Editor, value: ir.Value, bounds: Range) -> None:
    """Where that changes nothing, so that the layers before a pool or a join can give bytes."""
    node = value.producer()
    if (
        operator(node) not in _KEEP_ROUNDING
        or len(node.outputs) > 1
        or len(value.uses()) > 1
        or value.is_graph_output()
    ):
        return
    for place, source in enumerate(node.inputs):
        if not is_constant(source) and operator(source.producer()) != "DequantizeLinear":
            _round_earlier(editor, source, bounds)
            node.replace_input_with(place, _rounded(editor, source, bounds))


def _layer(editor: Editor, own: Convolution, images: ir.Value, bounds: Range | None) -> ir.Value:
    source, kernel, kind = own.origin, own.kernel, own.origin.node.op_type
    assert kernel is not None
    weights: Any = kernel.matrix().astype(np.float32)
    bias: Any = (source.bias + source.offsets).astype(np.float32)
    has_bias = bias.any()
    if isinstance(kernel, RoundedKernel) and bounds:
        # An output with next to no weights gets steps in which its bias can be counted.
        least = np.maximum(np.abs(bias) / _LARGEST_BIAS, 1e-30) / bounds.scale
        steps = np.where(weights.any(axis=0), np.maximum(kernel.steps, least), 64 * least).astype(np.float32)
        whole = source.operand(np.rint(weights / steps).astype(np.int8))
        zeros, axis = np.zeros(len(steps), np.int8), int(source.is_product)
        weights = editor.apply("DequantizeLinear", whole, steps, zeros, axis=axis)
        if has_bias and kind != "MatMul":
            steps = steps * bounds.scale
            bias = editor.apply("DequantizeLinear", np.rint(bias / steps).astype(np.int32), steps, axis=0)
    else:
        weights = source.operand(weights)
    inputs = [images, weights, *[bias] * bool(has_bias and kind != "MatMul")]
    result = editor.add(kind, inputs, source.attributes(), name=own.name).outputs[0]
    return editor.apply("Add", result, bias) if has_bias and kind == "MatMul" else result
