"""Spells a standard node for tensors whose axes are in another order."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ._editor import Editor, Order, inverse, order_of, to_first, to_last
from ._shapes import pads_of
from ._values import CONVOLUTIONS, ELEMENTWISE, attribute, constant, is_constant, operand, operator

Ranks = Callable[[ir.Value], int | None]


class Image(NamedTuple):
    """An input that is to be transposed."""

    value: ir.Value


class ByAxis(NamedTuple):
    """An input with a number for each axis, which is computed at run time."""

    value: ir.Value


class Move(NamedTuple):
    """The inputs of the new node, and its attributes that differ."""

    inputs: list[Any]
    attributes: dict[str, Any]
    passes_lost: float = 0.0  # as in `Opaque`, for the move to channels last


def plan_move(node: ir.Node, order: Order, ranks: Ranks, opset: int) -> Move | None:
    """None if the node cannot work in that order. `ranks` is asked of the inputs that might broadcast."""
    kind, places, rank = operator(node), inverse(order), len(order)
    if kind in ELEMENTWISE or kind == "Concat":
        count = 1 if kind == "Clip" else len(node.inputs)
        inputs = [_broadcasting(value, order, ranks) for value in node.inputs[:count]]
        if any(own is None for own in inputs):
            return None
        if kind == "Concat":
            return Move(inputs, {"axis": places[attribute(node, "axis")]}, 0.5)
        return Move([*inputs, *node.inputs[count:]], {})
    inputs = [Image(operand(node, 0)), *node.inputs[1:]]
    if kind == "Split":
        return Move(inputs, {"axis": places[attribute(node, "axis", 0)]}, 0.5)
    if kind in ("Softmax", "LogSoftmax") and opset >= 13 and attribute(node, "axis", -1) % rank == order[-1]:
        return Move(inputs, {"axis": -1})
    if kind == "Slice" and (axes := constant(operand(node, 3))) is not None:
        return Move([*inputs[:3], np.array(places, axes.dtype)[axes], *inputs[4:]], {}, 0.5)
    if kind == "Pad" and (pads := pads_of(node, rank)):
        return Move([inputs[0], np.array(pads, np.int64)[list(order)].T.ravel(), *inputs[2:3]], {})
    if kind in ("ReduceMean", "ReduceSum", "ReduceMax") and attribute(node, "keepdims", 1) and (along := axes_of(node)):
        moved = sorted(places[axis] for axis in along)
        return Move([inputs[0], np.array(moved)], {}, 1) if len(inputs) > 1 else Move(inputs, {"axes": moved}, 1)
    return _plan_resize(node, order) if kind == "Resize" else None


def write_move(editor: Editor, node: ir.Node, move: Move, order: Order) -> None:
    def spelled(own: Any) -> Any:
        if isinstance(own, ByAxis):
            return editor.apply("Gather", own.value, np.array(order))
        return editor.transposed(own.value, order) if isinstance(own, Image) else own

    editor.place = node
    inputs, attributes = list(map(spelled, move.inputs)), {**node.attributes, **move.attributes}
    new = editor.add(node.op_type, inputs, attributes, outputs=len(node.outputs), name=node.name)
    for old, value in zip(node.outputs, new.outputs, strict=True):
        editor.replace(old, value, order)


def axes_of(reduction: ir.Node) -> list[int] | None:
    axes = attribute(reduction, "axes", constant(operand(reduction, 1)))
    return None if axes is None else [int(axis) for axis in axes]


def join_across_transposes(model: ir.Model) -> None:
    """Undoes what exporters from channels-last frameworks do, who put two Transposes around each convolution.

    The element-wise nodes and the padding after it move in front of its second Transpose, where they form a chain.
    """
    editor = Editor(model)
    results = {node.outputs[0] for node in model.graph if operator(node) in (*CONVOLUTIONS, "BatchNormalization")}

    def rank_if_transposed(value: ir.Value) -> int | None:
        """Only if it is channels last, and exists channels first too."""
        orders = [(order_of(value.producer()), to_last), *((order_of(own), to_first) for own in value.consumers())]
        return next((len(order) for order, wanted in orders if order and order == wanted(len(order))), None)

    for node in list(model.graph):
        if operator(node) == "Transpose":
            editor.take_over(node)
        elif operator(node) in (*ELEMENTWISE, "Pad"):
            sources = (own.producer() for own in node.inputs[: 1 if node.op_type == "Pad" else None] if own)
            order = next((order_of(own) for own in sources if order_of(own) and own.inputs[0] in results), None)
            if not order or len(order) < 3 or order != to_last(len(order)):
                continue
            if move := plan_move(node, inverse(order), rank_if_transposed, editor.opset):
                write_move(editor, node, move, inverse(order))
                results.add(editor.transposed(node.outputs[0], inverse(order)))
    editor.remove_unused()


def _broadcasting(value: ir.Value | None, order: Order, ranks: Ranks) -> Any:
    if (array := constant(value)) is None:
        rank = None if value is None else ranks(value)
        return Image(value) if rank == len(order) else value if rank == 0 else None
    if array.ndim > len(order):
        return None
    whole = array.reshape((1,) * (len(order) - array.ndim) + array.shape)
    return value if array.size == 1 else np.ascontiguousarray(whole.transpose(order))


def _plan_resize(node: ir.Node, order: Order) -> Move | None:
    """ONNX Runtime interpolates channels-last images only in 2-D, and only if the channels stay as they are."""
    mode, scales, sizes = attribute(node, "mode", "nearest"), operand(node, 2), operand(node, 3)
    is_cropped = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    if is_cropped or attribute(node, "antialias") or not (mode == "nearest" or (mode, len(order)) == ("linear", 4)):
        return None
    axes = [axis % len(order) for axis in attribute(node, "axes", ())]
    if mode == "linear" and not (min(axes) > 1 if axes else _keeps_channels(node)):
        return None
    inputs: list[Any] = [Image(node.inputs[0]), *node.inputs[1:]]
    if axes:
        return Move(inputs, {"axes": [order.index(axis) for axis in axes]}, 2)
    for place, value in enumerate((scales, sizes), 2):
        if (array := constant(value)) is not None:
            inputs[place] = array[list(order)] if array.size else value
        elif value is not None:
            if place == 2 and sizes is not None and not is_constant(sizes):
                return None  # one of the two is empty, and only a run tells which
            inputs[place] = ByAxis(value)
    return Move(inputs, {}, 2)


def _keeps_channels(resize: ir.Node) -> bool:
    """In channels-first images the runtime can also interpolate the channels, if it leaves the width."""
    if (scales := constant(operand(resize, 2))) is not None and scales.size:
        return bool((scales[:2] == 1).all())
    shapes = resize.inputs[0].shape, resize.outputs[0].shape
    return all(shape is not None and len(shape) == 4 for shape in shapes) and shapes[0][1] == shapes[1][1]
