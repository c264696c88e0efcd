"""A validated plan, and the calls that run on it."""

import ctypes
import os
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from ..lut import Plan
from ..lut.integers import integer
from . import _c_api, _cpu
from ._c_api import PASSES, Call, CudaContext, Tensors, Threads, core, make_call
from ._cuda import (
    H100,
    CudaChoice,
    CudaDevice,
)
from ._cudnn import CudnnReport, context_with, last_cudnn_report
from ._cudnn_options import DEFAULT_PREFERENCE, DEFAULT_WORKSPACE_BYTE_LIMIT
from ._device_array import DeviceArray, DeviceMemory
from ._views import View, stream_handle, view_of


class PreparedWeights:
    """Keeps what calls make of one filter. Pass it to each of them for as long as the filter's values stay the same.

    >>> PreparedWeights().packings
    0
    """

    def __init__(self) -> None:
        self.handle = ctypes.c_void_p()
        core().bs_prepared_create(self.handle)
        weakref.finalize(self, core().bs_prepared_destroy, self.handle)

    def __reduce__(self) -> Any:
        return type(self), ()  # a copy starts empty

    @property
    def packings(self) -> int:
        """How many times a call has had to pack or fold something."""
        return int(core().bs_prepared_packings(self.handle))


class _Arguments(NamedTuple):
    """A checked call. It holds the arrays, so that the views stay valid."""

    call: Call
    arrays: dict[str, Any]
    views: dict[str, View]
    result_shape: tuple[int, ...]
    slope: float
    prepared: PreparedWeights | None

    def tensors(self, scratch: int, scratch_bytes: int) -> Tensors:
        addresses = {name: view.address for name, view in self.views.items()}
        tensors = Tensors(*map(addresses.get, ("source", "operand", "bias", "out")), scratch, scratch_bytes)
        tensors.scale, tensors.residual, tensors.slope = addresses.get("scale"), addresses.get("residual"), self.slope
        tensors.wide_vectors = any(view.dtype != self.views["source"].dtype for view in self.views.values())
        tensors.prepared = self.prepared.handle if self.prepared else None
        return tensors

    def add_result(self, result: Any) -> None:
        self.arrays["out"], self.views["out"] = result, view_of("out", result)


