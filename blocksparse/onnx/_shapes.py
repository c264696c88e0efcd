"""What is known of each tensor's shape, where some sizes are dynamic.

A residual may be fused only if it can never broadcast. ONNX's inference gives each convolution's result new unknown
sizes, so it cannot tell that. Here a dynamic size is a formula, and equal formulas are equal sizes.
"""

import itertools
import math
from collections.abc import Hashable, Sequence
from functools import cached_property, reduce
from typing import NamedTuple

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from ._values import CONVOLUTIONS, ELEMENTWISE, attribute, constant, extension, has_disputed_padding, operand, operator

# What a dynamic size is taken to be for an estimate of time, by the tensor's rank. A dynamic batch is taken to be 1.
_TYPICAL_LENGTHS = {2: 128, 3: 256, 4: 224}
_TYPICAL_LENGTH = 32
_KEEPING_SHAPE = (
    *("BatchNormalization", "InstanceNormalization", "LayerNormalization", "QuantizeLinear", "DequantizeLinear"),
    *("QLinearSigmoid", "QLinearLeakyRelu"),
)


class Length(NamedTuple):
    """`(unknown + offset) // divisor`."""

    unknown: Hashable
    offset: int = 0
    divisor: int = 1


class _Stretched(NamedTuple):
    """An unknown that is a multiple of another size. A `frozenset` of sizes is one that is their largest."""

    size: Length
    factor: int


Size = int | Length
Shape = tuple[Size, ...]


def typical_shape(shape: Sequence[object]) -> list[int]:
    """With a guess for each size that is not a number."""
    guesses = [1] + [_TYPICAL_LENGTHS.get(len(shape), _TYPICAL_LENGTH)] * len(shape)
    return [size if isinstance(size, int) and size >= 0 else guess for size, guess in zip(shape, guesses, strict=False)]


