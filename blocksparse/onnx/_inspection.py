"""For the inspector: the plans of a compiled model."""

from pathlib import Path
from typing import Any

import onnx_ir as ir

from ..lut import Plan, QuadBlocks, Window
from ..pruning._report import printable
from ._files import load
from ._layers import window_of
from ._operators import DOMAIN, read_conv
from .int8._operators import CONVOLUTIONS, read_blocks


def read_model(path: Path, image_size: Any) -> tuple[dict[str, Plan], dict[str, QuadBlocks]]:
    """The float and the int8 layers. A transposed layer's plan is that of the convolution that runs the other way."""
    nodes: dict[str, ir.Node] = {}
    for node in ir.from_proto(load(path)).graph:
        if node.domain == DOMAIN and node.op_type in ("Conv", *CONVOLUTIONS):
            name = printable(node.name or "")
            nodes[name if name and name not in nodes else printable(node.outputs[0].name)] = node
    if not nodes:
        raise ValueError(f"{path} has no block-sparse layer: `blocksparse compile` makes them")
    plans = {name: _plan(node, image_size) for name, node in nodes.items() if node.op_type == "Conv"}
    return plans, {name: read_blocks(node) for name, node in nodes.items() if name not in plans}


def _plan(node: ir.Node, image_size: Any) -> Plan:
    own = read_conv(node)
    geometry, rank = own.geometry, len(own.geometry.kernel_shape)
    window, sizes = window_of(geometry), _image_size(node.outputs[0] if own.transposed else node.inputs[0], rank)
    if sizes is None and image_size is None:
        raise ValueError(f"layer {node.name!r} takes images of any size: give one, as in --image 32x32")
    if geometry.auto_pad == "SAME_LOWER":
        size = window.on(sizes or image_size).input_size
        sides = [sides[::-1] for sides in window.padding_on(size)]
        window = Window(window.filter_size, window.strides, window.dilations, sides)
    return Plan(own.channel_map.transposed() if own.transposed else own.channel_map, window.on(sizes or image_size))


def _image_size(value: ir.Value, rank: int) -> tuple[int, ...] | None:
    sizes = () if value.shape is None else value.shape[1:-1]
    return tuple(sizes) if len(sizes) == rank and all(isinstance(size, int) for size in sizes) else None