class CorePlan:
    """A plan that the core has validated. Images are (batch, *image, channels), or channels first on request.

    >>> from blocksparse.lut import ChannelMap, Plan, Window
    >>> CorePlan(Plan(ChannelMap.grouped(8, 4, 2), Window(3).on(10))).shapes("fprop", batch=2)
    ((2, 10, 8), (48,), (2, 8, 4))
    """

    def __init__(self, plan: Plan) -> None:
        if not isinstance(plan, Plan):
            raise TypeError(f"plan must be a blocksparse.lut.Plan, got {type(plan).__name__}")
        self.plan = plan
        self.handle = ctypes.c_void_p()
        channels, image = plan.channel_bytes, plan.image_bytes
        core().bs_plan_create(channels, len(channels), image, len(image), self.handle)
        weakref.finalize(self, core().bs_plan_destroy, self.handle)
        core().bs_plan_set_routes(self.handle, plan.route_bytes, len(plan.route_bytes))

    def __reduce__(self) -> Any:
        return type(self), (self.plan,)  # a copy of the handle would outlive its plan

    def explain(self, pass_name: str, *, batch: int, dtype: Any, channels_last: bool = True, threads: int = 1) -> str:
        """One line on the CPU's kernel and tiling."""
        call = make_call(pass_name, dtype, channels_last, integer("batch", batch, 0, 2**63 - 1))
        return _c_api.read_text(core().bs_cpu_explain, self.handle, call, threads)

    def explain_cuda(
        self,
        pass_name: str,
        *,
        batch: int,
        dtype: Any,
        channels_last: bool = True,
        allow_tf32: bool = False,
        device: CudaDevice = H100,
    ) -> CudaChoice:
        """Which of our kernels the described GPU would get, were cuDNN left out. Needs no GPU, driver or CUDA code."""
        call = make_call(pass_name, dtype, channels_last, integer("batch", batch, 1, 2**63 - 1))
        description, answer = _description(device), _c_api.CudaAnswer()
        core().bs_cuda_explain(self.handle, call, description, bool(allow_tf32), answer)
        return CudaChoice(answer.kernel.decode(), answer.text.decode(), answer.flops, answer.bytes)

    def explain_cudnn(
        self,
        pass_name: str,
        *,
        batch: int,
        dtype: Any,
        properties: str,
        channels_last: bool = True,
        allow_tf32: bool = False,
        device: CudaDevice = H100,
        cudnn_prefer: str = DEFAULT_PREFERENCE,
        workspace_byte_limit: int = DEFAULT_WORKSPACE_BYTE_LIMIT,
        deterministic: bool = False,
    ) -> CudnnReport:
        """Has cuDNN plan the routed blocks for the GPU that `properties`, its own JSON, describes. Needs no GPU.

        Nothing is timed, so "autotune" shows the candidate with the largest workspace.
        """
        call = make_call(pass_name, dtype, channels_last, integer("batch", batch, 1, 2**63 - 1))
        context = context_with(allow_tf32, cudnn_prefer, workspace_byte_limit, deterministic)
        core().bs_cudnn_explain(self.handle, call, context, _description(device), properties.encode())
        return last_cudnn_report()

    def shapes(self, pass_name: str, batch: int, channels_last: bool = True) -> tuple[tuple[int, ...], ...]:
        """The shapes of a pass's source, operand and result."""

        def image(channels: int, size: tuple[int, ...]) -> tuple[int, ...]:
            return (batch, *size, channels) if channels_last else (batch, channels, *size)

        inputs = image(self.plan.channel_map.in_channels, self.plan.geometry.input_size)
        outputs = image(self.plan.channel_map.out_channels, self.plan.geometry.output_size)
        weights = (self.plan.weight_count,)
        orders = (inputs, weights, outputs), (outputs, weights, inputs), (inputs, outputs, weights)
        return orders[_c_api.choice("pass", pass_name, PASSES)]

    def run(
        self,
        pass_name: str,
        source: Any,
        operand: Any,
        *,
        bias: Any = None,
        relu: bool = False,
        channels_last: bool = True,
        out: Any = None,
        threads: int | None = None,
        allow_tf32: bool = False,
        stream: int | None = None,
        cudnn_prefer: str = DEFAULT_PREFERENCE,
        workspace_byte_limit: int = DEFAULT_WORKSPACE_BYTE_LIMIT,
        deterministic: bool = False,
        scale: Any = None,
        residual: Any = None,
        activation: str | None = None,
        negative_slope: float = 0.2,
        prepared: PreparedWeights | None = None,
    ) -> Any:
        """Pass fprop takes (input, filter), bprop (output gradient, filter) and updat (input, output gradient).

        Returns `out`, or else a new NumPy array or `DeviceArray`. `threads` is for the CPU. On a GPU the pass is only
        queued; `bind` explains the arguments from `allow_tf32` on.
        """
        context = context_with(allow_tf32, cudnn_prefer, workspace_byte_limit, deterministic)
        optional = {"bias": bias, "scale": scale, "residual": residual, "out": out}
        arguments = self._check(
            pass_name, source, operand, optional, _activation(relu, activation), negative_slope, prepared, channels_last
        )
        if arguments.views["source"].on_gpu:
            if threads is not None:
                raise ValueError("threads is for NumPy arrays, but these are on a GPU")
            return BoundPass(self, arguments, context, stream)()
        if stream is not None:
            raise ValueError("stream is for arrays on a GPU, but these are NumPy arrays")
        return self._run_on_cpu(arguments, threads)

    def bind(
        self,
        pass_name: str,
        source: Any,
        operand: Any,
        *,
        bias: Any = None,
        relu: bool = False,
        channels_last: bool = True,
        out: Any = None,
        allow_tf32: bool = False,
        stream: int | None = None,
        cudnn_prefer: str = DEFAULT_PREFERENCE,
        workspace_byte_limit: int = DEFAULT_WORKSPACE_BYTE_LIMIT,
        deterministic: bool = False,
        scale: Any = None,
        residual: Any = None,
        activation: str | None = None,
        negative_slope: float = 0.2,
        prepared: PreparedWeights | None = None,
    ) -> "BoundPass":
        """Checks a pass on GPU arrays and allocates for it once, for callers that repeat it or capture it in a graph.

        `allow_tf32` lets the tensor cores round float32 operands to 10 bits. `stream` is a handle, which must outlive
        the result of this method; the default is the first stream that an array names, or else the default stream.
        Where arrays name other streams, each call waits for those before the pass, and for the pass before it returns.
        docs/cudnn.md explains `cudnn_prefer` and `workspace_byte_limit`; `deterministic` turns autotuning off.
        """
        context = context_with(allow_tf32, cudnn_prefer, workspace_byte_limit, deterministic)
        optional = {"bias": bias, "scale": scale, "residual": residual, "out": out}
        arguments = self._check(
            pass_name, source, operand, optional, _activation(relu, activation), negative_slope, prepared, channels_last
        )
        if not arguments.views["source"].on_gpu:
            raise ValueError("bind is for arrays on a GPU, but these are NumPy arrays; use run")
        return BoundPass(self, arguments, context, stream)

    def _check(
        self,
        pass_name: str,
        source: Any,
        operand: Any,
        optional: dict[str, Any],
        activation: int,
        slope: float,
        prepared: PreparedWeights | None,
        channels_last: bool,
    ) -> _Arguments:
        arrays = {"source": source, "operand": operand}
        arrays |= {name: array for name, array in optional.items() if array is not None}
        views = {name: view_of(name, array) for name, array in arrays.items()}
        first = views["source"]
        batch = first.shape[0] if first.shape else 1
        call = make_call(pass_name, first.dtype, channels_last, batch)
        call.activation, out = activation, optional["out"]
        if pass_name == "updat" and (activation or arrays.keys() & {"bias", "scale", "residual"}):
            raise ValueError("updat takes neither bias nor relu, nor any other part of an epilogue")
        shapes = dict(zip(("source", "operand", "out"), self.shapes(pass_name, batch, channels_last), strict=True))
        shapes["residual"] = shapes["out"]
        vector = views.get("bias") or views.get("scale") or first
        is_wide = first.dtype.itemsize == 2 and vector.dtype == np.float32
        dtypes = dict.fromkeys(("bias", "scale"), vector.dtype) if is_wide else {}
        shapes["bias"] = shapes["scale"] = (shapes["out"][-1 if channels_last or pass_name == "updat" else 1],)
        for name, view in views.items():
            if view.on_gpu != first.on_gpu:
                raise ValueError(f"{name} must be on the {'GPU' if first.on_gpu else 'host'}, as source is")
            dtype = dtypes.get(name, first.dtype)
            if (view.dtype, view.shape) != (dtype, shapes[name]):
                raise ValueError(
                    f"{name} must be {dtype} of shape {shapes[name]}, got {view.dtype} of shape {view.shape}"
                )
            if out is not None and name != "out" and view.overlaps(views["out"]):
                raise ValueError(f"out must not overlap {name}")
        if out is not None and views["out"].read_only:
            raise ValueError("out is read-only")
        return _Arguments(call, arrays, views, shapes["out"], float(slope), prepared)

    def _run_on_cpu(self, arguments: _Arguments, threads: int | None) -> Any:
        threads = len(os.sched_getaffinity(0)) if threads is None else integer("threads", threads, 1, 1024)
        if "out" not in arguments.arrays:
            arguments.add_result(np.empty(arguments.result_shape, arguments.views["source"].dtype))
        scratch_bytes = ctypes.c_size_t()
        core().bs_cpu_scratch_bytes(self.handle, arguments.call, threads, scratch_bytes)
        scratch = _cpu.scratch(scratch_bytes.value)
        tensors = arguments.tensors(scratch.ctypes.data, scratch.size)
        with ThreadPoolExecutor(threads) as pool:
            submit = _c_api.Submit(lambda _, task, argument: pool.submit(task, argument))
            core().bs_cpu_run(self.handle, arguments.call, tensors, Threads(threads, None, submit))
        return arguments.arrays["out"]


