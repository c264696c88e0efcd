"""Chooses the quantised layers that gain by running on our kernels."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from ...graph import Int8Work, int8_gain
from .._shapes import Shapes
from .._values import ELEMENTWISE, constant, extension, operator
from ._layers import Layer
from ._lookups import Lookup
from ._steps import QUANTISED_ELEMENTWISE

_IN_QUADS = ("Conv", "QLinearConv", "MaxPool", "Concat", "QLinearConcat", "Split")


def chosen(layers: Sequence[Layer], lookups: Mapping[ir.Value, Lookup], shapes: Shapes) -> list[Layer]:
    """Convolutions go together or not at all, since each side has a layout of its own for them."""
    passes: dict[ir.Value, int] = {}
    for own in lookups.values():
        passes[own.source] = max(own.passes, passes.get(own.source, 0))

    def work_of(layer: Layer) -> Int8Work:
        result, blocks = layer.end.outputs[0], layer.convolution.blocks
        positions = shapes.typical_size(result) / blocks.out_channels
        saved = passes.get(result, 0) + ("add" in layer.taken)
        crosses = layer.channels_last or _leaves_quads(result)
        return Int8Work(blocks, layer.dense_weights, positions, saved, crosses, _falls_back(layer))

    works = {layer.end: work_of(layer) for layer in layers}
    together = {layer.end for layer in layers if not layer.channels_last and works[layer.end].fills_vectors}
    all_gain = sum(int8_gain(works[end]) for end in together) > 0
    return [layer for layer in layers if (all_gain if layer.end in together else int8_gain(works[layer.end]) > 0)]


def _falls_back(layer: Layer) -> bool:
    """The runtime's int8 convolution must round its sums at once, so an add before any rounding rules it out."""
    own = layer.convolution
    return not (layer.channels_last or own.sums or (own.result and not own.residual))


def _leaves_quads(value: ir.Value) -> bool:
    """Whether the next node that does any work needs another layout."""
    for node in value.consumers():
        kind = operator(node) or extension(node)
        if kind in ("QuantizeLinear", "DequantizeLinear"):
            stays = not _leaves_quads(node.outputs[0])
        elif kind in (*ELEMENTWISE, *QUANTISED_ELEMENTWISE):
            makers = (own.producer() for own in node.inputs if own is not None)
            sources = [*node.inputs, *(own.inputs[0] for own in makers if operator(own) == "DequantizeLinear")]
            stays = all(array is None or array.size == 1 for array in map(constant, sources))
        else:
            stays = kind in _IN_QUADS
        if not stays:
            return True
    return False
