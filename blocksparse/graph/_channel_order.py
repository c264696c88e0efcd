"""Puts a regrouped layer's outputs side by side, where only the next convolution sees their order.

Scattered outputs rule out two of the CPU's algorithms, and threads cannot share them out. Scattered inputs do
neither. A residual stream has several writers, so it keeps its order.
"""

from dataclasses import replace
from typing import TypeGuard

import numpy as np

from ._graph import Graph
from ._nodes import Convolution, Node


def order_channels(graph: Graph) -> Graph:
    """For a graph whose chains have been matched."""
    changes: dict[Node, Convolution] = {}
    for own in filter(_can_move_channels, graph.convolutions):
        reader = graph.sole_reader(own.outputs[0])
        is_free = len(own.inputs) == 1 and all(node.treats_channels_alike for node in (own, *own.taken.values()))
        if not (own.is_regrouped and is_free and _can_move_channels(reader)):
            continue
        if reader.inputs[0] == own.outputs[0] and reader.channels_last == own.channels_last:
            channel_map = own.channel_map
            listed = np.concatenate([*(outputs for _, outputs in channel_map.blocks), range(channel_map.out_channels)])
            order = listed[np.sort(np.unique(listed, return_index=True)[1])]
            changes[own] = replace(changes.get(own, own), output_order=order)
            changes[reader] = replace(changes.get(reader, reader), input_order=order)
    return graph.replacing(changes)


def _can_move_channels(node: Node | None) -> TypeGuard[Convolution]:
    if not isinstance(node, Convolution) or node.keeps_order or node.is_ours:
        return False
    return node.is_replaced and node.is_plain and bool(node.outputs)
