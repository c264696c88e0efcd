"""Puts a regrouped layer's outputs side by side, where only the next convolution sees their order.

Scattered outputs rule out two of the CPU's algorithms, and threads cannot share them out. Scattered inputs do
neither. A residual stream has several writers, so it keeps its order.
"""

from collections import defaultdict
from collections.abc import Mapping

import keras
import numpy as np

from ...pruning import Choice
from ._fusion import Fusion
from ._stock import PLAIN, Orders
from ._structure import Graph


def channel_orders(
    graph: Graph, converted: Mapping[keras.Layer, list[Fusion]], choices: Mapping[keras.Layer, Choice]
) -> dict[keras.Layer, Orders]:
    plain = {
        layer: fusions[0]
        for layer, fusions in converted.items()
        if layer not in graph.held
        if isinstance(layer, PLAIN) and layer.groups == 1 and len(fusions) == 1 and fusions[0].node.operation is layer
    }
    readers = {id(fusion.source): layer for layer, fusion in plain.items()}
    orders: dict[keras.Layer, Orders] = defaultdict(Orders)
    for layer, fusion in plain.items():
        (result,) = fusion.end.outputs
        reader = readers.get(id(result)) if graph.sole_reader(result) else None
        if choices[layer].regrouped and reader is not None and _treats_channels_alike(layer, fusion):
            channel_map = choices[layer].channel_map
            listed = np.concatenate([*(outputs for _, outputs in channel_map.blocks), range(channel_map.out_channels)])
            orders[layer].outputs = orders[reader].inputs = listed[np.sort(np.unique(listed, return_index=True)[1])]
    return dict(orders)


def old_orders(graph: Graph, ours: list[keras.Layer]) -> dict[keras.Layer, Orders]:
    """What undoes `channel_orders` among these block-sparse layers."""
    plain = {layer for layer in ours if len(graph.nodes[layer]) == 1 and not layer.lora_enabled}
    orders: dict[keras.Layer, Orders] = defaultdict(Orders)
    for layer in plain:
        node = graph.sole_reader(graph.nodes[layer][0].outputs[0])
        if layer._output_places and node is not None and node.operation in plain:
            orders[layer].outputs = orders[node.operation].inputs = np.array(layer._output_places)
    return dict(orders)


def _treats_channels_alike(layer: keras.Layer, fusion: Fusion) -> bool:
    """A user's own activation, regularizer or constraint might not."""
    norm = fusion.epilogue.batch_norm
    own = [
        layer.activity_regularizer,
        layer.kernel_regularizer,
        layer.kernel_constraint,
        layer.bias_regularizer,
        layer.bias_constraint,
    ]
    own += [norm.gamma_regularizer, norm.gamma_constraint, norm.beta_regularizer, norm.beta_constraint] if norm else []
    functions = [layer.activation, *(function for function in own if function is not None)]
    is_stock = all(function.__module__.startswith("keras.") for function in functions)
    mixes_channels = getattr(layer.activation, "__name__", "") in ("softmax", "log_softmax", "glu", "sparsemax")
    return is_stock and not mixes_channels and fusion.residual is None
