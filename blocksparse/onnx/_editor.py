"""Replaces nodes of an ONNX graph, and keeps it free of needless Transposes and of what nothing reads."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ._values import attribute, operator

Order = tuple[int, ...]  # as a Transpose's `perm`


def to_last(rank: int) -> Order:
    return 0, *range(2, rank), 1


def to_first(rank: int) -> Order:
    return 0, rank - 1, *range(1, rank - 1)


def inverse(order: Order) -> Order:
    return tuple(np.argsort(order).tolist())


def order_of(node: ir.Node | None) -> Order | None:
    """Of a Transpose."""
    return tuple(attribute(node, "perm", ())) or None if operator(node) == "Transpose" else None


class Editor:
    """New nodes go in front of `place`, which only moves forward.

    A value that has been replaced stands for its replacement wherever it is given.
    """

    def __init__(self, model: ir.Model) -> None:
        self.graph, self.opset = model.graph, model.opset_imports.get("", 0)
        self.place: ir.Node | None = None
        self._added: set[ir.Node] = set()
        self._replacements: dict[ir.Value, ir.Value] = {}
        self._transposed: dict[tuple[ir.Value, Order], ir.Value] = {}
        self._names = {
            value.name for graph in model.graphs() for value in (*graph.inputs, *graph.initializers.values())
        }
        self._names.update(own.name for node in self.graph.all_nodes() for own in (node, *node.outputs))
        self._numbers = itertools.count(1)

    def new_name(self, stem: str) -> str:
        name = stem
        while name in self._names:
            name = f"{stem}_{next(self._numbers)}"
        self._names.add(name)
        return name

    def current(self, value: ir.Value | None) -> ir.Value | None:
        while value in self._replacements:
            value = self._replacements[value]
        return value

    def add_initializer(self, value: ir.Value) -> ir.Value:
        value.name = self.new_name(value.name)
        self.graph.register_initializer(value)
        return value

    def insert(self, node: ir.Node) -> ir.Value:
        """Returns its first result."""
        for value in node.outputs:
            value.name = self.new_name(f"{node.name or node.op_type}_output")
        self.graph.insert_before(self.place, node)
        self._added.add(node)
        return node.outputs[0]

    def add(
        self,
        kind: str,
        inputs: Sequence[Any],
        attributes: Mapping[str, Any] | None = None,
        *,
        outputs: int = 1,
        name: str | None = None,
    ) -> ir.Node:
        """An input may be an array. A given name is that of a node which this one replaces."""
        name = name or self.new_name(f"blocksparse_{kind}")
        values = [
            self.add_initializer(ir.val(f"{name}_input", const_value=ir.tensor(own)))
            if isinstance(own, np.ndarray)
            else self.current(own)
            for own in inputs
        ]
        self.insert(node := ir.node(kind, values, attributes, num_outputs=outputs, name=name))
        return node

    def apply(self, kind: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.add(kind, inputs, attributes).outputs[0]

    def along(self, kind: str, value: ir.Value, axes: Sequence[int]) -> ir.Value:
        """Squeezes or unsqueezes."""
        if self.opset < 13:
            return self.apply(kind, value, axes=list(axes))
        return self.apply(kind, value, np.array(axes, np.int64))

    def transposed(self, value: ir.Value, order: Order) -> ir.Value:
        """With no new node if there is such a value already."""
        value = self.current(value)
        if order_of(value.producer()) == inverse(order):
            return value.producer().inputs[0]
        if (value, order) not in self._transposed:
            self._transposed[value, order] = self.apply("Transpose", value, perm=order)
            _describe(self._transposed[value, order], value, order)
        return self.current(self._transposed[value, order])

    def replace(self, old: ir.Value, new: ir.Value, order: Order | None = None) -> None:
        """`new` is the result of a new node. With an `order`, it is the old value with its axes in that order."""
        if order:
            _describe(new, old, order)
            new = self.transposed(new, inverse(order))
        new.name, old.name = old.name, new.name
        new.type, new.shape, new.doc_string = old.type, old.shape, old.doc_string
        new.metadata_props.update(old.metadata_props)
        self._redirect(old, new)

    def take_over(self, transpose: ir.Node) -> None:
        """Bypasses one of the model's own Transposes if its result exists already, or else remembers it."""
        (source,), (result,), order = transpose.inputs, transpose.outputs, order_of(transpose)
        if order is None:
            return
        if order_of(source.producer()) != inverse(order) and (source, order) not in self._transposed:
            self._transposed[source, order] = result
        elif (same := self.transposed(source, order)) is not result:
            self.place = transpose
            if result.is_graph_output():
                self.replace(result, self.apply("Identity", same))
            else:
                self._redirect(result, same)

    def new_transposes(self) -> list[ir.Node]:
        """Those that it has added, and that are still there."""
        return [node for node in self.graph if node in self._added and order_of(node)]

    def remove_unused(self) -> None:
        for node in reversed(self.graph):
            if not any(value.uses() or value.is_graph_output() for value in node.outputs):
                self.graph.remove(node, safe=True)
        for name, value in list(self.graph.initializers.items()):
            if not (value.uses() or value.is_graph_output() or value.is_graph_input()):
                del self.graph.initializers[name]

    def _redirect(self, old: ir.Value, new: ir.Value) -> None:
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        self._replacements[old] = new


def _describe(transposed: ir.Value, value: ir.Value, order: Order) -> None:
    transposed.type = value.type or transposed.type
    if value.shape is not None and len(value.shape) == len(order):
        transposed.shape = ir.Shape([value.shape[axis] for axis in order])
