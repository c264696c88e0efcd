"""Chooses the parts of a model that run on our kernels, in a runtime whose own kernels are good.

Our layers want their images channels last, and the runtime's do not, so each tensor that crosses between the two is
transposed. A dense layer between sparse ones is then worth converting, and a lone sparse one may not be. A node has a
time on either side, and a tensor has one if it crosses: the fastest division is a minimum cut.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from ._channel_order import order_channels
from ._graph import Graph
from ._layouts import takes_any_layout
from ._nodes import Convolution, Node, Opaque, Tensor, Transposition
from ._times import PASS, Sizes, crossing_time, our_time, runtime_time

# Our layers count as so much slower than estimated, since a missed gain is better than a slower model.
_CAUTION = 1.01
_OURS, _RUNTIME = "ours", "runtime"
_MOST_FLOW = 2**29  # SciPy counts it in 32 bits


class Regions(NamedTuple):
    graph: Graph  # in which only the chosen convolutions are replaced
    moved: frozenset[Node]  # the other nodes that are to work on channels-last images


def choose_regions(graph: Graph, sizes: Sizes, force: bool = False) -> Regions:
    """Among the convolutions that are marked as replaced, with their chains matched. `force` keeps them all."""
    gains: dict[Hashable, float] = {}
    for node, ordered in zip(graph.nodes, order_channels(graph).nodes, strict=True):
        if isinstance(ordered, Convolution):
            if ordered.is_replaced:
                gains[node] = runtime_time(ordered, sizes) - _CAUTION * our_time(ordered, sizes)
        elif isinstance(node, Transposition):
            gains[node] = crossing_time(sizes(node.inputs[0]))
        elif takes_any_layout(node):
            lost = node.passes_lost if isinstance(node, Opaque) else 0
            gains[node] = -lost * PASS * max(map(sizes, node.inputs + node.outputs))
    candidates = [own for own in graph.convolutions if own.is_replaced]
    crossings = [(ends, crossing_time(sizes(tensor))) for tensor, ends in _ends(graph, gains)]
    chosen = _best_side(gains, crossings, set(candidates if force else ()))
    chosen = _joined_to(chosen.intersection(candidates), chosen, [ends for ends, _ in crossings])
    stay = {own: own.left_alone(_reason(own, gains[own])) for own in candidates if own not in chosen}
    return Regions(
        graph.replacing(stay), frozenset(node for node in graph.nodes if node in chosen).difference(candidates)
    )


def _reason(own: Convolution, gain: float) -> str:
    assert own.kernel is not None
    if gain > 0:
        return "changing the layout around it would cost more than it gains"
    is_whole = own.channel_map.pair_count * own.kernel.groups * own.kernel.taps == own.kernel.dense_size
    return "no blocks of zeros, and the runtime is as fast" if is_whole else "the runtime is as fast"


def _ends(graph: Graph, movable: dict[Hashable, float]) -> Iterator[tuple[Tensor, set[Hashable]]]:
    """Each tensor, with the nodes whose side decides the layout in which it is written or read."""

    def end(node: Node | None, writes: bool) -> Hashable:
        if isinstance(node, Transposition) and node.to_last == writes:
            return _RUNTIME  # the tensor is channels last as it stands, and no side changes that
        return node if node in movable and not (isinstance(node, Convolution) and node.channels_last) else _RUNTIME

    for tensor in dict.fromkeys(tensor for node in graph.nodes for tensor in node.inputs + node.outputs):
        ends = {end(graph.writer(tensor), True), *(end(reader, False) for reader in graph.readers(tensor))}
        if len(ends) > 1:
            yield tensor, ends


def _best_side(
    gains: dict[Hashable, float], crossings: list[tuple[set[Hashable], float]], forced: set[Hashable]
) -> set[Hashable]:
    """The smallest set of nodes with the most gain, less the time of each crossing that has ends in it and outside."""
    from scipy.sparse import csgraph, csr_array  # only compiling needs SciPy

    total = sum(map(abs, gains.values())) + sum(time for _, time in crossings)
    scale, endless = _MOST_FLOW / (2 * total + 1), _MOST_FLOW
    edges: Counter[tuple[Hashable, Hashable]] = Counter({(_OURS, _RUNTIME): 0})
    for node, gain in gains.items():
        if node in forced:
            edges[_OURS, node] = endless
        else:
            edges[(_OURS, node) if gain > 0 else (node, _RUNTIME)] = int(abs(gain) * scale)
    for number, (ends, time) in enumerate(crossings):
        # One edge between two vertices of its own, so that it is paid once, however many nodes read the tensor.
        edges[(number, "in"), (number, "out")] = int(time * scale) + 1
        for end in ends:
            edges[end, (number, "in")] = edges[(number, "out"), end] = endless
    vertices = list(dict.fromkeys(vertex for edge in edges for vertex in edge))
    places = {vertex: place for place, vertex in enumerate(vertices)}
    indices = np.array([[places[vertex] for vertex in edge] for edge in edges], np.int32).T
    capacities = csr_array((np.array(list(edges.values()), np.int32), tuple(indices)), shape=(len(vertices),) * 2)
    unused = capacities - csgraph.maximum_flow(capacities, 0, 1).flow
    return {vertices[place] for place in csgraph.breadth_first_order(unused > 0, 0, return_predecessors=False)}


def _joined_to(layers: set[Hashable], chosen: set[Hashable], joints: list[set[Hashable]]) -> set[Hashable]:
    """The regions that hold one of the layers. The runtime does the others as well by itself."""
    neighbours: dict[Hashable, list[set[Hashable]]] = {}
    for ends in joints:
        inside = ends & chosen
        for end in inside:
            neighbours.setdefault(end, []).append(inside)
    found, waiting = set(layers), list(layers)
    while waiting:
        for ends in neighbours.get(waiting.pop(), ()):
            waiting += ends - found
            found |= ends
    return found
