"""Checks and times a compiled model against its original, in ONNX Runtime."""

import json
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from ._files import Model, load
from ._session import InferenceSession

Feeds = dict[str, Any]

_TOLERANCE = 2e-3  # of an output's norm: a deep network magnifies rounding errors a thousandfold
# In int8, one value that rounds the other way moves others in every later layer. How far that goes in a model shows
# when its inputs are nudged by so much of their size.
_NUDGE, _LEAST_INT8_TOLERANCE = 1e-3, 0.02
_TURN_SECONDS = 0.2
_LEAST_TURNS = 3
_PROFILED_RUNS = 5


@dataclass(frozen=True)
class Comparison:
    difference: float  # the largest among the outputs, as a share of the original's norm
    stock_seconds: float = float("nan")
    seconds: float = float("nan")
    tolerance: float = _TOLERANCE

    @property
    def agrees(self) -> bool:
        return self.difference <= self.tolerance

    @property
    def speedup(self) -> float:
        return self.stock_seconds / self.seconds


@dataclass(frozen=True)
class NodeTime:
    name: str
    operator: str
    seconds: float


def random_inputs(model: Model, batch: int | None = None, shapes: Mapping[str, Sequence[int]] | None = None) -> Feeds:
    """Normal numbers, or ones for an input that is not floating-point, since those are valid as indices and masks."""
    graph = (model if isinstance(model, onnx.ModelProto) else load(model, weights=False)).graph
    defaults, shapes = {tensor.name for tensor in graph.initializer}, shapes or {}
    inputs = {own.name: own.type for own in graph.input if own.name not in defaults}
    if unknown := shapes.keys() - inputs.keys():
        raise ValueError(f"the model has no input {min(unknown)!r}: its inputs are {', '.join(map(repr, inputs))}")
    generator, feeds = np.random.default_rng(0), {}
    for name, kind in inputs.items():
        if not kind.HasField("tensor_type") or kind.tensor_type.elem_type == onnx.TensorProto.STRING:
            raise ValueError(f"input {name!r} is no tensor of numbers, so it cannot be filled with random ones")
        shape = _shape(name, kind.tensor_type, batch, shapes.get(name))
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.tensor_type.elem_type)
        is_float = dtype.kind == "f"
        feeds[name] = np.asarray(generator.standard_normal(shape, np.float32) if is_float else np.ones(shape), dtype)
    if batch and all(feed.shape[:1] != (batch,) for feed in feeds.values()):
        found = ", ".join(f"{name!r} is {feed.shape}" for name, feed in feeds.items())
        raise ValueError(f"no input takes a batch of {batch}: {found}. Export the model with a dynamic batch")
    return feeds


def _shape(name: str, kind: Any, batch: int | None, given: Sequence[int] | None) -> Sequence[int]:
    sizes = [own.dim_value if own.dim_value > 0 else None for own in kind.shape.dim]
    spelled = ",".join("?" if size is None else str(size) for size in sizes) if kind.HasField("shape") else "?,..."
    if given is not None:
        fits = len(given) == len(sizes) and all(size in (None, own) for size, own in zip(sizes, given, strict=True))
        if kind.HasField("shape") and not fits:
            raise ValueError(f"input {name!r} has the shape {spelled}, got {','.join(map(str, given))}")
        return given
    if None in sizes[1:] or not kind.HasField("shape"):
        raise ValueError(f"input {name!r} has dynamic sizes: give them, as in --shape {name}={spelled}")
    return [size or batch or 1 for size in sizes]


