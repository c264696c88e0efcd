"""The three passes on NumPy arrays, through the core's C API and without TensorFlow."""

import ctypes
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _c_api
from ._c_api import DTYPES, PASSES, Call, Tensors, Threads, core
from .lut import Plan
from .lut.integers import integer

Array = NDArray[Any]


def available_isas() -> list[str]:
    """The instruction sets that this processor runs, best first."""
    return str(core().bs_cpu_available_isas().decode()).split()


def current_isa() -> str:
    return _c_api.read_text(core().bs_cpu_isa)


def force_isa(name: str | None) -> None:
    """Holds the whole process to one instruction set; None restores the default."""
    core().bs_cpu_force_isa(None if name is None else name.encode())


class CorePlan:
    """A plan that the core has validated. Images are (batch, *image, channels), or channels first on request."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.handle = ctypes.c_void_p()
        channels, image = plan.channel_bytes, plan.image_bytes
        core().bs_plan_create(channels, len(channels), image, len(image), self.handle)
        weakref.finalize(self, core().bs_plan_destroy, self.handle)

    def explain(self, pass_name: str, *, batch: int, dtype: Any, channels_last: bool, threads: int) -> str:
        call = make_call(pass_name, dtype, channels_last, batch)
        return _c_api.read_text(core().bs_cpu_explain, self.handle, call, threads)

    def shapes(self, pass_name: str, batch: int, channels_last: bool) -> tuple[tuple[int, ...], ...]:
        """The shapes of a pass's source, operand and result."""

        def image(channels: int, size: tuple[int, ...]) -> tuple[int, ...]:
            return (batch, *size, channels) if channels_last else (batch, channels, *size)

        inputs = image(self.plan.channel_map.in_channels, self.plan.geometry.input_size)
        outputs = image(self.plan.channel_map.out_channels, self.plan.geometry.output_size)
        weights = (self.plan.weight_count,)
        orders = (inputs, weights, outputs), (outputs, weights, inputs), (inputs, outputs, weights)
        return orders[_choice("pass", pass_name, PASSES)]

    def run(
        self,
        pass_name: str,
        source: Array,
        operand: Array,
        *,
        bias: Array | None = None,
        relu: bool = False,
        channels_last: bool = True,
        threads: int | None = None,
        out: Array | None = None,
    ) -> Array:
        """Pass fprop takes (input, filter), bprop (output gradient, filter) and updat (input, output gradient)."""
        batch = len(source)
        call = make_call(pass_name, source.dtype, channels_last, batch, relu)
        source_shape, operand_shape, result_shape = self.shapes(pass_name, batch, channels_last)
        result = np.empty(result_shape, source.dtype) if out is None else out
        bias_shape = (result_shape[-1 if channels_last or pass_name == "updat" else 1],)
        threads = len(os.sched_getaffinity(0)) if threads is None else integer("threads", threads, 1, 1024)
        scratch_bytes = ctypes.c_size_t()
        core().bs_cpu_scratch_bytes(self.handle, call, threads, scratch_bytes)
        scratch = _host_scratch(scratch_bytes.value)
        tensors = Tensors(
            _address("source", source, source_shape, source.dtype),
            _address("operand", operand, operand_shape, source.dtype),
            None if bias is None else _address("bias", bias, bias_shape, source.dtype),
            _address("out", result, result_shape, source.dtype),
            scratch.ctypes.data,
            scratch.size,
        )
        with ThreadPoolExecutor(threads) as pool:
            submit = _c_api.Submit(lambda _, task, argument: pool.submit(task, argument))
            core().bs_cpu_run(self.handle, call, tensors, Threads(threads, None, submit))
        return result


def make_call(pass_name: str, dtype: Any, channels_last: bool, batch: int, relu: bool = False) -> Call:
    dtype_name = dtype if isinstance(dtype, str) else getattr(dtype, "name", None) or np.dtype(dtype).name
    return Call(_choice("pass", pass_name, PASSES), _choice("dtype", dtype_name, DTYPES), channels_last, relu, batch)


def _host_scratch(size: int) -> Array:
    return np.empty(size, np.uint8)


def _choice(name: str, value: str, allowed: tuple[str, ...]) -> int:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(allowed)}, got {value!r}")
    return allowed.index(value)


def _address(name: str, array: Array, shape: tuple[int, ...], dtype: np.dtype[Any]) -> int:
    if array.shape != shape or array.dtype != dtype or not dtype.isnative:
        raise ValueError(f"{name} must be {dtype.name} of shape {shape}, got {array.dtype} of shape {array.shape}")
    if not array.flags.c_contiguous:
        raise ValueError(f"{name} must be C-contiguous, got strides {array.strides}")
    return array.ctypes.data
