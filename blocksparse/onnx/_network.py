"""Runs the nodes of an ONNX model for calibration, each in a session of its own.

Each session has one thread and takes one sample. The samples are shared out among the cores.
"""

import ctypes
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx import helper, numpy_helper

from ..graph import Convolution, Graph, Node, Opaque
from ..pruning._network import INPUT, Hook, Layer, Network
from ..pruning._rounding import Rounding
from ..pruning._samples import Array
from ._feeds import Inputs
from ._values import operator

_MOST_THREADS = 16
_BATCHES_IN_HAND = 4  # for each thread
_RELEASE_SECONDS = 1.0


class OnnxNetwork(Network):
    has_gradients = False
    batch = 1
    live_bytes = 1 << 30

    def __init__(self, model: ir.Model, graph: Graph, inputs: Inputs) -> None:
        self._model, self._inputs = model, inputs
        read = (key for node in graph.nodes for key in node.inputs if not graph.writer(key))
        self._constants = {key: key.const_value.numpy() for key in read if key not in inputs.values}
        start = Opaque(inputs=(INPUT,), outputs=(*inputs.values, *self._constants))
        computed = [own for own in model.graph.outputs if own in inputs.values or graph.writer(own)]
        super().__init__(Graph([start, *graph.nodes], graph.outputs), computed)
        super().__init__(_with_runs_joined(Graph(self.steps, graph.outputs)), computed)
        self._sessions: dict[Node, onnxruntime.InferenceSession] = {}
        self._dense: dict[Convolution, Hook] = {}
        self._local, self._next_release = threading.local(), time.monotonic() + _RELEASE_SECONDS
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self._threads = min(cores or 1, _MOST_THREADS)

    def apply(self, node: Node, *inputs: Any) -> Sequence[Any]:
        if node.origin is None:
            return [*self._inputs.feeds(*inputs).values(), *self._constants.values()]
        if isinstance(node, Convolution):
            return [self._apply_layer(node, *inputs)]
        names = (_before_rounding(self.graph, key).name for key in node.inputs)
        feeds = dict(zip(names, inputs, strict=True))
        if node not in self._sessions:
            self._sessions[node] = self._session_of(node, feeds)
        return list(self._sessions[node].run(None, feeds))

    def assign(self, convolution: Layer, weights: Array, offsets: Array) -> None:
        convolution.node.origin.offsets = offsets  # the weights reach the writer in the graph

    @contextmanager
    def intercepting(self, hooks: Mapping[Layer, Hook]) -> Iterator[None]:
        outer = getattr(self._local, "hooks", {})
        self._local.hooks = outer | {own.node: hook for own, hook in hooks.items()}
        try:
            yield
        finally:
            self._local.hooks = outer

    def hook(self, convolution: Layer, weights: Array, added: Any = None) -> Hook:
        convolve = self._convolving(convolution.node, weights)
        return convolve if added is None else lambda images: _plus(convolve(images), added)

    def dense_hook(self, convolution: Layer) -> Hook:
        return self._dense_hook(convolution.node)

    def map(self, function: Callable[[Any], Any], batches: Iterable[Any]) -> Iterator[Any]:
        waiting = iter(batches)
        with ThreadPoolExecutor(self._threads) as pool:
            while part := list(itertools.islice(waiting, _BATCHES_IN_HAND * self._threads)):
                yield from pool.map(function, part)
                if time.monotonic() > self._next_release:
                    _release_freed_memory()
                    self._next_release = time.monotonic() + _RELEASE_SECONDS

    def takes_channels_last(self, first: Layer, samples: Array) -> bool:
        return bool(samples.shape[3] < samples.shape[1])  # the model may begin with a Transpose

    def tensor(self, array: Array) -> Array:
        return array

    def array(self, tensor: Array) -> Array:
        return np.asarray(tensor, np.float32)

    def _apply_layer(self, own: Convolution, images: Array) -> Array:
        """A matrix counts as a batch of sequences of one position."""
        convolve = getattr(self._local, "hooks", {}).get(own) or self._dense_hook(own)
        sums = convolve(images[:, None])[:, 0] if images.ndim == 2 else convolve(images)
        return _plus(sums, own.origin.bias.reshape(-1, *[1] * (0 if own.channels_last else own.window.rank)))

    def _dense_hook(self, own: Convolution) -> Hook:
        if own not in self._dense:
            self._dense[own] = self._convolving(own, (own.kernel or own.origin.kernel).matrix())
        return self._dense[own]

    def _convolving(self, own: Convolution, weights: Array) -> Hook:
        source = own.origin
        kind = "MatMul" if source.is_product else source.node.op_type
        node = helper.make_node(kind, ["x", "w"], ["y"], **source.attributes())
        images = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [None] * (own.window.rank + 2))
        constant = numpy_helper.from_array(source.operand(weights).astype(np.float32, copy=False), "w")
        session = self._session([node], [images], ["y"], [constant])
        return lambda images: session.run(None, {"x": images})[0]

    def _session_of(self, node: Node, feeds: Mapping[str, Any]) -> onnxruntime.InferenceSession:
        made = {own for piece in node.origin for own in piece.outputs}
        fixed = {own.name: own for piece in node.origin for own in read_by(piece) if own not in made}
        constants = []
        for name in fixed.keys() - feeds.keys():
            constants.append(ir.serde.serialize_tensor(ir.convenience.get_const_tensor(fixed[name])))
            constants[-1].name = name
        inputs = [_declared(fixed[name], feed) for name, feed in feeds.items()]
        may_call = any(not operator(piece) or _subgraphs(piece) for piece in node.origin)
        functions = list(map(ir.serde.serialize_function, self._model.functions.values())) if may_call else []
        nodes, outputs = list(map(ir.serde.serialize_node, node.origin)), [own.name for own in node.outputs]
        return self._session(nodes, inputs, outputs, constants, functions)

    def _session(
        self, nodes: Any, inputs: Any, outputs: Sequence[str], constants: Any, functions: Any = ()
    ) -> onnxruntime.InferenceSession:
        graph = helper.make_graph(nodes, "step", inputs, [onnx.ValueInfoProto(name=own) for own in outputs], constants)
        opsets = [helper.make_opsetid(*own) for own in self._model.opset_imports.items()]
        version = max(self._model.ir_version, 4)
        proto = helper.make_model(graph, opset_imports=opsets, ir_version=version, functions=functions)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False  # or each session would keep its largest call
        return onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])