class BoundPass:
    """A pass on fixed GPU arrays, from `CorePlan.bind`. A call queues it and returns its result.

    >>> from blocksparse.lut import ChannelMap, Plan, Window
    >>> plan = CorePlan(Plan(ChannelMap.depthwise(1), Window(2).on(3)))
    >>> forward = plan.bind("fprop", *map(DeviceArray.from_numpy, [np.ones((1, 3, 1)), np.ones(2)]))  # doctest: +SKIP
    >>> forward().numpy().ravel()  # doctest: +SKIP
    array([2., 2.])
    """

    def __init__(self, plan: CorePlan, arguments: _Arguments, context: CudaContext, stream: int | None) -> None:
        self._plan, self._arguments = plan, arguments
        device = _common_device(arguments.views)
        if "out" not in arguments.arrays:
            arguments.add_result(DeviceArray(arguments.result_shape, arguments.views["source"].dtype, device))
        named = dict.fromkeys(view.stream for view in arguments.views.values() if view.stream is not None)
        own = next(iter(named), 0) if stream is None else stream_handle("stream", stream)
        self._context = context
        context.stream, context.device = own, device
        self._other_streams = [CudaContext(stream=other, device=device) for other in named if other != own]
        scratch_bytes = ctypes.c_size_t()
        core().bs_cuda_scratch_bytes(plan.handle, arguments.call, self._context, scratch_bytes)
        try:
            self._scratch = DeviceMemory(self._context, scratch_bytes.value)
        except MemoryError:
            if not plan.plan.routing.calls:
                raise
            self._scratch = DeviceMemory(self._context, 0)  # each call then takes what there is room for
        self._tensors = arguments.tensors(self._scratch.address, self._scratch.size)

    def __call__(self) -> Any:
        if not self._scratch.free.alive:
            raise ValueError("the pass has been closed")
        for context in self._other_streams:
            core().bs_cuda_synchronize(context)
        core().bs_cuda_run(self._plan.handle, self._arguments.call, self._tensors, self._context)
        if self._other_streams:  # their owners may reuse or free the arrays as soon as we return
            core().bs_cuda_synchronize(self._context)
        if self._plan.plan.routing.calls and (warning := last_cudnn_report().warning):
            warnings.warn(warning, RuntimeWarning, stacklevel=2)
        return self._arguments.arrays["out"]

    def close(self) -> None:
        """Frees the scratch now, so that the stream may be destroyed while this object lives."""
        self._scratch.free()


def _activation(relu: bool, activation: str | None) -> int:
    if relu and activation not in (None, "relu"):
        raise ValueError(f"relu=True contradicts activation={activation!r}")
    return _c_api.choice("activation", "relu" if relu else activation, _c_api.ACTIVATIONS)


def _description(device: CudaDevice) -> _c_api.CudaDescription:
    if not isinstance(device, CudaDevice):
        raise TypeError(f"device must be a CudaDevice, such as H100 or cuda_device(0), got {device!r}")
    return _c_api.CudaDescription(*map(integer, device._fields, device))


def _common_device(views: dict[str, View]) -> int:
    devices = {}
    for name, view in views.items():
        if view.address:
            ordinal = ctypes.c_int32()
            try:
                core().bs_cuda_device_of(view.address, ordinal)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
            devices[name] = ordinal.value
    if len(set(devices.values())) > 1:
        places = ", ".join(f"{name} on {device}" for name, device in devices.items())
        raise ValueError(f"the arrays must be on one GPU, got {places}")
    return next(iter(devices.values()), 0)
