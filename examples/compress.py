"""Makes the hub's ResNet-50 faster than dense int8, from a folder of photos. Needs no framework and no labels."""

import argparse
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from resnet50_weights import DEVIATION, EPSILON, MEAN, Array, Convolution, Weights, load, stem, units

from blocksparse import cli

DENSITY = 0.6


def onnx_model(weights: Weights, size: int = 224) -> onnx.ModelProto:
    """What an exporter would write, with each batch norm folded into its convolution."""
    nodes, constants = list[onnx.NodeProto](), list[onnx.TensorProto]()

    def add(kind: str, name: str, inputs: list[str], *arrays: Array, **attributes: object) -> str:
        own = [numpy_helper.from_array(array.astype(np.float32), f"{name}.{n}") for n, array in enumerate(arrays)]
        constants.extend(own)
        nodes.append(helper.make_node(kind, inputs + [tensor.name for tensor in own], [name], name, **attributes))
        return name

    def convolve(x: str, layer: Convolution) -> str:
        gains = layer.gamma / np.sqrt(layer.variance + EPSILON)
        arrays = layer.filter * gains[:, None, None, None], layer.beta - layer.mean * gains
        return add("Conv", layer.name, [x], *arrays, strides=[layer.stride] * 2, pads=[layer.size // 2] * 4)

    def relu(x: str) -> str:
        return add("Relu", f"{x}.relu", [x])

    x = add(
        "MaxPool", "maxpool", [relu(convolve("x", stem(weights)))], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4
    )
    for unit in units(weights):
        branch = convolve(relu(convolve(relu(convolve(x, unit.reduce)), unit.spatial)), unit.expand)
        x = relu(add("Add", unit.name, [branch, convolve(x, unit.shortcut) if unit.shortcut else x]))
    x = add("Flatten", "flatten", [add("GlobalAveragePool", "pool", [x])])
    add("Gemm", "logits", [x], weights["fc.weight"], weights["fc.bias"], transB=1)
    images = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 3, size, size])
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", len(weights["fc.bias"])])
    graph = helper.make_graph(nodes, "resnet50", [images], [logits], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder with a few hundred, of many kinds of things")
    parser.add_argument("--density", type=float, default=DENSITY)
    parser.add_argument("--weights", type=Path, help="a safetensors file; the default is a download")
    parser.add_argument("--output", type=Path, default=Path("build/compress"), help="the folder for the models")
    options = parser.parse_args()
    if not options.photos.is_dir():
        parser.error(f"{options.photos} is not a folder")
    options.output.mkdir(parents=True, exist_ok=True)
    onnx.save(onnx_model(load(options.weights)), dense := options.output / "resnet50.onnx")
    words = ["compress", dense, "--calibration", options.photos, "--mean", *MEAN, "--std", *DEVIATION]
    words += ["--density", options.density, "-o", options.output / "fast.onnx"]
    words += ["--standard", options.output / "standard.onnx"]
    print("blocksparse", *words, flush=True)
    return cli.main(list(map(str, words)))


if __name__ == "__main__":
    sys.exit(main())