class Shapes:
    """Of the values of a model's main graph. It also adds ONNX's own inference to the model."""

    def __init__(self, model: ir.Model) -> None:
        ShapeInferencePass(check_type=False, strict_mode=False)(model)
        _forget_sizes_in_sequences(model.graph)
        self._model = model
        self._named: dict[str, Size] = {}
        self._shapes: dict[ir.Value, Shape | None] = {value: self._declared(value) for value in model.graph.inputs}
        for node in model.graph:
            for value in node.outputs:
                derived = self._derived(node) if value is node.outputs[0] else None
                self._shapes[value] = self._declared(value, derived)

    def __getitem__(self, value: ir.Value | None) -> Shape | None:
        """None if even the rank is unknown."""
        if value is None or value in self._shapes:
            return self._shapes.get(value)
        return None if value.const_value is None else tuple(value.const_value.shape)

    def rank(self, value: ir.Value | None) -> int | None:
        return None if (shape := self[value]) is None else len(shape)

    def positions(self, value: ir.Value, channels_last: bool) -> int | None:
        """In one sample, if its size is fixed."""
        shape = self[value]
        sizes = [None] if shape is None else shape[1:-1] if channels_last else shape[2:]
        return math.prod(sizes) if all(isinstance(size, int) for size in sizes) else None  # type: ignore[arg-type]

    def name_sizes(self) -> None:
        """Gives equal dynamic sizes one name in the model, so that the runtime can reuse a tensor's memory."""
        for value, shape in self._shapes.items():
            if shape is not None and isinstance(value.type, ir.TensorType) and not value.is_graph_input():
                value.shape = self.named(shape)

    def named(self, shape: Shape) -> ir.Shape:
        for size in shape:
            if not isinstance(size, int) and size not in self._names:
                fresh = (f"blocksparse_size_{number}" for number in itertools.count(len(self._named)))
                self._names[size] = next(name for name in fresh if name not in self._named)
                self._named[self._names[size]] = size
        return ir.Shape([size if isinstance(size, int) else self._names[size] for size in shape])

    @cached_property
    def _names(self) -> dict[Size, str]:
        return {size: name for name, size in reversed(self._named.items())}

    def typical_size(self, value: ir.Value) -> int:
        """Its elements in a typical call."""
        shape, sample = self[value] or (), self._sample.get(value.name, ())
        sizes = typical_shape(shape)
        for axis, size in enumerate(shape):
            if len(sample) == len(shape) and isinstance(sample[axis], int):
                sizes[axis] = sample[axis]
            elif isinstance(size, Length) and axis:
                sizes[axis] = _guess(size, sizes[axis])
        return math.prod(max(size, 1) for size in sizes)

    @cached_property
    def _sample(self) -> dict[str, ir.Shape]:
        """By name, as inferred for inputs of typical shapes."""
        from onnxscript import optimizer

        if all(value.shape is None or value.shape.is_static() for value in self._model.graph.inputs):
            return {}
        model = self._model.clone()
        for value in model.graph.inputs:
            value.shape = None if value.shape is None else ir.Shape(typical_shape(value.shape))
        values = {value.name: value for node in model.graph for value in node.outputs}
        for value in values.values():
            value.shape = None
        try:
            optimizer.fold_constants(model, onnx_shape_inference=True)
        except (RuntimeError, ValueError, ir.passes.PassError):  # the model does not take such inputs
            return {}
        return {name: value.shape for name, value in values.items() if value.shape is not None}

    def _declared(self, value: ir.Value, derived: Shape | None = None) -> Shape | None:
        """A name that ONNX's inference hands on from this value then stands for the derived size."""
        if value.shape is None or (derived is not None and len(derived) != len(value.shape)):
            return derived
        sizes: list[Size] = []
        for axis, size in enumerate(value.shape):
            own = Length((value, axis)) if derived is None else derived[axis]
            if isinstance(size, int):
                sizes.append(size if size >= 0 and derived is None else own)
            else:
                named = self._named.setdefault(size.value, own) if size.value not in (None, "", "?", "None") else own
                sizes.append(named if derived is None else own)
        return tuple(sizes)

    def _derived(self, node: ir.Node) -> Shape | None:
        kind, shape = operator(node), self[operand(node, 0)]
        if kind in ELEMENTWISE or extension(node) in ("QLinearAdd", "QLinearMul"):
            shapes = [self[value] for value in node.inputs[:4:3] if value] if extension(node) else None
            shapes = shapes or [self[value] for value in node.inputs if value is not None]
            return None if None in shapes else reduce(_broadcast, [own or () for own in shapes] or [()])
        if extension(node) == "QLinearConcat":
            return _joined([self[value] for value in node.inputs[2::3]], attribute(node, "axis"))
        weights = self[operand(node, 3 if kind == "QLinearConv" else 1)]
        if kind in (*CONVOLUTIONS, "QLinearConv") and weights and len(weights) > 2:
            filter_size = [size for size in weights[2:] if isinstance(size, int)]
            if len(filter_size) + 2 != len(weights) or not isinstance(weights[1], int):
                return None
            shape = shape or tuple(Length((node.inputs[0], axis)) for axis in range(len(weights)))
            channels = weights[1] * attribute(node, "group", 1) if kind == "ConvTranspose" else weights[0]
            return _under_window(node, shape, channels, filter_size)
        if shape is None:
            return None
        if kind in ("MaxPool", "AveragePool") and len(shape) > 2 and not attribute(node, "ceil_mode"):
            filter_size = [] if has_disputed_padding(node) else attribute(node, "kernel_shape", [])
            return _under_window(node, shape, shape[1], filter_size)
        if kind == "Pad" and (pads := pads_of(node, len(shape))):
            return tuple(_shifted(size, sum(sides)) for size, sides in zip(shape, pads, strict=True))
        if kind == "Transpose" and sorted(order := attribute(node, "perm", ())) == list(range(len(shape))):
            return tuple(shape[axis] for axis in order)
        return shape if (kind or extension(node)) in _KEEPING_SHAPE else None


