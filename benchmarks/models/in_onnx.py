"""The stock ONNX file in ONNX Runtime and in OpenVINO, and the compiled one in ONNX Runtime. None trains."""

import sys
from collections.abc import Callable
from functools import cache, partial
from importlib import metadata
from typing import Any

import numpy as np
import onnxruntime
from onnx import ModelProto

import blocksparse.onnx

from ..problem import Array, Call
from .case import PASSES, Job, answer_to, images
from .networks import pruned, steps_of
from .onnx_models import model_of

Run = Callable[[Array], Array]

_threads = 1


def configure(threads: int) -> dict[str, str]:
    global _threads
    _threads = threads
    return {name: metadata.version(name) for name in ("onnxruntime", "openvino")}


def _in_onnxruntime(model: ModelProto, kind: Any = onnxruntime.InferenceSession) -> Run:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = _threads
    session = kind(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return lambda x: session.run(None, {"images": x})[0]


def _in_openvino(model: ModelProto) -> Run:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # or the import would report itself to Intel
    import openvino

    # Left to itself, it takes bfloat16 where the processor has it.
    options = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": _threads}
    core = openvino.Core()
    request = core.compile_model(core.read_model(model.SerializeToString()), "CPU", options).create_infer_request()
    return lambda x: request.infer([x], share_inputs=True)[0]


_PEERS: dict[str, Callable[[ModelProto], Run]] = {"onnxruntime": _in_onnxruntime, "openvino": _in_openvino}


def build(job: Job, name: str) -> dict[str, Call]:
    """A peer gets a file for each batch, which suits it best. Ours is one file with a dynamic batch."""
    steps = steps_of(job) if name in _PEERS else pruned(job.case)

    @cache
    def standard() -> Run:
        return _in_onnxruntime(model_of(steps, "batch"))

    @cache
    def compiled() -> Run:
        model = blocksparse.onnx.compile(model_of(steps, "batch"), verbose=False)
        return _in_onnxruntime(model, blocksparse.onnx.InferenceSession)

    @cache
    def peer(batch: int) -> Run:
        return _PEERS[name](model_of(steps, batch))

    def call(load: Callable[[], Run], batch: int) -> Call:
        x = np.ascontiguousarray(images(batch).transpose(0, 3, 1, 2))
        return Call(lambda: load()(x), lambda y: [y])

    calls = {}
    for pass_name, batch in PASSES.items():
        if not pass_name.startswith("step"):
            calls[pass_name] = call(partial(peer, batch) if name in _PEERS else compiled, batch)
            calls[answer_to(pass_name)] = call(standard, batch)
    return calls
