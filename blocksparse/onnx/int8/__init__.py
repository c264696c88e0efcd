"""The part of `compile` that takes quantised layers: in QDQ pairs, or as `QLinearConv` and its kin."""

from dataclasses import replace

import onnx_ir as ir

from ...graph import int8_gain
from ...pruning import LayerReport
from .._layers import QUANTISED, LeftAlone, name_of
from .._reader import Reader
from ._layers import Layer, LayerReader
from ._writer import write

__all__ = ["convert"]


def convert(reader: Reader, force: bool) -> dict[ir.Node, LayerReport]:
    """Rewrites the reader's model, and gives a row of the report for each quantised layer."""
    nodes = [node for node in reader.layers if reader.reasons.get(node) == QUANTISED]
    if not nodes:
        return {}
    layer_reader, layers, rows = LayerReader(reader), list[Layer](), {}
    for node in nodes:
        try:
            layer = layer_reader.read(node)
        except LeftAlone as reason:
            rows[node] = LayerReport(name_of(node), 1, 1.0, None, None, str(reason))
            continue
        rows[node] = _row(layer)
        if force or _gains(layer, reader):
            layer_reader.claim(layer)
            layers.append(layer)
        else:
            stays = {"flops_after": rows[node].flops_before, "folded": (), "fused": ()}
            rows[node] = replace(rows[node], skipped="the runtime is as fast", **stays)
    if layers:
        write(reader, layer_reader.grids, layers)
    return rows


def _gains(layer: Layer, reader: Reader) -> bool:
    blocks = layer.convolution.blocks
    positions = reader.shapes.typical_size(layer.end.outputs[0]) / blocks.out_channels
    return int8_gain(blocks, layer.dense_weights, positions, is_product=layer.channels_last) > 0


def _row(layer: Layer) -> LayerReport:
    blocks = layer.convolution.blocks
    kept = min(blocks.weights.size, layer.dense_weights)  # the blocks of a depthwise layer are mostly spare
    before, after = (layer.positions and 2 * layer.positions * own for own in (layer.dense_weights, kept))
    folded = tuple(node.name for node in layer.taken.values())
    density = kept / (blocks.in_channels * blocks.out_channels * blocks.tap_count)
    return LayerReport(layer.name, density, 1.0, before, after, folded=folded, fused=tuple(layer.taken))
