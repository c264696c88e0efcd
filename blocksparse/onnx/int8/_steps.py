"""What the 8-bit tensors of a model stand for."""

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ...core import Quantized
from .._layers import LeftAlone
from .._shapes import pads_of
from .._values import attribute, constant, operand, operator, scalar

EIGHT_BITS = (ir.DataType.UINT8, ir.DataType.INT8)
QUANTISED_ELEMENTWISE = ("QLinearAdd", "QLinearMul", "QLinearSigmoid", "QLinearLeakyRelu")  # the runtime's own
# Each element of their results is one of their first input's.
_SELECTING = ("MaxPool", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Split", "Identity")


class Steps(NamedTuple):
    """Of a whole tensor. The zero point of a signed one is 128 more than the model's, as its quads are."""

    quantized: Quantized
    dtype: ir.DataType


def steps_at(node: ir.Node, place: int, dtype: ir.DataType | None = None) -> Steps | None:
    """From a node's inputs: a scale at that place, and then a zero point. `dtype` serves if that is left out."""
    scale, zero_point = constant(operand(node, place)), constant(operand(node, place + 1))
    if operand(node, place + 1) is not None:
        if zero_point is None or zero_point.size != 1:
            return None
        dtype = ir.DataType.from_numpy(zero_point.dtype)
    if scale is None or scale.size != 1 or scale.dtype != np.float32 or dtype not in EIGHT_BITS:
        return None
    if not np.finfo(np.float32).tiny <= scale.item() < np.inf:
        return None
    unsigned = (0 if zero_point is None else zero_point.item()) + 128 * (dtype == ir.DataType.INT8)
    return Steps(Quantized(scale.item(), unsigned), dtype)


def rounding_of(node: ir.Node | None) -> Steps | None:
    """Of a `QuantizeLinear`."""
    if operator(node) != "QuantizeLinear" or attribute(node, "precision", 0) not in (0, ir.DataType.FLOAT):
        return None
    return steps_at(node, 1, ir.DataType(attribute(node, "output_dtype", 0) or ir.DataType.UINT8))


def widening_of(node: ir.Node | None) -> Steps | None:
    """Of a `DequantizeLinear`."""
    if node is None or operator(node) != "DequantizeLinear" or not _gives_float32(node):
        return None
    rounding = rounding_of(node.inputs[0].producer())
    return steps_at(node, 1, rounding.dtype if rounding else node.inputs[0].dtype)


def find_grids(graph: ir.Graph) -> dict[ir.Value, Quantized]:
    """The float tensors whose values all lie on the steps of an 8-bit one, so that rounding them loses nothing."""
    grids: dict[ir.Value, Quantized] = {}
    for node in graph:
        kind, grid = operator(node), grids.get(operand(node, 0))
        if steps := widening_of(node):
            grids[node.outputs[0]] = steps.quantized
        elif grid and (
            kind in _SELECTING
            or (kind == "Concat" and all(grids.get(value) == grid for value in node.inputs))
            or (kind == "Resize" and _only_repeats(node))
            or (kind == "Pad" and (not operand(node, 2) or scalar(node.inputs[2]) == 0))
        ):
            grids |= dict.fromkeys(node.outputs[: None if kind == "Split" else 1], grid)
    return grids


def zero_padding(node: ir.Node | None, rank: int) -> list[tuple[int, int]] | None:
    """The sides of each image axis, for a `Pad` that adds only zeros, and only there."""
    if node is None or operator(node) != "Pad" or attribute(node, "mode", "constant") != "constant":
        return None
    pads = pads_of(node, rank) if not operand(node, 2) or scalar(node.inputs[2]) == 0 else None
    return pads[2:] if pads and not np.any(pads[:2]) and np.min(pads) >= 0 else None


def _gives_float32(widening: ir.Node) -> bool:
    return attribute(widening, "output_dtype", 0) in (0, ir.DataType.FLOAT)


def _only_repeats(resize: ir.Node) -> bool:
    is_cropped = attribute(resize, "coordinate_transformation_mode") == "tf_crop_and_resize"
    return attribute(resize, "mode", "nearest") == "nearest" and not is_cropped


class Integers(NamedTuple):
    """A constant that stands for `scales * values`. The scales broadcast."""

    values: NDArray[np.int64] | NDArray[np.int16]
    scales: NDArray[np.float32]


def integers_at(node: ir.Node, place: int, axis: int) -> Integers:
    """From a node's inputs: the integers at that place, their scale, and any zero point."""
    source = operand(node, place)
    maker = None if source is None else source.producer()
    values = _rounded(maker) if operator(maker) == "QuantizeLinear" else _required(source)
    scales, zero_points = _along(node, place + 1, axis, values)
    if values.dtype not in (np.int8, np.uint8, np.int32) or scales.dtype != np.float32:
        raise LeftAlone(f"it has {values.dtype} weights with {scales.dtype} scales")
    wide = np.int64 if values.dtype == np.int32 else np.int16
    return Integers(values.astype(wide) - zero_points.astype(wide), scales)


def dequantised_constant(value: ir.Value) -> Integers:
    """Of the result of a `DequantizeLinear`."""
    node = value.producer()
    if not _gives_float32(node):
        raise LeftAlone("it is not in float32")
    return integers_at(node, 0, attribute(node, "axis", 1))


def _rounded(node: ir.Node) -> NDArray[Any]:
    """Exports of quantisation-aware training keep the weights in float32, in front of a `QuantizeLinear`."""
    floats = _required(node.inputs[0])
    scales, zero_points = _along(node, 1, attribute(node, "axis", 1), floats)
    dtype = zero_points.dtype if operand(node, 2) else ir.DataType(attribute(node, "output_dtype", 0) or 2).numpy()
    if dtype not in (np.int8, np.uint8):
        raise LeftAlone(f"it has {dtype} weights")
    with np.errstate(all="ignore"):
        steps = np.rint(floats / scales) + zero_points
    if np.isnan(steps).any():
        raise LeftAlone("its weights are not finite")
    return np.asarray(steps.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype))


def _along(node: ir.Node, place: int, axis: int, values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The scales at that place and the zero points after it, shaped to broadcast."""
    scales = _required(operand(node, place))
    zero_points = _required(given) if (given := operand(node, place + 1)) else np.zeros(1, np.uint8)
    shape = [1] * values.ndim
    if max(scales.size, zero_points.size) > 1:
        fits = -values.ndim <= axis < values.ndim and {scales.size, zero_points.size} <= {1, values.shape[axis]}
        if attribute(node, "block_size") or not fits:
            raise LeftAlone("its weights have a scale for each block of inputs, not for each output")
        shape[axis] = -1
    return scales.reshape(shape), zero_points.reshape(shape)


def _required(value: ir.Value | None) -> NDArray[Any]:
    if (array := constant(value)) is None:
        raise LeftAlone("its weights, or their scales, are not constants")
    return array
