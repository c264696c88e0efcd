"""The format of our int8 nodes, which src/onnxruntime/operators/ runs. src/blocksparse_int8.h defines quads."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ...core import Quantized
from ...lut import QuadBlocks
from .._operators import Geometry, check_version, damaged, make_node, vector

CONVOLUTIONS = ("QuadConv", "QuadConvToFloat")


@dataclass(frozen=True, eq=False)
class QuadConvolution:
    """`activation(scale * convolution(x) + bias + residual)`. The fields are those of `core.Int8Convolution`."""

    blocks: QuadBlocks
    geometry: Geometry
    scale: NDArray[Any]
    bias: NDArray[Any]
    source: Quantized
    sums: Quantized | None = None
    residual: Quantized | None = None
    result: Quantized | None = None
    activation: str = "linear"
    alpha: float = 0.01


def conv(own: QuadConvolution, x: ir.Value, residual: ir.Value | None, *, name: str) -> ir.Node:
    """The caller adds its inputs 1 to 3, which are named after it, to the graph's initializers."""
    attributes = {
        **own.geometry.attributes(),
        "tables": ir.tensor(np.frombuffer(own.blocks.to_bytes(), np.uint8)),
        "channels": own.blocks.in_channels,
        "activation": own.activation,
        "alpha": float(own.alpha),
    }
    for tensor, steps in {"x": own.source, "sums": own.sums, "residual": own.residual, "y": own.result}.items():
        attributes |= {f"{tensor}_scale": steps.scale, f"{tensor}_zero_point": steps.zero_point} if steps else {}
    vectors = [vector(f"{name}.{part}", values) for part, values in (("Scale", own.scale), ("B", own.bias))]
    inputs = [x, vector(f"{name}.W", own.blocks.weights, np.int8), *vectors, residual]
    if own.result:
        return make_node("QuadConv", inputs, attributes, name, ir.DataType.UINT8)
    return make_node("QuadConvToFloat", inputs, attributes, name)


def read_blocks(node: ir.Node) -> QuadBlocks:
    check_version(node)
    with damaged(node):
        return QuadBlocks.from_bytes(node.attributes["tables"].value.tobytes(), node.inputs[1].const_value.numpy())


def to_quads(x: ir.Value, channels: int, channels_last: bool, *, name: str) -> ir.Node:
    attributes = {"channels": channels, "channels_last": int(channels_last)}
    return make_node("ToQuads", [x], attributes, name, ir.DataType.UINT8)


def from_quads(x: ir.Value, channels: int, channels_last: bool, dtype: ir.DataType, *, name: str) -> ir.Node:
    kind = "SignedFromQuads" if dtype == ir.DataType.INT8 else "FromQuads"
    return make_node(kind, [x], {"channels": channels, "channels_last": int(channels_last)}, name, dtype)


def max_pool(x: ir.Value, geometry: Geometry, *, name: str) -> ir.Node:
    return make_node("QuadMaxPool", [x], geometry.attributes(), name, ir.DataType.UINT8)


def lookup(x: ir.Value, table: NDArray[np.uint8], *, name: str) -> ir.Node:
    """The caller adds its second input to the graph's initializers."""
    return make_node("QuadLookup", [x, vector(f"{name}.Table", table, np.uint8)], {}, name, ir.DataType.UINT8)
