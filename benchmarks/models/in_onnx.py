"""The stock ONNX file in ONNX Runtime and in OpenVINO, and the compiled one in ONNX Runtime. None trains."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from importlib import metadata
from typing import Any

import numpy as np
import onnxruntime
from onnx import ModelProto
from onnxruntime.tools.onnx_model_utils import make_dim_param_fixed

import blocksparse.onnx

from ..problem import Array, Call
from .case import IMAGE, PASSES, Job, answer_to, images
from .networks import pruned, steps_of
from .onnx_models import model_of
from .quantising import by_nncf, by_onnxruntime, import_openvino

Run = Callable[[Array], Array]

_threads = 1


def configure(threads: int) -> dict[str, str]:
    global _threads
    _threads = threads
    return {name: metadata.version(name) for name in ("onnxruntime", "openvino", "nncf")}


def _in_onnxruntime(model: ModelProto, kind: Any = onnxruntime.InferenceSession, fuses: bool = True) -> Run:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = _threads
    if not fuses:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = kind(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return lambda x: session.run(None, {"images": x})[0]


def _in_openvino(job: Job, batch: int) -> Run:
    core = import_openvino().Core()
    if job.case.int8:
        (model := by_nncf(replace(job.case, density=None))).reshape([batch, IMAGE[2], *IMAGE[:2]])
    else:
        model = core.read_model(model_of(steps_of(job), batch).SerializeToString())
    # Left to itself, it takes bfloat16 where the processor has it.
    options = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": _threads}
    request = core.compile_model(model, "CPU", options).create_infer_request()
    return lambda x: request.infer([x], share_inputs=True)[0]


def _stock_in_onnxruntime(job: Job, batch: int) -> Run:
    if not job.case.int8:
        return _in_onnxruntime(model_of(steps_of(job), batch))
    model = by_onnxruntime(replace(job.case, density=None))
    make_dim_param_fixed(model.graph, "batch", batch)
    return _in_onnxruntime(model)


_PEERS: dict[str, Callable[[Job, int], Run]] = {"onnxruntime": _stock_in_onnxruntime, "openvino": _in_openvino}


def build(job: Job, name: str) -> dict[str, Call]:
    """A peer gets a file for each batch, which suits it best. Ours is one file with a dynamic batch."""

    @cache
    def original() -> ModelProto:
        if name in _PEERS:
            return model_of(steps_of(job), "batch")
        return by_onnxruntime(job.case) if job.case.int8 else model_of(pruned(job.case), "batch")

    @cache
    def standard() -> Run:
        """Unfused in int8, since the runtime's fused kernels saturate on some processors."""
        return _in_onnxruntime(original(), fuses=not job.case.int8)

    @cache
    def compiled() -> Run:
        return _in_onnxruntime(blocksparse.onnx.compile(original(), verbose=False), blocksparse.onnx.InferenceSession)

    @cache
    def peer(batch: int) -> Run:
        return _PEERS[name](job, batch)

    def call(load: Callable[[], Run], batch: int) -> Call:
        x = np.ascontiguousarray(images(batch).transpose(0, 3, 1, 2))
        return Call(lambda: load()(x), lambda y: [y])

    calls = {}
    for pass_name, batch in PASSES.items():
        if not pass_name.startswith("step"):
            calls[pass_name] = call(partial(peer, batch) if name in _PEERS else compiled, batch)
            calls[answer_to(pass_name)] = call(standard, batch)
    return calls
