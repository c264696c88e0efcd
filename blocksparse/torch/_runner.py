"""Hands PyTorch's tensors, threads, stream and memory to the core as one call."""

import ctypes
import hashlib
import weakref
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch

from ..core import PreparedWeights, _c_api
from ..core._c_api import VECTORS, Call, core
from ..core._convolution import CoreConvolution, TensorType
from ..core._gpu_run import run_on_gpu, warn_of
from ..core._spec import Spec
from . import _gpu_memory

_MOST_LAYOUTS = 64
_MOST_PREPARED = 32  # layers with the same map and geometry share a runner

_runners: weakref.WeakValueDictionary[str, "Runner"] = weakref.WeakValueDictionary()


def runner_for(spec: Spec) -> "Runner":
    """An op's arguments hold no objects, so they name a runner by a key. Compilers cache graphs, so that is a hash."""
    digest = hashlib.sha256()
    for value in spec.attributes().values():
        digest.update(value if isinstance(value, bytes) else repr(value).encode())
    key = digest.hexdigest()[:32]
    return _runners.get(key) or _runners.setdefault(key, Runner(spec, key))


def runner_at(key: str) -> "Runner":
    if (runner := _runners.get(key)) is None:
        raise ValueError("a traced block-sparse convolution needs its module alive in this process; to export, densify")
    return runner


def is_channels_last(images: torch.Tensor) -> bool:
    return bool(images.dim() > 2 and images.stride(1) == 1 and not images.is_contiguous())


def in_format(images: torch.Tensor, channels_last: bool) -> torch.Tensor:
    """Copies only what is not dense in that order already. PyTorch has no such format for sequences."""
    if not channels_last or images.dim() < 3:
        return images.contiguous()
    if images.dim() == 4:
        return images.contiguous(memory_format=torch.channels_last)
    return images.movedim(1, -1).contiguous().movedim(-1, 1)


class Runner:
    """One convolution, whose shapes list the channels first."""

    def __init__(self, spec: Spec, key: str) -> None:
        self.key, self._core = key, CoreConvolution(spec)
        self._calls: dict[Any, tuple[Call, tuple[int, ...], tuple[int, ...], bool]] = {}
        self._prepared: dict[int, tuple[Any, PreparedWeights]] = {}

    def __reduce__(self) -> Any:
        return runner_for, (self._core.spec,)

    def describe(
        self, pass_name: str, tensors: Mapping[str, torch.Tensor], image_size: Sequence[int]
    ) -> tuple[Call, tuple[int, ...], tuple[int, ...]]:
        """A checked call, and the shape and strides of its result, which takes the memory format of its source."""
        source = tensors["source"]
        for name, tensor in tensors.items():
            if tensor.device != source.device:
                name = {"operand": "output_gradient" if pass_name == "updat" else "filter"}.get(name, name)
                raise ValueError(f"{name} must be on {source.device}, as the images are, got {tensor.device}")
        types = {name: TensorType(str(own.dtype).removeprefix("torch."), own.shape) for name, own in tensors.items()}
        call, shape = self._core.describe(pass_name, types, image_size)
        return call, shape, _dense_strides(shape, is_channels_last(source))

    def run(
        self,
        pass_name: str,
        tensors: Mapping[str, torch.Tensor],
        image_size: Sequence[int],
        numbers: tuple[int, float, float] = (0, 0.0, 0.0),
        prepare: bool = False,
    ) -> torch.Tensor:
        """`numbers` are the epilogue's activation, slope and epsilon."""
        source = tensors["source"]
        types = [(name, own.shape, own.stride(), own.dtype, own.device) for name, own in tensors.items()]
        key = (pass_name, numbers, *image_size, *types)
        known = self._calls.get(key) or self._remember(key, pass_name, tensors, image_size, numbers)
        template, shape, strides, are_dense = known

        call, result = Call.from_buffer_copy(template), source.new_empty_strided(shape, strides)
        dense = list(tensors.values())  # alive until the call is queued
        if not are_dense:
            dense = [in_format(tensor, is_channels_last(source)) for tensor in dense]
        for name, tensor in zip(tensors, dense, strict=True):
            _field(call, name).data = tensor.data_ptr()
        call.result.data = result.data_ptr()
        if source.is_cuda:
            self._run_on_gpu(call, source.device)
        else:
            self._run_on_cpu(call, prepare)
        return result

    def _remember(
        self, key: Any, pass_name: str, tensors: Mapping[str, torch.Tensor], image_size: Sequence[int], numbers: Any
    ) -> tuple[Call, tuple[int, ...], tuple[int, ...], bool]:
        call, _, _ = described = self.describe(pass_name, tensors, image_size)
        call.activation, call.slope, call.epsilon = numbers
        channels_last = is_channels_last(tensors["source"])
        for field in (call.source, call.operand, call.residual, call.result):
            strides = _dense_strides(field.shape[: field.rank], channels_last)
            field.has_strides, field.strides = True, strides
        if len(self._calls) >= _MOST_LAYOUTS:
            self._calls.clear()
        are_dense = all(own.stride() == _dense_strides(own.shape, channels_last) for own in tensors.values())
        self._calls[key] = (*described, are_dense)
        return *described, are_dense

    def _run_on_cpu(self, call: Call, prepare: bool) -> None:
        call.threads = _c_api.Threads(torch.get_num_threads(), None, *_pool())
        prepared = self._prepared_for(call) if prepare else None
        call.prepared = prepared and prepared.handle
        core().bs_run(self._core.handle, call)

    def _prepared_for(self, call: Call) -> PreparedWeights:
        """By a hash of the values, since a write through `.data` leaves a tensor's version as it was."""
        digest = ctypes.c_uint64()
        core().bs_hash_weights(self._core.handle, call, digest)
        address, state = call.operand.data, (digest.value, call.epsilon)
        known = self._prepared.get(address)
        if known is None or known[0] != state:
            if len(self._prepared) >= _MOST_PREPARED:
                self._prepared.clear()
            known = self._prepared[address] = state, PreparedWeights()
        return known[1]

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


def _dense_strides(shape: Sequence[Any], channels_last: bool) -> tuple[Any, ...]:
    order = [0, *range(2, len(shape)), 1] if channels_last and len(shape) > 2 else range(len(shape))
    strides, step = [1] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * torch.sym_max(shape[axis], 1)
    return tuple(strides)


@cache
def _pool() -> tuple[Any, int | None]:
    """`submit` and `fork_join`. PyTorch's OpenMP threads spin while idle, so a second pool would fight them."""
    own_runtime = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)  # searches what that file links to
    start_thread = ctypes.cast(core().bs_cpu_start_thread, _c_api.Submit)
    return start_thread, ctypes.cast(own_runtime, ctypes.c_void_p).value if own_runtime else None
