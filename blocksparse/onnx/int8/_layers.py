"""Reads a quantised layer, with the nodes around it that our operator can stand for."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ...core import Quantized
from ...graph import Activation, Add, Affine, Convolution, Node
from ...lut import QuadBlocks
from .._layers import LeftAlone, name_of, window_of
from .._operators import Geometry
from .._reader import Reader
from .._values import PRODUCTS, attribute, constant, extension, operand, operator
from ._operators import QuadConvolution
from ._steps import (
    Integers,
    Steps,
    dequantised_constant,
    find_grids,
    integers_at,
    rounding_of,
    steps_at,
    widening_of,
    zero_padding,
)

_CLAMPS = ("relu", "relu6")  # rounding before one of these changes nothing, if the same rounding follows it


class Operand(NamedTuple):
    """A tensor in 8 bits, or one in float32 that lies on these steps."""

    value: ir.Value
    quantized: Quantized
    is_float: bool


@dataclass(frozen=True)
class Layer:
    name: str
    convolution: QuadConvolution
    source: Operand
    end: ir.Node  # the last node that it stands for
    channels_last: bool  # a product with a matrix
    dense_weights: int
    positions: int | None
    residual: Operand | None = None
    dtype: ir.DataType = ir.DataType.FLOAT  # of the result
    taken: dict[str, Any] = field(default_factory=dict)  # nodes, by their roles

    def then(self, end: ir.Node, role: str = "", **changes: Any) -> "Layer":
        taken = self.taken | {role: end} if role else self.taken
        return replace(self, convolution=replace(self.convolution, **changes), end=end, taken=taken)

    def rounded(self, end: ir.Node, steps: Steps) -> "Layer":
        return replace(self.then(end, result=steps.quantized), dtype=steps.dtype)


class LayerReader:
    def __init__(self, reader: Reader) -> None:
        self._graph, self._shapes = reader.graph, reader.shapes
        self.grids = find_grids(reader.model.graph)
        self._claimed: set[ir.Node] = set()

    def read(self, node: ir.Node) -> Layer:
        """Raises `LeftAlone` for one that our operator cannot stand for."""
        layer = self._with_padding(self._bare(node))
        while isinstance(after := self._next(layer), Affine) and (folded := self._with_affine(layer, after)):
            layer = folded
        layer = self._with_rounding(layer)
        layer = self._with_late_clamp(self._with_rest(layer))
        self._claimed.update(layer.taken.values())  # an add has two terms, and only one of them can take it in
        return layer

    def _bare(self, node: ir.Node) -> Layer:
        if node.op_type not in ("Conv", "QLinearConv", *PRODUCTS):
            raise LeftAlone(f"we have no int8 {node.op_type}")
        is_product, result = node.op_type in PRODUCTS, None
        output_axis = int(is_product and not attribute(node, "transB"))
        if node.op_type == "QLinearConv":
            if not ((steps := steps_at(node, 1)) and (result := steps_at(node, 6))):
                raise LeftAlone("its images do not have one constant scale")
            source, weights = Operand(node.inputs[0], steps.quantized, False), integers_at(node, 3, 0)
            bias = self._bias(operand(node, 8)) * np.float32(steps.quantized.scale) * weights.scales.ravel()
        else:
            if not (found := self._operand(node.inputs[0])):
                raise LeftAlone("its weights are quantised, but its input is not, with one scale in 8 bits")
            source, weights, bias = found, dequantised_constant(node.inputs[1]), self._bias(operand(node, 2))
        if weights.values.ndim < 2 or weights.scales.size != weights.scales.shape[output_axis]:
            raise LeftAlone("its weights do not have one scale for each output")
        try:
            values, scales, bias, geometry = (self._product if is_product else _convolution)(node, weights, bias)
            blocks = QuadBlocks.of(values, attribute(node, "group", 1))
            scales, bias = (np.broadcast_to(own, len(values)).astype(np.float64) for own in (scales, bias))
            window_of(geometry)
        except ValueError as problem:
            raise LeftAlone(f"it is malformed, or past a limit: {problem}") from problem
        if not np.isfinite([scales, bias]).all():
            raise LeftAlone("its scales or its bias are not finite")
        convolution = QuadConvolution(blocks, geometry, scales, bias, source.quantized)
        positions = self._shapes.positions(node.outputs[0], is_product)
        layer = Layer(name_of(node), convolution, source, node, is_product, values.size, positions)
        return layer.rounded(node, result) if result else layer

    def _bias(self, value: ir.Value | None) -> Any:
        if value is not None and operator(value.producer()) == "DequantizeLinear":
            return np.multiply(*dequantised_constant(value), dtype=np.float64)
        if (array := np.zeros(1) if value is None else constant(value)) is None:
            raise LeftAlone("its bias is not a constant")
        return array

    def _product(self, node: ir.Node, weights: Integers, bias: Any) -> tuple[Any, Any, Any, Geometry]:
        rank = self._shapes.rank(node.inputs[0]) or 0
        if weights.values.ndim != 2 or not 2 <= rank <= 5 or attribute(node, "transA") or bias.size > bias.shape[-1]:
            raise LeftAlone("it does not apply one matrix at each position")
        values, taps = weights.values if attribute(node, "transB") else weights.values.T, (1,) * max(rank - 2, 1)
        scales, bias = weights.scales.ravel() * attribute(node, "alpha", 1), bias.ravel() * attribute(node, "beta", 1)
        return values.reshape(*values.shape, *taps), scales, bias, Geometry(taps)

    def _operand(self, value: ir.Value) -> Operand | None:
        return Operand(value, self.grids[value], True) if value in self.grids else None

    def _with_padding(self, layer: Layer) -> Layer:
        geometry, (value, quantized, _) = layer.convolution.geometry, layer.source
        if layer.channels_last or geometry.auto_pad not in ("NOTSET", "VALID"):
            return layer
        for steps_of in (widening_of, rounding_of):
            if (steps := steps_of(value.producer())) and steps.quantized == quantized:
                value = value.producer().inputs[0]
        sides = zero_padding(pad := value.producer(), len(geometry.kernel_shape) + 2)
        if not sides or self.grids.get(pad.inputs[0]) != quantized:
            return layer
        pads = (np.array(window_of(geometry).padding) + sides).T.ravel().tolist()
        padded = layer.then(layer.end, geometry=replace(geometry, auto_pad="NOTSET", pads=pads))
        return replace(padded, source=Operand(pad.inputs[0], quantized, True), taken={"padding": pad})

    def _next(self, layer: Layer) -> Node | None:
        after = self._graph.sole_reader(layer.end.outputs[0])
        is_free = after is not None and not isinstance(after, Convolution) and after.origin[-1] not in self._claimed
        return after if is_free else None

    def _next_node(self, layer: Layer) -> ir.Node | None:
        """If it takes the layer's result as its first input, or is an add of the runtime's own."""
        after = self._next(layer)
        node = after.origin[-1] if after else None
        is_first = isinstance(node, ir.Node) and node.inputs[0] is layer.end.outputs[0]
        return node if is_first or (isinstance(node, ir.Node) and extension(node) == "QLinearAdd") else None

    def _with_affine(self, layer: Layer, affine: Affine) -> Layer | None:
        own = layer.convolution
        if own.result or affine.channels_last not in (None, layer.channels_last):
            return None
        changes = {"scale": own.scale * affine.gains, "bias": own.bias * affine.gains + affine.shifts}
        return layer.then(affine.origin[-1], "batch norm", **changes)

    def _with_rounding(self, layer: Layer) -> Layer:
        node = self._next_node(layer)
        return layer.rounded(node, steps) if not layer.convolution.result and (steps := rounding_of(node)) else layer

    def _widened(self, layer: Layer) -> Layer | None:
        """With its result in float32 again, though still rounded."""
        steps = widening_of(node := self._next_node(layer))
        if not steps or steps != (layer.convolution.result, layer.dtype):
            return None
        return replace(layer.then(node, result=None), dtype=ir.DataType.FLOAT)

    def _with_rest(self, layer: Layer) -> Layer:
        """The add, the activation and the last rounding, where there is one of the first two."""
        sums = layer.convolution.result
        if sums and (added := self._with_quantised_add(layer)):
            return added
        if not (longer := self._widened(layer) if sums else layer):
            return layer
        longer = longer.then(longer.end, sums=sums)
        if isinstance(add := self._next(longer), Add):
            (other,) = (value for value in add.inputs if value is not longer.end.outputs[0])
            if residual := self._operand(other):
                longer = replace(longer.then(add.origin[-1], "add", residual=residual.quantized), residual=residual)
        if isinstance(after := self._next(longer), Activation):
            longer = longer.then(after.origin[-1], "activation", activation=after.function, alpha=after.slope)
        if longer.taken.keys() == layer.taken.keys():
            return layer
        own = (longer := self._with_rounding(longer)).convolution
        is_redundant = own.sums == own.result and own.activation in _CLAMPS and not own.residual
        return longer.then(longer.end, sums=None) if is_redundant else longer

    def _with_quantised_add(self, layer: Layer) -> Layer | None:
        if not (node := self._next_node(layer)) or extension(node) != "QLinearAdd":
            return None
        place = 0 if node.inputs[0] is layer.end.outputs[0] else 3
        own, other, result = (steps_at(node, at, layer.dtype) for at in (place + 1, 4 - place, 6))
        shapes = [self._shapes[node.inputs[at]] for at in (0, 3)]
        if not (other and result and own == (layer.convolution.result, layer.dtype) and shapes[0] == shapes[1]):
            return None
        if shapes[0] is None or constant(node.inputs[3 - place]) is not None:
            return None
        added = layer.then(node, "add", sums=layer.convolution.result, residual=other.quantized).rounded(node, result)
        return replace(added, residual=Operand(node.inputs[3 - place], other.quantized, False))

    def _with_late_clamp(self, layer: Layer) -> Layer:
        """Quantisers that keep a ReLU put the same rounding on both its sides."""
        longer = self._widened(layer) if layer.convolution.result and "activation" not in layer.taken else None
        if longer and isinstance(after := self._next(longer), Activation) and after.function in _CLAMPS:
            longer = self._with_rounding(longer.then(after.origin[-1], "activation", activation=after.function))
            if longer.convolution.result == layer.convolution.result:
                return longer
        return layer


def _convolution(node: ir.Node, weights: Integers, bias: Any) -> tuple[Any, Any, Any, Geometry]:
    geometry = Geometry.of(node, weights.values.shape[2:])
    if not 1 <= weights.values.ndim - 2 <= 3 or geometry.kernel_shape != weights.values.shape[2:]:
        raise ValueError("its kernel_shape does not fit its weights, or has over 3 axes")
    return weights.values, weights.scales.ravel(), bias, geometry