def _forget_sizes_in_sequences(graph: ir.Graph) -> None:
    """The tensors in a sequence may differ in size, but ONNX's inference gives all of them the same names."""
    values = [value for node in graph for value in node.outputs if value.shape is not None]
    sequences = (own for own in (*graph.inputs, *values) if isinstance(own.type, ir.SequenceType | ir.OptionalType))
    if vague := {size for own in sequences for size in own.shape or () if not isinstance(size, int)}:
        for value in values:
            value.shape = ir.Shape([None if size in vague else size for size in value.shape])


def pads_of(node: ir.Node, rank: int) -> list[tuple[int, int]] | None:
    """Before and after each axis, for a `Pad` node that gives them as constants."""
    pads, axes = constant(operand(node, 1)), range(rank) if operand(node, 3) is None else constant(operand(node, 3))
    if pads is None or axes is None or pads.size != 2 * len(axes):
        return None
    sides = {axis % rank: (int(pads[place]), int(pads[place + len(axes)])) for place, axis in enumerate(axes)}
    return [sides.get(axis, (0, 0)) for axis in range(rank)]


def _under_window(node: ir.Node, shape: Shape, channels: Size, filter_size: Sequence[int]) -> Shape | None:
    rank, mode = len(filter_size), attribute(node, "auto_pad", "NOTSET")
    strides, dilations = (attribute(node, name) or (1,) * rank for name in ("strides", "dilations"))
    pads = (mode == "NOTSET" and attribute(node, "pads")) or (0,) * 2 * rank
    if {len(shape) - 2, len(strides), len(dilations), len(pads) / 2} != {rank} or min(strides) < 1:
        return None
    sizes: list[Size] = []
    for axis, (size, stride) in enumerate(zip(shape[2:], strides, strict=True)):
        lost = (filter_size[axis] - 1) * dilations[axis] - pads[axis] - pads[axis + rank]
        if node.op_type != "ConvTranspose":
            sizes.append(_shifted(size, stride - 1 - (0 if mode.startswith("SAME") else lost), stride))
        elif mode.startswith("SAME") or "output_shape" in node.attributes:
            return None
        else:
            gained = lost + 1 - stride + (attribute(node, "output_padding") or (0,) * rank)[axis]
            stretched = (
                size * stride if isinstance(size, int) else Length(_Stretched(size, stride)) if stride > 1 else size
            )
            sizes.append(_shifted(stretched, gained))
    return shape[0], channels, *sizes


def _joined(shapes: Sequence[Shape | None], axis: int) -> Shape | None:
    lengths = [shape[axis] if shape and -len(shape) <= axis < len(shape) else None for shape in shapes]
    if not (shapes and shapes[0] and all(isinstance(length, int) for length in lengths)):
        return None
    sizes = list(shapes[0])
    sizes[axis] = sum(lengths)  # type: ignore[arg-type]
    return tuple(sizes)


def _guess(size: Length, typical: int) -> int:
    if isinstance(size.unknown, _Stretched):
        typical = _guess(size.unknown.size, typical) * size.unknown.factor
    return (typical + size.offset) // size.divisor


def _shifted(size: Size, offset: int, divisor: int = 1) -> Size:
    """`(size + offset) // divisor`."""
    if isinstance(size, int):
        return (size + offset) // divisor
    return Length(size.unknown, size.offset + offset * size.divisor, size.divisor * divisor)


def _broadcast(first: Shape, second: Shape) -> Shape:
    def larger(one: Size, other: Size) -> Size:
        if one == other or 1 in (one, other):
            return one if other == 1 else other
        if isinstance(one, int) or isinstance(other, int):
            return one if isinstance(one, int) else other
        return Length(parts(one) | parts(other))

    def parts(size: Length) -> frozenset[Hashable]:
        is_larger = isinstance(size.unknown, frozenset) and size == Length(size.unknown)
        return size.unknown if is_larger else frozenset([size])  # type: ignore[return-value]

    rank = max(len(first), len(second))
    return tuple(map(larger, *((1,) * (rank - len(shape)) + shape for shape in (first, second))))
