"""The stock network as an ONNX graph, in ONNX Runtime and in OpenVINO. Neither trains."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from ..problem import Array, Call
from .case import CLASSES, PASSES, Job, Step, images
from .rewriting import folded, with_padding_taken_in

sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # or the import would report itself to Intel

import openvino  # noqa: E402

_threads = 1


def configure(threads: int) -> dict[str, str]:
    global _threads
    _threads = threads
    return {"onnxruntime": onnxruntime.__version__, "openvino": openvino.__version__.partition("-")[0]}


def _graph(steps: list[Step], shape: tuple[int, ...]) -> bytes:
    nodes, constants = [], []
    for name, kind, inputs, options, weights in with_padding_taken_in(folded(steps)):
        values = [np.array(0, np.float32), np.array(6, np.float32)] if kind == "relu6" else weights
        constants += [numpy_helper.from_array(value, f"{name}/{index}") for index, value in enumerate(values)]
        window = options and {
            "kernel_shape": options["size"],
            "strides": options["strides"],
            "pads": np.transpose(options["padding"]).ravel().tolist(),
        }
        operator, attributes = {
            "conv": ("Conv", window | {"group": options.get("groups")}),
            "max pool": ("MaxPool", window),
            "relu": ("Relu", {}),
            "relu6": ("Clip", {}),
            "add": ("Add", {}),
            "mean": ("Flatten", {}),
            "dense": ("Gemm", {"transB": 1}),
        }[kind]
        if kind == "mean":
            nodes.append(helper.make_node("GlobalAveragePool", inputs, inputs := [f"{name}/pooled"]))
        operands = [*inputs, *(f"{name}/{index}" for index in range(len(values)))]
        nodes.append(helper.make_node(operator, operands, [name], **attributes))
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, size)]
        for name, size in [("images", shape), (steps[-1].name, (shape[0], CLASSES))]
    ]
    graph = helper.make_graph(nodes, "network", *ends, constants)
    return bytes(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()
    )


def _in_onnxruntime(graph: bytes, x: Array) -> Callable[[], Any]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = _threads
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    return lambda: session.run(None, {"images": x})[0]


def _in_openvino(graph: bytes, x: Array) -> Callable[[], Any]:
    # Left to itself, it takes bfloat16 where the processor has it.
    options = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": _threads}
    core = openvino.Core()
    request = core.compile_model(core.read_model(graph), "CPU", options).create_infer_request()
    return lambda: request.infer([x], share_inputs=True)[0]


def build(job: Job, name: str) -> dict[str, Call]:
    def call(batch: int) -> Call:
        x = np.ascontiguousarray(images(batch).transpose(0, 3, 1, 2))
        load = _in_openvino if name == "openvino" else _in_onnxruntime
        return Call(load(_graph(job.steps, x.shape), x), lambda y: [y])

    return {pass_name: call(batch) for pass_name, batch in PASSES.items() if not pass_name.startswith("step")}
