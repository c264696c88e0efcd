"""Hands PyTorch's tensors, threads, stream and memory to the core as one call."""

import ctypes
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from ..core import PreparedWeights, _c_api
from ..core._c_api import VECTORS, Call, core
from ..core._convolution import CoreConvolution, TensorType
from ..core._gpu_run import run_on_gpu, warn_of
from . import _gpu_memory
from ._description import Description
from ._formats import dense_strides, in_format, is_channels_last, stock_is_channels_last
from ._weight_layout import WeightLayout

_MOST_LAYOUTS = 64
_MOST_PREPARED = 32  # layers with the same map and geometry share a runner
_MOST_WITHOUT_MODULE = 1024

_runners: weakref.WeakValueDictionary[str, "Runner"] = weakref.WeakValueDictionary()
_without_module: deque["Runner"] = deque(maxlen=_MOST_WITHOUT_MODULE)


def runner_of(description: Description) -> "Runner":
    """For a module or a layer, which holds the runner for as long as it needs it."""
    text = description.write()
    return _runners.get(text) or _runners.setdefault(text, Runner(description, text))


def runner_at(text: str) -> "Runner":
    """For an op. A traced program may have no module to hold its runners, so the latest ones are held here."""
    if (runner := _runners.get(text)) is None:
        runner = _runners.setdefault(text, Runner(Description.read(text), text))
        _without_module.append(runner)
    return runner


def runner_for(spec: Any) -> None:
    """Pickled modules with a flat weight name this function. They make their own runner as they load."""


class _Layout(NamedTuple):
    """A checked call without addresses, and what else follows from its tensors' shapes and strides."""

    call: Call
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    channels_last: bool
    to_copy: tuple[str, ...]  # the tensors that the core cannot read as they lie
    gathers: bool  # whether the filter must be gathered from the weight


class _Prepared(NamedTuple):
    state: Any  # equal for equal weights
    weights: PreparedWeights
    filter: torch.Tensor | None  # if it was gathered; a call of another shape may pack it again


