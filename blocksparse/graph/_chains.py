"""Finds the neighbours that a convolution can take in.

Our layer computes `activation(batch_norm(convolution(pad(x))) + residual)`, so it can stand for a chain of those steps
in that order, any of which may be missing. Each tensor inside the chain vanishes, so it must have no other reader.
That also rules out cycles: the residual cannot depend on a tensor that only the chain reads.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..lut import Window
from ._graph import Graph
from ._nodes import ROLES, Affine, Convolution, Node, Padding, Tensor


def match_chains(graph: Graph, converts: bool = True) -> Graph:
    """Each chain becomes one convolution, at the chain's end, since only there is its residual sure to exist.

    If it `converts`, a layer that was to stay is replaced too where it can take in a step after it. Those ask last, so
    that none is converted for an add that its other branch would take anyway.
    """
    changes: dict[Node, Node | None] = {}
    for own in sorted(graph.convolutions, key=lambda own: (not own.is_ours, not own.is_replaced, _turn(graph, own))):
        if not own.outputs or not (converts or (own.is_replaced and not own.is_ours)):
            continue
        after = followers(graph, own, changes)
        if not (after or own.is_replaced):
            continue
        end, inputs, window, taken = [own, *after.values()][-1], own.inputs, own.window, after
        if "add" in after:
            inputs += (residual_of(own, after),)
        if found := _padding_before(graph, own):
            padding, window = found
            inputs, taken = padding.inputs + inputs[1:], {"padding": padding} | after
        changes |= dict.fromkeys([own, *taken.values()])
        changes[end] = replace(own, inputs=inputs, outputs=end.outputs, window=window, taken=taken, skipped=None)
    return graph.replacing(changes)


def followers(graph: Graph, own: Convolution, claimed: Collection[Node] | None = None) -> dict[str, Node]:
    """The steps after a convolution, by their roles. With `claimed`, only those that it may take, and no other has."""
    found: dict[str, Node] = {}
    node = graph.sole_reader(own.outputs[0]) if own.outputs else None
    for role in ROLES[1:]:
        if node is None or node.role != role:
            continue
        is_free = claimed is None or (node not in claimed and _may_take(own, node))
        is_across = isinstance(node, Affine) and node.channels_last not in (None, own.channels_last)
        if role not in own.room or is_across or not is_free:
            break
        found[role], node = node, graph.sole_reader(node.outputs[0])
    return found


def residual_of(own: Convolution, after: Mapping[str, Node]) -> Tensor:
    """The other term of the add among its followers, or None."""
    terms = after["add"].inputs if "add" in after else ()
    return next((term for term in terms if term not in after.get("batch norm", own).outputs), None)


def _turn(graph: Graph, own: Convolution) -> tuple[bool, bool]:
    """Of an add's two terms, one with a batch norm takes it in, or else the second, whatever the order of the nodes."""
    after = followers(graph, own)
    return "batch norm" not in after, "add" in after and residual_of(own, after) != after["add"].inputs[0]


def _may_take(own: Convolution, node: Node) -> bool:
    return not node.stays and (node.precision is None or node.precision == own.precision)


def _padding_before(graph: Graph, own: Convolution) -> tuple[Padding, Window] | None:
    """With the convolution's window once it has taken the padding in."""
    node, window = graph.writer(own.inputs[0]), own.window
    if not isinstance(node, Padding) or "padding" not in own.room or graph.sole_reader(own.inputs[0]) is not own:
        return None
    fits = (len(node.sides), node.channels_last) == (window.rank, own.channels_last)
    sides = _fixed_padding(window)
    if sides is None or not fits or not _may_take(own, node):
        return None
    return node, Window(window.filter_size, window.strides, window.dilations, np.add(sides, node.sides).tolist())


def _fixed_padding(window: Window) -> Any:
    """Before and after each axis, or None if that depends on the image's size or crops."""
    if window.padding != "same":
        return window.padding if np.min(window.padding) >= 0 else None
    return [((span - 1) // 2, span // 2) for span in window.dilated_size] if max(window.strides) == 1 else None