def read_by(node: ir.Node) -> list[ir.Value]:
    """Its inputs, and the values of its own graph that its subgraphs read."""
    inner = (value for graph in _subgraphs(node) for own in graph.all_nodes() for value in own.inputs)
    captured = (value for value in inner if value is not None and value.graph is node.graph)
    return list(dict.fromkeys([*(value for value in node.inputs if value is not None), *captured]))


def _with_runs_joined(graph: Graph) -> Graph:
    """A transformer has a thousand small nodes that calibration need not look between."""
    nodes = list[Node]()
    for is_plain, group in itertools.groupby(graph.nodes, lambda own: type(own) is Opaque and own.origin is not None):
        run = list(group)
        if is_plain:
            made = [key for own in run for key in own.outputs]
            inputs = dict.fromkeys(key for own in run for key in own.inputs if graph.writer(key) not in run)
            outputs = tuple(key for key in made if any(reader not in run for reader in graph.readers(key)))
            pieces = tuple(piece for own in run for piece in own.origin)
            run = [Opaque(origin=pieces, inputs=tuple(inputs), outputs=outputs)]
        nodes += run
    return Graph(nodes, graph.outputs)


def _subgraphs(node: ir.Node) -> list[ir.Graph]:
    kinds = ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS
    found = (own for own in node.attributes.values() if own.type in kinds)
    return [graph for own in found for graph in ([own.value] if own.type == kinds[0] else own.value)]


def _before_rounding(graph: Graph, key: Any) -> ir.Value:
    return writer.inputs[0] if isinstance(writer := graph.writer(key), Rounding) else key


def _declared(value: ir.Value, feed: Any) -> onnx.ValueInfoProto:
    if isinstance(feed, np.ndarray):
        return helper.make_tensor_value_info(value.name, helper.np_dtype_to_tensor_dtype(feed.dtype), None)
    if isinstance(feed, list) and feed and isinstance(feed[0], np.ndarray):
        return helper.make_tensor_sequence_value_info(value.name, helper.np_dtype_to_tensor_dtype(feed[0].dtype), None)
    return ir.serde.serialize_value(value)


def _release_freed_memory() -> None:
    """glibc keeps what each thread has freed for that thread, which would nearly double the peak."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _plus(sums: Array, term: Array) -> Array:
    sums += term
    return sums
