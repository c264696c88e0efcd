"""The three passes of one small layer on each back end that this machine has, and their distance from the reference."""

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import core
from .core import _reference
from .lut import ChannelMap, CudnnRule, Plan, Window

Array = NDArray[Any]

_MAP = ChannelMap([(range(16), range(16)), (range(8, 24), range(16, 32)), (range(16, 32), range(8, 24))])
_GEOMETRY = Window((1, 3, 3), (1, 2, 1), padding="same").on((1, 9, 11))
_PLAN = Plan(_MAP, _GEOMETRY)


def _eighths(*shape: int) -> Array:
    """Exact in tf32, and their sums in float32."""
    return np.random.default_rng(shape).integers(-8, 9, shape).astype(np.float32) / np.float32(8)


_INPUTS = _eighths(2, _MAP.in_channels, *_GEOMETRY.input_size)
_GRADIENT = _eighths(2, _MAP.out_channels, *_GEOMETRY.output_size)
_KERNEL = _eighths(_PLAN.weight_count)
_PASSES = {"fprop": (_INPUTS, _KERNEL), "bprop": (_GRADIENT, _KERNEL), "updat": (_INPUTS, _GRADIENT)}


def relative_error(results: list[Array]) -> float:
    """The worst of the three passes, against each one's largest value. NaN if a result holds one."""
    expected = [
        _reference.fprop(_MAP, _GEOMETRY, _KERNEL, _INPUTS),
        _reference.bprop(_MAP, _GEOMETRY, _KERNEL, _GRADIENT),
        _reference.updat(_MAP, _GEOMETRY, _INPUTS, _GRADIENT),
    ]
    pairs = zip(results, expected, strict=True)
    return float(np.max([np.abs(got - want).max() / np.abs(want).max() for got, want in pairs]))


def back_ends() -> Iterator[tuple[str, Callable[[], list[Array]]]]:
    """TensorFlow's come last, so that the core's are known even if its ops do not load."""
    for isa in core.available_isas():
        yield f"CPU, {isa}", partial(_on_cpu, isa)
    for device in range(core.cuda_status().device_count):
        yield f"GPU {device}, CUDA", partial(_on_gpu, device, cudnn=False)
        if _has_cudnn():
            yield f"GPU {device}, cuDNN", partial(_on_gpu, device, cudnn=True)
    if importlib.util.find_spec("tensorflow"):
        import tensorflow as tf

        from . import tensorflow  # noqa: F401 (a build that does not fit fails once, here)

        gpus = tf.config.get_visible_devices("GPU") if core.cuda_architectures() else []
        for name in ("CPU", *(f"GPU:{index}" for index in range(len(gpus)))):
            yield f"TensorFlow, {name}", partial(_in_tensorflow, name, xla=False)
            yield f"XLA, {name}", partial(_in_tensorflow, name, xla=True)


def _has_cudnn() -> bool:
    try:
        return bool(core.cudnn_version())
    except core.UnavailableError:
        return False


def _on_cpu(isa: str) -> list[Array]:
    plan = core.CorePlan(_PLAN)
    core.force_isa(isa)
    try:
        return [plan.run(name, *arrays, channels_last=False) for name, arrays in _PASSES.items()]
    finally:
        core.force_isa(None)


def _on_gpu(device: int, cudnn: bool) -> list[Array]:
    plan = core.CorePlan(Plan(_MAP, _GEOMETRY, CudnnRule(1, 1, 1)) if cudnn else _PLAN)
    results = []
    for name, arrays in _PASSES.items():
        copies = [core.DeviceArray.from_numpy(array, device) for array in arrays]
        results.append(plan.run(name, *copies, channels_last=False, allow_tf32=True).numpy())
        if cudnn and not (report := core.last_cudnn_report()).calls:
            raise RuntimeError(f"{name} fell back to our kernels: {report.text}")
    return results


def _in_tensorflow(device: str, xla: bool) -> list[Array]:
    import tensorflow as tf

    from .tensorflow import Convolution

    convolution = Convolution.for_plan(_PLAN, "channels_first")

    @tf.function(jit_compile=xla, autograph=False)
    def step(inputs: tf.Tensor, kernel: tf.Tensor, gradient: tf.Tensor) -> list[tf.Tensor]:
        outputs = convolution.fprop(inputs, kernel)
        return [outputs, *tf.gradients(outputs, [inputs, kernel], gradient)]

    with tf.device(device):
        return [result.numpy() for result in step(*map(tf.constant, (_INPUTS, _KERNEL, _GRADIENT)))]
