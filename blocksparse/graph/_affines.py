"""Joins a run of affine nodes into one, since a convolution takes in only one.

Exporters spell a bias, a batch norm or a layer scale as several products and sums with constants.
"""

from dataclasses import replace

from ._graph import Graph
from ._nodes import Affine, Node


def merge_affines(graph: Graph) -> Graph:
    """The joined node is the run's last, with the first one's input."""
    changes: dict[Node, Affine | None] = {}
    for second in graph.nodes:
        before = graph.writer(second.inputs[0]) if isinstance(second, Affine) else None
        if not (isinstance(second, Affine) and isinstance(before, Affine)):
            continue
        first = changes.get(before) or before
        axes = {first.channels_last, second.channels_last} - {None}
        is_free = graph.sole_reader(first.outputs[0]) is second and not (first.stays or second.stays)
        if is_free and len(axes) < 2 and first.shifts is not None and second.shifts is not None:
            changes[before] = None
            changes[second] = replace(
                second,
                inputs=first.inputs,
                gains=first.gains * second.gains,
                shifts=first.shifts * second.gains + second.shifts,
                channels_last=next(iter(axes), None),
            )
    return graph.replacing(changes)
