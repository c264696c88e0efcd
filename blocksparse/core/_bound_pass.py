"""A call on fixed arrays: checked once, and run on the host or on a GPU as often as wanted."""

import ctypes
import os
from typing import Any

import numpy as np

from ..lut.integers import integer
from . import _c_api, _cpu
from ._c_api import Call, Threads, core
from ._convolution import CoreConvolution
from ._device_array import DeviceArray, DeviceMemory
from ._gpu_run import run_on_gpu, warn_of
from ._views import View, stream_handle, view_of


class BoundPass:
    """A pass on fixed arrays, from `CorePlan.bind`. A call runs it, or on a GPU queues it, and returns its result.

    >>> from blocksparse.core import CorePlan
    >>> from blocksparse.lut import ChannelMap, Plan, Window
    >>> plan = CorePlan(Plan(ChannelMap.depthwise(1), Window(2).on(3)))
    >>> forward = plan.bind("fprop", np.ones((1, 3, 1)), np.ones(2))
    >>> forward().ravel()
    array([2., 2.])
    """

    def __init__(
        self,
        convolution: CoreConvolution,
        call: Call,
        arrays: dict[str, Any],
        prepared: Any,
        threads: int | None,
        stream: int | None,
    ) -> None:
        # Holding these keeps the call's addresses valid.
        self._convolution, self._arrays, self._prepared = convolution, arrays, prepared
        self._call, self._views, self._is_closed = call, dict[str, View](), False
        for name, array in arrays.items():
            self._add(name, array)
        _check_places(self._views)
        core().bs_infer_result(convolution.handle, call)  # which also checks the shapes and dtypes
        shape, source = tuple(call.result.shape[: call.result.rank]), self._views["source"]
        device = _common_device(self._views) if source.on_gpu else 0
        if "out" not in arrays:
            self._add(
                "out", DeviceArray(shape, source.dtype, device) if source.on_gpu else np.empty(shape, source.dtype)
            )
        if source.on_gpu:
            if threads is not None:
                raise ValueError("threads is for arrays on the host, but these are on a GPU")
            self._place_on_gpu(device, stream)
        else:
            if stream is not None:
                raise ValueError("stream is for arrays on a GPU, but these are on the host")
            threads = len(os.sched_getaffinity(0)) if threads is None else integer("threads", threads, 1, 1024)
            # A callback into Python would swallow a Ctrl-C.
            call.threads = Threads(threads, None, ctypes.cast(core().bs_cpu_start_thread, _c_api.Submit))

    def __call__(self) -> Any:
        if self._is_closed:
            raise ValueError("the pass has been closed")
        if self._call.backend == _c_api.CUDA:
            warn_of(self._queue_on_gpu())
        else:
            call = Call.from_buffer_copy(self._call)  # so that no two threads share scratch
            scratch = _cpu.scratch(self._scratch_bytes())
            call.scratch, call.scratch_bytes = scratch.ctypes.data, scratch.size
            core().bs_run(self._convolution.handle, call)
        return self._arrays["out"]

    def close(self) -> None:
        """Frees a GPU's scratch now, so that the stream may be destroyed while this object lives."""
        self._is_closed = True
        if self._call.backend == _c_api.CUDA:
            self._scratch.free()

    def _add(self, name: str, array: Any) -> None:
        view = view_of(name, array)
        self._arrays[name], self._views[name] = array, view
        self._call.set_tensor("result" if name == "out" else name, view.dtype, view.shape, view.address)

    def _scratch_bytes(self) -> int:
        return _c_api.scratch_bytes(self._convolution.handle, self._call)

    def _place_on_gpu(self, device: int, stream: int | None) -> None:
        named = dict.fromkeys(view.stream for view in self._views.values() if view.stream is not None)
        own = next(iter(named), 0) if stream is None else stream_handle("stream", stream)
        self._call.backend, self._call.cuda.stream, self._call.cuda.device = _c_api.CUDA, own, device
        self._other_streams, self._has_run = [other for other in named if other != own], False
        self._allocate_scratch(may_fail=bool(self._convolution.spec.route_tables))

    def _allocate_scratch(self, may_fail: bool) -> None:
        self._wanted_bytes = self._scratch_bytes()
        try:
            self._scratch = DeviceMemory(self._call.cuda, self._wanted_bytes)
        except MemoryError:
            if not may_fail:
                raise
            self._scratch = DeviceMemory(self._call.cuda, 0)  # each call then takes what there is room for
        self._call.scratch, self._call.scratch_bytes = self._scratch.address, self._scratch.size

    def _queue_on_gpu(self) -> list[str]:
        context = self._call.cuda
        for other in self._other_streams:
            core().bs_cuda_order(context, other, context.stream)
        messages = run_on_gpu(self._convolution.handle, self._call)
        for other in self._other_streams:  # their owners may reuse or free the arrays as soon as we return
            core().bs_cuda_order(context, context.stream, other)
        # The first call may have chosen a way that needs more. A graph that captured it has its own scratch for that.
        if not self._has_run and self._scratch_bytes() > self._wanted_bytes:
            self._allocate_scratch(may_fail=True)
        self._has_run = True
        return messages


def _check_places(views: dict[str, View]) -> None:
    on_gpu, out = views["source"].on_gpu, views.get("out")
    for name, view in views.items():
        if view.on_gpu != on_gpu:
            raise ValueError(f"{name} must be on the {'GPU' if on_gpu else 'host'}, as source is")
        # The core would say so only when the pass is called.
        if out is not None and name != "out" and view.overlaps(out):
            raise ValueError(f"out must not overlap {name}")
    if out is not None and out.read_only:
        raise ValueError("out is read-only")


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
