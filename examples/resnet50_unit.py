"""Runs the first residual unit of a pretrained ResNet-50 on the CUDA kernels, and compares it with float64 in NumPy.

Each of its four convolutions is one call, with the batch norm, the residual and the ReLU inside. Needs no framework.
"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from resnet50_weights import EPSILON, REPOSITORY, Array, Convolution, Unit, load, units

from blocksparse import core
from blocksparse.core import _c_api
from blocksparse.lut import ChannelMap, Plan, Window

# The arrays' dtype, whether the tensor cores may round float32, and the tolerance. An element's error counts as a share
# of its own size plus the typical element's.
PRECISIONS = {"float32": ("float32", False, 1e-4), "tf32": ("float32", True, 2e-2), "float16": ("float16", False, 2e-2)}

Layer = Callable[[Convolution, Any, Any, bool], Any]  # (convolution, images, residual or None, has a ReLU)


def run_unit(unit: Unit, images: Any, layer: Layer) -> Any:
    branch = layer(unit.spatial, layer(unit.reduce, images, None, True), None, True)
    shortcut = images if unit.shortcut is None else layer(unit.shortcut, images, None, False)
    return layer(unit.expand, branch, shortcut, True)


def in_numpy(convolution: Convolution, images: Array, residual: Array | None, has_relu: bool) -> Array:
    size, stride = convolution.size, convolution.stride
    padded = np.pad(images, [(0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (size, size), axis=(1, 2))[:, ::stride, ::stride]
    sums = np.tensordot(windows, convolution.filter.astype(np.float64), axes=([3, 4, 5], [1, 2, 3]))
    deviation = np.sqrt(convolution.variance.astype(np.float64) + EPSILON)
    result: Array = (sums - convolution.mean) / deviation * convolution.gamma + convolution.beta
    if residual is not None:
        result += residual
    return np.maximum(result, 0) if has_relu else result


def on_gpu(dtype: str, allow_tf32: bool, kernels: list[str]) -> Layer:
    """Notes in `kernels` which one each call gets."""
    upload = core.DeviceArray.from_numpy

    def layer(convolution: Convolution, images: Any, residual: Any, has_relu: bool) -> Any:
        outputs, inputs = convolution.filter.shape[:2]
        geometry = Window((convolution.size,) * 2, convolution.stride, padding="half").on(images.shape[1:3])
        plan = core.CorePlan(Plan(ChannelMap.grouped(inputs, outputs, 1), geometry))
        call = {"batch": images.shape[0], "dtype": dtype, "allow_tf32": allow_tf32, "device": core.cuda_device()}
        kernels.append(plan.explain_cuda("fprop", **call).kernel)
        scale = convolution.gamma / np.sqrt(convolution.variance + EPSILON)
        return plan.run(
            "fprop",
            images,
            upload(convolution.filter.astype(dtype).ravel()),  # one block's weights lie in PyTorch's order
            scale=upload(scale),
            bias=upload(convolution.beta - scale * convolution.mean),
            residual=residual,
            activation="relu" if has_relu else None,
            allow_tf32=allow_tf32,
        )

    return layer


def check(unit: Unit, images: Array) -> bool:
    want = run_unit(unit, images.astype(np.float64), in_numpy)
    sizes, is_right = np.abs(want) + np.sqrt(np.mean(np.square(want))), True
    print(f"{unit.name} on images of shape {images.shape}, on {core.cuda_device()}")
    for name, (dtype, allow_tf32, tolerance) in PRECISIONS.items():
        kernels: list[str] = []
        got = run_unit(unit, core.DeviceArray.from_numpy(images.astype(dtype)), on_gpu(dtype, allow_tf32, kernels))
        error = np.max(np.abs(got.numpy() - want) / sizes)
        is_right &= bool(error < tolerance)
        verdict = "ok" if error < tolerance else "FAILED"
        print(f"{name:8} worst element off by {error:.1e} (limit {tolerance:.0e}) {verdict}: {', '.join(kernels)}")
    return is_right


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("weights", nargs="?", type=Path, help=f"a safetensors file with layer1.0.*; the default is {REPOSITORY}")
    add("--core-library", type=Path, metavar="FILE", help="another build of the core, such as the shim's")
    add("--batch", type=int, default=2)
    add("--size", type=int, default=56, help="the images' height and width")
    options = parser.parse_args(arguments)
    if min(options.batch, options.size) < 1:
        parser.error("--batch and --size must be 1 or more")
    if options.core_library:
        _c_api.CORE_LIBRARY = options.core_library.resolve()

    unit = next(units(load(options.weights)))
    shape = options.batch, options.size, options.size, unit.reduce.filter.shape[1]
    images = np.maximum(np.random.default_rng(0).standard_normal(shape), 0).astype(np.float16)  # as after a ReLU
    try:
        return 0 if check(unit, images) else 1
    except core.UnavailableError as problem:
        sys.exit(f"the CUDA kernels cannot run here: {problem}")


if __name__ == "__main__":
    sys.exit(main())
