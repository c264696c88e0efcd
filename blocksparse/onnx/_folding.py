"""The graph that `sparsify` works on: its layers have taken in their paddings, biases and batch norms."""

from collections.abc import Collection
from dataclasses import fields, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from ..graph import Affine, Convolution, Graph, Kernel, Node, Opaque, match_chains
from ..pruning._channels import Channelwise
from ._network import read_by
from ._reader import Reader
from ._standard import Source
from ._values import ELEMENTWISE, constant, is_constant, operator

_RESHAPING = ("Flatten", "Reshape", "Squeeze")  # which may only drop the axes that a pool has left


def read_folded(reader: Reader, exclude: Collection[str]) -> Graph:
    graph = reader.graph
    rooms = {own: tuple({"padding"} & set(own.room)) for own in graph.convolutions}
    graph = match_chains(graph.replacing({own: replace(own, room=rooms[own], skipped=None) for own in rooms}))
    changes: dict[Node, Node | None] = {}
    for own in graph.nodes:
        if isinstance(own, Convolution):
            changes |= _folded(graph, own, own.name in exclude)
        elif own not in changes:
            changes[own] = _described(reader, own)
    return graph.replacing(changes)


def _folded(graph: Graph, own: Convolution, is_excluded: bool) -> dict[Node, Node | None]:
    """The layer in its own place, and nothing in the places of the affine nodes after it."""
    assert own.kernel is not None
    (node, geometry, bias), kernel, last = own.origin, own.kernel, own
    gains, taken = np.ones(kernel.channels[1]), list[Node]()
    bias = np.zeros(len(gains)) if bias is None else bias
    while isinstance(after := graph.sole_reader(last.outputs[0]), Affine):
        if after.channels_last not in (None, own.channels_last):
            break
        gains, bias = gains * after.gains, bias * after.gains + after.shifts
        taken.append(last := after)  # type: ignore[assignment]
    if "padding" in own.taken:
        geometry = replace(geometry, pads=np.transpose(own.window.padding).ravel().tolist(), auto_pad="NOTSET")
    weights = kernel.matrix() * gains.astype(np.float32)
    kernel = Kernel(weights.reshape(kernel.taps, -1, len(gains)), kernel.groups, own.name)
    source = Source(node, geometry, kernel, bias.astype(np.float32))
    folded = replace(own, origin=source, outputs=last.outputs, has_bias=True, room=("add", "activation"), taken={})
    folded = (
        replace(folded, kernel=None, skipped="excluded") if is_excluded else replace(folded, kernel=kernel, skipped="")
    )
    return dict.fromkeys(taken) | {own: folded}


def _described(reader: Reader, own: Node) -> Node:
    """With all that it reads at run time, and as `Channelwise` if it is that."""
    if not isinstance(own, Opaque | Affine):
        return own
    (node,) = own.origin
    inputs = tuple(value for value in read_by(node) if not (is_constant(value) or value.is_initializer()))
    is_pool = bool(reader.pool_of(node)) or (operator(node) in _RESHAPING and len(inputs) == 1)
    constants = (constant(value) for value in read_by(node) if value not in inputs)
    is_elementwise = operator(node) in ELEMENTWISE and all(own is not None and own.size == 1 for own in constants)
    parts: dict[str, Any] = {field.name: getattr(own, field.name) for field in fields(Node)} | {"inputs": inputs}
    if (
        inputs
        and len(own.outputs) == 1
        and own.outputs[0].dtype in (ir.DataType.FLOAT, None)
        and (is_pool or is_elementwise)
    ):
        return Channelwise(**parts, is_pool=is_pool)
    return Opaque(**parts)
