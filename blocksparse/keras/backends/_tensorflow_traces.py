"""Stops the functions that TensorFlow traced with a layer's blocks, once those move. Until then they cost nothing."""

import gc
import weakref
from typing import Any, NoReturn

import tensorflow as tf

from .._private import live_objects

# The ops whose blocks each graph holds.
_ops_in: weakref.WeakKeyDictionary[tf.Graph, weakref.WeakSet[Any]] = weakref.WeakKeyDictionary()


def note(op: Any, graph: tf.Graph) -> None:
    while getattr(graph, "is_control_flow_graph", False):  # a branch or a loop's body runs as part of its function
        graph = graph.outer_graph
    _ops_in.setdefault(graph, weakref.WeakSet()).add(op)


def stop(op: Any, kernel: tf.Variable, token: bytes | None) -> None:
    """`token` stands for the op's blocks in the functions that follow its moves."""
    if not (graphs := [graph for graph, ops in _ops_in.items() if op in ops]):
        return

    def is_stale(graph: tf.Graph) -> bool:
        if graph in graphs:
            return True
        reads_kernel = any(own is kernel.handle for own in getattr(graph, "external_captures", ()))
        tables = _tables_in(graph) if reads_kernel else set()  # it may call one of `graphs`
        return op.spec.channel_tables in tables and token not in tables

    gc.collect()
    stale = [own for own in live_objects(tf.types.experimental.ConcreteFunction) if is_stale(own.graph)]
    if any("_tf_data_function" in own.function_def.attr for own in stale):  # which Python never calls
        raise ValueError(
            "blocks cannot move while a tf.data.Dataset calls their layer; let it call a copy of the model"
        )
    for function in stale:
        function.set_external_captures([_refuse])  # each call evaluates the captures that are functions
    for graph in graphs:
        del _ops_in[graph]


def _tables_in(graph: tf.Graph) -> set[bytes]:
    whole = graph.as_graph_def()
    nodes = [*whole.node, *(node for function in whole.library.function for node in function.node_def)]
    return {node.attr["channel_tables"].s for node in nodes if "channel_tables" in node.attr}


def _refuse() -> NoReturn:
    raise ValueError(
        "this function was traced before a block-sparse layer's blocks moved, so it holds the old ones. Make the "
        "tf.function again. If it is a model's predict, evaluate or fit, compile that model again"
    )
