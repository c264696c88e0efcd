"""Reads a convolution, or a product with a constant matrix, as the graph's `Convolution`."""

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ..graph import ROLES, Convolution, Kernel
from ..lut import Window
from ._operators import Geometry
from ._shapes import Shapes
from ._values import CONVOLUTIONS, PRODUCTS, attribute, constant, is_constant, operand, operator

QUANTISED = "it is quantised"  # the reason of the layers that `int8.convert` then looks at
_IN_INTEGERS = ("QLinearConv", "ConvInteger")
_MOST_RANK = 3  # of an image, without its batch and its channels


class Layer(NamedTuple):
    """A convolution's origin."""

    node: ir.Node
    geometry: Geometry
    bias: NDArray[Any] | None


class LeftAlone(Exception):
    """With the reason, as the report gives it."""


def is_layer(node: ir.Node) -> bool:
    """Whether the report lists it. A product of two activations, as in attention, is no layer."""
    if operator(node) in PRODUCTS and (weights := operand(node, 1)) is not None:
        return is_constant(weights) or weights.is_initializer() or _is_dequantised(weights)
    return operator(node) in (*CONVOLUTIONS, *_IN_INTEGERS)


def is_quantised(layer: ir.Node) -> bool:
    return layer.op_type in _IN_INTEGERS or _is_dequantised(operand(layer, 1))


def name_of(node: ir.Node) -> str:
    """A node need not have one, but its result does."""
    return str(node.name or node.outputs[0].name)


def read_layer(node: ir.Node, shapes: Shapes) -> Convolution:
    """Raises `LeftAlone` for one that our operator cannot stand for."""
    if is_quantised(node):
        raise LeftAlone(QUANTISED)
    weights, bias = _constant(node, 1, "weights are"), _constant(node, 2, "bias is")
    if weights is None or not weights.size:
        raise LeftAlone("it has no weights")
    if weights.dtype != np.float32:
        raise LeftAlone(f"it is in {weights.dtype}, not float32")
    is_product, is_transposed = node.op_type in PRODUCTS, node.op_type == "ConvTranspose"
    try:
        kernel, geometry, bias = (_product if is_product else _convolution)(node, weights, bias, shapes)
        window = window_of(geometry)
    except ValueError as problem:
        raise LeftAlone(f"it is malformed, or past a limit: {problem}") from problem
    has_plain_padding = not (is_product or is_transposed) and geometry.auto_pad in ("NOTSET", "VALID")
    positions = shapes.positions(node.inputs[0] if is_transposed else node.outputs[0], is_product)
    return Convolution(
        origin=Layer(node, geometry, bias),
        name=name_of(node),
        inputs=node.inputs[:1],
        outputs=tuple(node.outputs),
        window=window,
        channel_map=kernel.own_map(),
        kernel=kernel,
        weights=weights.size,
        positions=positions,
        channels_last=is_product,
        has_bias=bias is not None,
        is_transposed=is_transposed,
        is_plain=kernel.groups == 1 and not is_transposed,
        room=ROLES if has_plain_padding else ROLES[1:],
    )


def _is_dequantised(value: ir.Value | None) -> bool:
    return value is not None and (node := value.producer()) is not None and node.op_type == "DequantizeLinear"


def _constant(node: ir.Node, place: int, subject: str) -> NDArray[Any] | None:
    value = operand(node, place)
    if value is not None and not is_constant(value):
        raise LeftAlone(
            f"its {subject} {'an input of the model' if value.is_graph_input() else 'computed at run time'}"
        )
    return constant(value)


def _convolution(node: ir.Node, weights: NDArray[Any], bias: Any, shapes: Shapes) -> tuple[Kernel, Geometry, Any]:
    if not 1 <= weights.ndim - 2 <= _MOST_RANK:
        raise LeftAlone(f"its images have {weights.ndim - 2} dimensions")
    geometry, groups = Geometry.of(node, weights.shape[2:]), attribute(node, "group", 1)
    by_tap = weights.reshape(*weights.shape[:2], -1)
    if node.op_type == "Conv":
        kernel = Kernel(by_tap.T, groups)
    else:
        by_group = by_tap.reshape(groups, -1, *by_tap.shape[1:])  # (group, input, output, tap)
        kernel = Kernel(by_group.transpose(3, 1, 0, 2).reshape(by_tap.shape[2], by_group.shape[1], -1), groups)
    if geometry.kernel_shape != weights.shape[2:] or (bias is not None and bias.shape != kernel.channels[1:]):
        raise ValueError("its kernel_shape or its bias does not fit its weights")
    return kernel, geometry, bias


def _product(node: ir.Node, weights: NDArray[Any], bias: Any, shapes: Shapes) -> tuple[Kernel, Geometry, Any]:
    """As a 1×1 convolution. A matrix of rows is a batch of sequences of one position."""
    rank = shapes.rank(node.inputs[0])
    if rank is None:
        raise LeftAlone("the rank of its input is unknown")
    if weights.ndim != 2 or not 2 <= rank <= _MOST_RANK + 2 or attribute(node, "transA"):
        raise LeftAlone("it does not apply one matrix at each position")
    if attribute(node, "transB"):
        weights = weights.T
    if (alpha := attribute(node, "alpha", 1)) != 1:
        weights = weights * np.float32(alpha)
    if bias is not None:
        if bias.ndim == 2 and len(bias) != 1:
            raise LeftAlone("its bias differs from row to row")
        bias = np.broadcast_to(bias.ravel(), weights.shape[1:]) * np.float32(attribute(node, "beta", 1))
    return Kernel(weights[None]), Geometry((1,) * max(rank - 2, 1)), bias


def window_of(geometry: Geometry) -> Window:
    """It is exact where the layer can take in a padding, and elsewhere serves only the estimate of time."""
    rank = len(geometry.kernel_shape)
    pads = geometry.pads if geometry.pads and geometry.auto_pad == "NOTSET" else (0,) * 2 * rank
    if min(pads) < 0:
        raise ValueError("its padding is negative")
    padding = "same" if geometry.auto_pad.startswith("SAME") else list(zip(pads[:rank], pads[rank:], strict=True))
    return Window(geometry.kernel_shape, geometry.strides or 1, geometry.dilations or 1, padding)
