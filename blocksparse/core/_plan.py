"""A validated plan, and the calls that run on it."""

import ctypes
import os
import weakref
from typing import Any, NamedTuple

import numpy as np

from ..lut import Plan
from ..lut.integers import integer
from . import _c_api, _cpu
from ._c_api import PASSES, Call, CudaContext, Threads, core, make_call
from ._cuda import H100, CudaChoice, CudaDevice
from ._cudnn import CudnnReport, context_with, last_cudnn_report
from ._cudnn_options import DEFAULT_PREFERENCE, DEFAULT_WORKSPACE_BYTE_LIMIT
from ._device_array import DeviceArray, DeviceMemory
from ._gpu_run import run_on_gpu, warn_of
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
    """A checked call. It holds the arrays and the prepared weights, so that its addresses stay valid."""

    call: Call
    arrays: dict[str, Any]
    views: dict[str, View]
    prepared: PreparedWeights | None

    @property
    def result_shape(self) -> tuple[int, ...]:
        return tuple(self.call.result.shape[: self.call.result.rank])

    def add(self, name: str, array: Any) -> None:
        view = view_of(name, array)
        self.arrays[name], self.views[name] = array, view
        self.call.set_tensor("result" if name == "out" else name, view.dtype, view.shape, view.address)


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
        tables = plan.channel_bytes, plan.image_bytes, plan.route_bytes
        window = None
        if plan.geometry.has_unread_padding:  # which the tables do not show, and which tells that it is not causal
            _, _, filter_size, strides, dilations, _ = zip(*plan.geometry.axes, strict=True)
            window = ctypes.pointer(_c_api.Window(filter_size, strides, dilations, plan.geometry.padding))
        core().bs_convolution_create(_c_api.ConvolutionSpec(*map(_c_api.bytes_of, tables), window), self.handle)
        weakref.finalize(self, core().bs_convolution_destroy, self.handle)

    def __reduce__(self) -> Any:
        return type(self), (self.plan,)  # a copy of the handle would outlive its plan

    def explain(
        self,
        pass_name: str,
        *,
        batch: int,
        dtype: Any,
        channels_last: bool = True,
        threads: int = 1,
        algorithm: str = "auto",
    ) -> str:
        """One line on the CPU's kernel and tiling."""
        call = self._describe(pass_name, dtype, channels_last, integer("batch", batch, 0, 2**63 - 1), algorithm)
        call.threads.count = threads
        return _c_api.read_text(core().bs_cpu_explain, self.handle, call)

    def _estimated_cycles(self, batch: int) -> float:
        """Of the CPU's forward pass, in float32 and channels last."""
        cycles = ctypes.c_double()
        core().bs_cpu_estimate(self.handle, self._describe("fprop", "float32", True, batch), cycles)
        return cycles.value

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
        call = self._describe(pass_name, dtype, channels_last, integer("batch", batch, 1, 2**63 - 1))
        call.cuda.allow_tf32, answer = bool(allow_tf32), _c_api.CudaAnswer()
        core().bs_cuda_explain(self.handle, call, _description(device), answer)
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

        Nothing is timed, so "autotune" shows the first of its candidates.
        """
        call = self._describe(pass_name, dtype, channels_last, integer("batch", batch, 1, 2**63 - 1))
        call.cuda = context_with(allow_tf32, cudnn_prefer, workspace_byte_limit, deterministic)
        core().bs_cudnn_explain(self.handle, call, _description(device), properties.encode())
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
        algorithm: str = "auto",
    ) -> Any:
        """Pass fprop takes (input, filter), bprop (output gradient, filter) and updat (input, output gradient).

        The first two give `activation(scale * sum + bias + residual)`, and keep what they make of the filter and the
        vectors in `prepared`. Returns `out`, or else a new NumPy array or `DeviceArray`. `algorithm` is as in the
        layers, and `threads` is for the CPU. On a GPU the pass is only queued; `bind` explains the arguments from
        `allow_tf32` to `deterministic`.
        """
        context = context_with(allow_tf32, cudnn_prefer, workspace_byte_limit, deterministic)
        optional = {"bias": bias, "scale": scale, "residual": residual, "out": out}
        call = make_call(pass_name, channels_last, algorithm)
        call.activation, call.slope = _activation(relu, activation), float(negative_slope)
        arguments = self._check(call, source, operand, optional, prepared)
        if arguments.views["source"].on_gpu:
            if threads is not None:
                raise ValueError("threads is for arrays on the host, but these are on a GPU")
            return BoundPass(self, arguments, context, stream)()
        if stream is not None:
            raise ValueError("stream is for arrays on a GPU, but these are on the host")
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
        algorithm: str = "auto",
    ) -> "BoundPass":
        """Checks a pass on GPU arrays and allocates for it once, for callers that repeat it or capture it in a graph.

        `allow_tf32` lets the tensor cores round float32 operands to 10 bits. `stream` is a handle, which must outlive
        the result of this method; the default is the first stream that an array names, or else the default stream.
        Where arrays name other streams, the pass waits for those and they for the pass, but the host for neither.
        docs/cudnn.md explains `cudnn_prefer` and `workspace_byte_limit`; `deterministic` turns all timing off.
        """
        context = context_with(allow_tf32, cudnn_prefer, workspace_byte_limit, deterministic)
        optional = {"bias": bias, "scale": scale, "residual": residual, "out": out}
        call = make_call(pass_name, channels_last, algorithm)
        call.activation, call.slope = _activation(relu, activation), float(negative_slope)
        arguments = self._check(call, source, operand, optional, prepared)
        if not arguments.views["source"].on_gpu:
            raise ValueError("bind is for arrays on a GPU, but these are on the host; use run")
        return BoundPass(self, arguments, context, stream)

    def _describe(self, pass_name: str, dtype: Any, channels_last: bool, batch: int, algorithm: str = "auto") -> Call:
        """A call whose tensors have no addresses."""
        call, shapes = make_call(pass_name, channels_last, algorithm), self.shapes(pass_name, batch, channels_last)
        for name, shape in zip(("source", "operand", "result"), shapes, strict=True):
            call.set_tensor(name, dtype, shape)
        return call

    def _check(
        self, call: Call, source: Any, operand: Any, optional: dict[str, Any], prepared: PreparedWeights | None
    ) -> _Arguments:
        """The core checks the shapes and dtypes, and gives those of the result."""
        call.prepared = prepared.handle if prepared else None
        arguments = _Arguments(call, {}, {}, prepared)
        given = {name: array for name, array in optional.items() if array is not None}
        for name, array in ({"source": source, "operand": operand} | given).items():
            arguments.add(name, array)
        on_gpu, out = arguments.views["source"].on_gpu, arguments.views.get("out")
        for name, view in arguments.views.items():
            if view.on_gpu != on_gpu:
                raise ValueError(f"{name} must be on the {'GPU' if on_gpu else 'host'}, as source is")
            # The core would say so only when a bound pass is called.
            if out is not None and name != "out" and view.overlaps(out):
                raise ValueError(f"out must not overlap {name}")
        if out is not None and out.read_only:
            raise ValueError("out is read-only")
        core().bs_infer_result(self.handle, call)
        return arguments

    def _run_on_cpu(self, arguments: _Arguments, threads: int | None) -> Any:
        threads = len(os.sched_getaffinity(0)) if threads is None else integer("threads", threads, 1, 1024)
        if "out" not in arguments.arrays:
            arguments.add("out", np.empty(arguments.result_shape, arguments.views["source"].dtype))
        call = arguments.call
        # A callback into Python would swallow a Ctrl-C.
        call.threads = Threads(threads, None, ctypes.cast(core().bs_cpu_start_thread, _c_api.Submit))
        scratch = _cpu.scratch(_c_api.scratch_bytes(self.handle, call))
        call.scratch, call.scratch_bytes = scratch.ctypes.data, scratch.size
        core().bs_run(self.handle, call)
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
            arguments.add("out", DeviceArray(arguments.result_shape, arguments.views["source"].dtype, device))
        named = dict.fromkeys(view.stream for view in arguments.views.values() if view.stream is not None)
        own = next(iter(named), 0) if stream is None else stream_handle("stream", stream)
        self._context = context
        context.stream, context.device = own, device
        self._own_stream, self._other_streams = own, [other for other in named if other != own]
        arguments.call.backend, arguments.call.cuda = _c_api.CUDA, context
        self._allocate_scratch(may_fail=bool(plan.plan.routing.calls))
        self._has_run = False

    def _allocate_scratch(self, may_fail: bool) -> None:
        call = self._arguments.call
        self._wanted_bytes = _c_api.scratch_bytes(self._plan.handle, call)
        try:
            self._scratch = DeviceMemory(self._context, self._wanted_bytes)
        except MemoryError:
            if not may_fail:
                raise
            self._scratch = DeviceMemory(self._context, 0)  # each call then takes what there is room for
        call.scratch, call.scratch_bytes = self._scratch.address, self._scratch.size

    def __call__(self) -> Any:
        if not self._scratch.free.alive:
            raise ValueError("the pass has been closed")
        for other in self._other_streams:
            core().bs_cuda_order(self._context, other, self._own_stream)
        messages = run_on_gpu(self._plan.handle, self._arguments.call)
        for other in self._other_streams:  # their owners may reuse or free the arrays as soon as we return
            core().bs_cuda_order(self._context, self._own_stream, other)
        if not self._has_run:
            self._has_run = True
            # The call may have chosen a way that needs more. A graph that captured it has its own scratch for that.
            if _c_api.scratch_bytes(self._plan.handle, self._arguments.call) > self._wanted_bytes:
                self._allocate_scratch(may_fail=True)
        warn_of(messages)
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
