"""The part of `compile` that takes quantised layers: in QDQ pairs, or as `QLinearConv` and its kin."""

import onnx_ir as ir

from ...pruning import LayerReport
from .._layers import QUANTISED, LeftAlone, name_of
from .._reader import Reader
from ._choice import chosen
from ._layers import Layer, LayerReader
from ._lookups import find_lookups
from ._writer import write

__all__ = ["convert"]


def convert(reader: Reader, force: bool) -> dict[ir.Node, LayerReport]:
    """Rewrites the reader's model, and gives a row of the report for each quantised layer."""
    nodes = [node for node in reader.layers if reader.reasons.get(node) == QUANTISED]
    if not nodes:
        return {}
    layer_reader, layers, rows = LayerReader(reader), dict[ir.Node, Layer](), {}
    for node in nodes:
        try:
            layers[node] = layer_reader.read(node)
        except LeftAlone as reason:
            rows[node] = LayerReport(name_of(node), 1, 1.0, None, None, str(reason))
    lookups = find_lookups(reader.model.graph, {layer.end.outputs[0] for layer in layers.values()})
    converted = list(layers.values()) if force else chosen(list(layers.values()), lookups, reader.shapes)
    ends = {layer.end for layer in converted}
    rows |= {node: _row(layer, layer.end in ends) for node, layer in layers.items()}
    if converted:
        write(reader, layer_reader.grids, lookups, converted)
    return rows


def _row(layer: Layer, is_converted: bool) -> LayerReport:
    blocks = layer.convolution.blocks
    kept = min(blocks.weights.size, layer.dense_weights)  # the blocks of a depthwise layer are mostly spare
    before, after = (layer.positions and 2 * layer.positions * own for own in (layer.dense_weights, kept))
    folded = tuple(node.name for node in layer.taken.values())
    density = kept / (blocks.in_channels * blocks.out_channels * blocks.tap_count)
    if not is_converted:
        return LayerReport(layer.name, density, 1.0, before, before, "the runtime is as fast")
    return LayerReport(layer.name, density, 1.0, before, after, folded=folded, fused=tuple(layer.taken))
