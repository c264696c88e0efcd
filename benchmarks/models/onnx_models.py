"""A network's steps as an ONNX model of standard operators."""

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from .case import CLASSES, IMAGE, Step
from .rewriting import folded, with_padding_taken_in


def model_of(steps: list[Step], batch: int | str) -> ModelProto:
    """A name stands for a dynamic batch."""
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
        nodes.append(helper.make_node(operator, operands, [name], name, **attributes))
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, size)]
        for name, size in [("images", (batch, IMAGE[2], *IMAGE[:2])), (steps[-1].name, (batch, CLASSES))]
    ]
    graph = helper.make_graph(nodes, "network", *ends, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