def compare(stock: Model | None, compiled: Model, feeds: Feeds, threads: int | None, seconds: float) -> Comparison:
    """Times them for about so many seconds, in turns, so that a machine's slow spells spread over both.

    With no `stock` model, it only times the compiled one.
    """
    models = [model for model in (stock, compiled) if model is not None]
    sessions = [_session(model, threads) for model in models]
    outline = models[0] if isinstance(models[0], onnx.ModelProto) else load(models[0], weights=False)
    kinds, tolerance = {node.op_type for node in outline.graph.node}, _TOLERANCE
    checked = sessions
    if kinds & {"DequantizeLinear", "QLinearConv"}:
        checked = [_exact_session(model, threads, "QLinearConv" in kinds) for model in models]
    outputs = [session.run(None, feeds) for session in checked]
    difference = max(map(_difference, outputs[0], outputs[-1]))
    if checked is not sessions:
        nudged = {
            name: own * own.dtype.type(1 + _NUDGE) if own.dtype.kind == "f" else own for name, own in feeds.items()
        }
        tolerance = max(_LEAST_INT8_TOLERANCE, 2 * max(map(_difference, outputs[0], checked[0].run(None, nudged))))
    del checked
    times, end = [list[float]() for _ in sessions], time.perf_counter() + seconds
    while seconds and (time.perf_counter() < end or len(times[0]) < _LEAST_TURNS):
        for session, own in zip(sessions, times, strict=True):
            own.append(_turn(session, feeds, min(_TURN_SECONDS, seconds / 6)))
    medians = [statistics.median(own or [float("nan")]) for own in times]
    return Comparison(difference, medians[0] if stock is not None else float("nan"), medians[-1], tolerance)


def node_times(model: Model, feeds: Feeds, threads: int | None) -> list[NodeTime]:
    """The slowest first, from the runtime's profiler. The nodes are those left after the runtime's own rewriting."""
    with tempfile.TemporaryDirectory() as folder:
        session = _session(model, threads, enable_profiling=True, profile_file_prefix=f"{folder}/profile")
        for _ in range(_PROFILED_RUNS):
            session.run(None, feeds)
        text = Path(session.end_profiling()).read_text(errors="replace")
    try:
        events = json.loads(text, strict=False)
    except json.JSONDecodeError:  # some releases of the runtime do not escape the nodes' names
        return []
    microseconds = defaultdict(list)
    for event in events:
        if event.get("cat") == "Node" and event["name"].endswith("_kernel_time"):
            microseconds[event["name"].removesuffix("_kernel_time"), event["args"]["op_name"]].append(event["dur"])
    found = (
        NodeTime(*node, statistics.median(own) * len(own) / _PROFILED_RUNS / 1e6) for node, own in microseconds.items()
    )
    return sorted(found, key=lambda own: -own.seconds)


def _session(model: Model, threads: int | None, entries: Sequence[str] = (), **settings: Any) -> InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads or 0, 4  # errors come as exceptions
    # Or the threads of one session would go on spinning in the turn of the next.
    for entry in ("session.force_spinning_stop", *entries):
        options.add_session_config_entry(entry, "1")
    for name, value in settings.items():
        setattr(options, name, value)
    return InferenceSession(model, options)


def _exact_session(model: Model, threads: int | None, is_fused: bool) -> InferenceSession:
    """Of a quantised model. Without VNNI, the runtime's usual int8 kernels saturate."""
    if is_fused:
        return _session(model, threads, ["session.x64quantprecision"])
    return _session(model, threads, graph_optimization_level=onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL)


def _turn(session: InferenceSession, feeds: Feeds, seconds: float) -> float:
    times, end = list[float](), time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        session.run(None, feeds)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:] or times)  # the first call finds cold caches


def _difference(want: Any, got: Any) -> float:
    if isinstance(want, dict):
        return _difference(list(want.values()), list(got.values()))
    if isinstance(want, list):
        return max(map(_difference, want, got), default=0) if len(want) == len(got) else np.inf
    want, got = np.asarray(want), np.asarray(got)
    if want.shape != got.shape:
        return np.inf
    if want.dtype.kind != "f":  # labels and indices, of which a near tie may move a few
        return float(np.mean(want != got)) if want.size else 0
    finite = np.isfinite(want)
    if not (np.array_equal(want[~finite], got[~finite], equal_nan=True) and np.isfinite(got[finite]).all()):
        return np.inf
    want, got = want[finite].astype(np.float64), got[finite].astype(np.float64)
    return float(np.linalg.norm(got - want) / (np.linalg.norm(want) or 1))