class Runner:
    """One convolution, whose shapes list the channels first.

    Attributes:
        text: Its description, as the ops take it.
        weight_layout: None if the weight is the core's flat filter.
    """

    def __init__(self, description: Description, text: str) -> None:
        self.description, self.text, self.weight_layout = description, text, None
        kernel_map, window, groups = description[:3]
        if groups is not None:
            self.weight_layout = WeightLayout(kernel_map, description.kernel_size, groups)
            kernel_map = self.weight_layout.disjoint_map
        self.spec, self.weight_count = description.spec_on(kernel_map), kernel_map.pair_count * window.taps
        self._core = CoreConvolution(self.spec)
        self._calls: dict[Any, _Layout] = {}
        self._prepared: dict[int, _Prepared] = {}

    def __reduce__(self) -> Any:
        return _unpickle, (self.text,)

    def __deepcopy__(self, memo: Any) -> "Runner":
        return self

    def stock_layout(self) -> WeightLayout:
        if self.weight_layout is None:
            raise ValueError("this convolution takes a flat filter, which has nothing outside the blocks")
        return self.weight_layout

    def describe(
        self, pass_name: str, tensors: Mapping[str, torch.Tensor], image_size: Sequence[int]
    ) -> tuple[Call, tuple[int, ...], tuple[int, ...]]:
        """A checked call, and the shape and strides of its result."""
        source, layout = tensors["source"], self.weight_layout
        for name, tensor in tensors.items():
            if tensor.device != source.device:
                name = {"operand": "output_gradient" if pass_name == "updat" else "filter"}.get(name, name)
                raise ValueError(f"{name} must be on {source.device}, as the images are, got {tensor.device}")
        types = {name: TensorType(str(own.dtype).removeprefix("torch."), own.shape) for name, own in tensors.items()}
        if layout and pass_name != "updat":
            if (given := tuple(tensors["operand"].shape)) != layout.shape:
                raise ValueError(f"weight must have the shape {layout.shape}, got {given}")
            types["operand"] = types["operand"]._replace(shape=(self.weight_count,))
        call, shape = self._core.describe(pass_name, types, image_size)
        if layout and pass_name == "updat":
            return call, layout.shape, dense_strides(layout.shape, False)
        return call, shape, dense_strides(shape, self._is_channels_last(pass_name, tensors))

    def run(
        self,
        pass_name: str,
        tensors: Mapping[str, torch.Tensor],
        image_size: Sequence[int],
        numbers: tuple[int, float, float] = (0, 0.0, 0.0),
        prepare: bool = False,
    ) -> torch.Tensor:
        """`numbers` are the epilogue's activation, slope and epsilon."""
        source, weight_layout = tensors["source"], self.weight_layout
        types = [(name, own.shape, own.stride(), own.dtype, own.device) for name, own in tensors.items()]
        key = (pass_name, numbers, *image_size, *types)
        layout = self._calls.get(key) or self._remember(key, pass_name, tensors, image_size, numbers)

        call, dense = Call.from_buffer_copy(layout.call), dict(tensors)  # alive until the call is queued
        for name in layout.to_copy:
            dense[name] = in_format(dense[name], layout.channels_last)
        for name, tensor in dense.items():
            _field(call, name).data = tensor.data_ptr()
        if not source.is_cuda:
            call.threads = _c_api.Threads(torch.get_num_threads(), None, *_pool())
        if prepare and not source.is_cuda:
            prepared = self._prepared_for(call, dense, layout.gathers)
            call.prepared, gathered = prepared.weights.handle, prepared.filter
        else:
            gathered = weight_layout.gather(dense["operand"]) if weight_layout and layout.gathers else None
        if gathered is not None:
            call.operand.data = gathered.data_ptr()

        scatters = pass_name == "updat" and weight_layout is not None and not weight_layout.is_flat_filter
        result = (
            source.new_empty(self.weight_count) if scatters else source.new_empty_strided(layout.shape, layout.strides)
        )
        call.result.data = result.data_ptr()
        if source.is_cuda:
            self._run_on_gpu(call, source.device)
        else:
            core().bs_run(self._core.handle, call)
        return weight_layout.scatter(result) if weight_layout and scatters else result

    def _is_channels_last(self, pass_name: str, tensors: Mapping[str, torch.Tensor]) -> bool:
        _, window, groups, *_ = self.description
        if groups is None or pass_name == "updat":
            return is_channels_last(tensors["source"])
        if self.description.is_linear:
            return True
        return stock_is_channels_last(tensors["source"], tensors["operand"], window, groups, pass_name == "bprop")

    def _remember(
        self, key: Any, pass_name: str, tensors: Mapping[str, torch.Tensor], image_size: Sequence[int], numbers: Any
    ) -> _Layout:
        call, shape, strides = self.describe(pass_name, tensors, image_size)
        call.activation, call.slope, call.epsilon = numbers
        channels_last, others, gathers = self._is_channels_last(pass_name, tensors), dict(tensors), False
        for field in (call.source, call.operand, call.residual, call.result):
            field.has_strides, field.strides = True, dense_strides(field.shape[: field.rank], channels_last)
        if self.weight_layout and pass_name != "updat":
            gathers = not (others.pop("operand").is_contiguous() and self.weight_layout.is_flat_filter)
        to_copy = tuple(name for name, own in others.items() if own.stride() != dense_strides(own.shape, channels_last))
        if len(self._calls) >= _MOST_LAYOUTS:
            self._calls.clear()
        layout = self._calls[key] = _Layout(call, shape, strides, channels_last, to_copy, gathers)
        return layout

    def _prepared_for(self, call: Call, tensors: Mapping[str, torch.Tensor], gathers: bool) -> _Prepared:
        """By a hash of the values, since a write through `.data` leaves a tensor's version as it was."""
        weight, layout, digest = tensors["operand"], self.weight_layout if gathers else None, ctypes.c_uint64()
        if layout:
            lines = layout.lines_of(weight)
            scattered = _c_api.Scattered(weight.data_ptr(), lines.array_bytes, lines.address, len(lines.numbers))
            core().bs_hash_scattered(scattered, call.threads, digest)
            vectors = [
                (name, own.dtype, ctypes.string_at(own.data_ptr(), own.nbytes))
                for name, own in tensors.items()
                if name in VECTORS
            ]
            state: Any = digest.value, call.epsilon, weight.dtype, weight.stride(), vectors
        else:
            core().bs_hash_weights(self._core.handle, call, digest)
            state = digest.value, call.epsilon
        known = self._prepared.get(weight.data_ptr())
        if known is None or known.state != state:
            # A weight that is computed anew for each call comes at many addresses.
            known = next((own for own in list(self._prepared.values()) if own.state == state), None)
            known = known or _Prepared(state, PreparedWeights(), layout.gather(weight) if layout else None)
            if len(self._prepared) >= _MOST_PREPARED:
                self._prepared.clear()
            self._prepared[weight.data_ptr()] = known
        return known

    def _run_on_gpu(self, call: Call, device: torch.device) -> None:
        """Weights are packed at every call, since the host would have to wait for their hash."""
        call.backend, context = _c_api.CUDA, call.cuda
        context.device, context.stream = device.index, torch.cuda.current_stream(device).cuda_stream
        context.allow_tf32 = torch.backends.cudnn.conv.fp32_precision == "tf32"
        context.deterministic = torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic
        # PyTorch's allocator reuses it in the order of the stream, and keeps it for a graph that is being captured.
        scratch = torch.empty(_c_api.scratch_bytes(self._core.handle, call), dtype=torch.uint8, device=device)
        call.scratch, call.scratch_bytes = scratch.data_ptr(), scratch.numel()
        context.scratch = _gpu_memory.ALLOCATOR  # for a first call, which checks candidates
        try:
            warn_of(run_on_gpu(self._core.handle, call))
        finally:
            _gpu_memory.raise_if_interrupted()


def _field(call: Call, name: str) -> Any:
    return call.vectors[VECTORS.index(name)] if name in VECTORS else getattr(call, name)


def _unpickle(text: str) -> Runner:
    return runner_of(Description.read(text))


@cache
def _pool() -> tuple[Any, int | None]:
    """`submit` and `fork_join`. PyTorch's OpenMP threads spin while idle, so a second pool would fight them."""
    own_runtime = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)  # searches what that file links to
    start_thread = ctypes.cast(core().bs_cpu_start_thread, _c_api.Submit)
    return start_thread, ctypes.cast(own_runtime, ctypes.c_void_p).value if own_runtime else None
