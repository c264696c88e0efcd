"""The C API, src/blocksparse*.h, through ctypes."""

import ctypes
import os
import sys
from collections.abc import Sequence
from ctypes import CFUNCTYPE, POINTER, Structure, c_char_p, c_double, c_int, c_int32, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ._algorithms import ALGORITHMS, read_algorithm
from ._epilogue import ACTIVATION_NAMES

CORE_LIBRARY = Path(__file__).parents[1] / "_native" / "libblocksparse_core.so"

PASSES = ("fprop", "bprop", "updat")
DTYPES = ("float32", "float16", "bfloat16", "float64")
ACTIVATIONS = (None, *ACTIVATION_NAMES[1:])
VECTORS = ("scale", "bias", "gamma", "beta", "mean", "variance")
CPU, CUDA = 0, 1
MAX_RANK = 8
LINE_BYTES = 64

Task = CFUNCTYPE(None, c_void_p)
Submit = CFUNCTYPE(None, c_void_p, Task, c_void_p)


class Threads(Structure):
    _fields_ = (("count", c_int32), ("pool", c_void_p), ("submit", Submit), ("fork_join", c_void_p))


class Scattered(Structure):
    _fields_ = (("array", c_void_p), ("array_bytes", c_int64), ("lines", c_void_p), ("line_count", c_int64))


class CudaDescription(Structure):
    _fields_ = tuple((name, c_int32) for name in ("architecture", "multiprocessors", "shared_bytes"))


class Allocator(Structure):
    _fields_ = tuple((name, c_void_p) for name in ("pool", "allocate", "release"))


class CudaContext(Structure):
    _fields_ = (
        ("stream", c_void_p),
        ("tables", Allocator),
        ("device", c_int32),
        ("allow_tf32", c_int32),
        ("scratch", Allocator),
        ("workspace_byte_limit", c_int64),
        ("cudnn_prefer", c_int32),
        ("deterministic", c_int32),
    )


class CudnnAnswer(Structure):
    _fields_ = (
        ("cudnn_calls", c_int32),
        ("scratch_bytes", c_int64),
        ("workspace_bytes", c_int64),
        ("text", c_char_p),
        ("warning", c_char_p),
    )


class CudaAnswer(Structure):
    _fields_ = (("kernel", c_char_p), ("text", c_char_p), ("flops", c_double), ("bytes", c_double))


class Bytes(Structure):
    _fields_ = (("data", c_void_p), ("size", c_size_t))


class Window(Structure):
    _fields_ = (
        *((name, c_int64 * 3) for name in ("filter_size", "strides", "dilations")),
        ("padding", c_int64 * 2 * 3),
        ("same_padding", c_int32),
    )


class ConvolutionSpec(Structure):
    _fields_ = (
        *((name, Bytes) for name in ("channel_tables", "image_tables", "route_tables")),
        ("window", POINTER(Window)),
    )


class PlanInfo(Structure):
    _fields_ = (
        *((name, c_int64) for name in ("in_channels", "out_channels", "pairs")),
        *((name, c_int64 * 3) for name in ("filter_size", "input_size", "output_size")),
        ("image_tables", Bytes),
    )


class Tensor(Structure):
    _fields_ = (
        *((name, c_int32) for name in ("given", "dtype", "rank", "has_strides")),
        *((name, c_int64 * MAX_RANK) for name in ("shape", "strides")),
        ("data", c_void_p),
    )


class Quantized(Structure):
    _fields_ = (("scale", ctypes.c_float), ("zero_point", c_int32))


class Call(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("pass_", c_int32),
        ("axes", c_int32),
        *((name, Tensor) for name in ("source", "operand", "result")),
        ("vectors", Tensor * len(VECTORS)),
        ("residual", Tensor),
        ("epsilon", c_double),
        ("slope", c_double),
        ("activation", c_int32),
        ("backend", c_int32),
        ("prepared", c_void_p),
        ("scratch", c_void_p),
        ("scratch_bytes", c_size_t),
        ("allocator", Allocator),
        ("threads", Threads),
        ("cuda", CudaContext),
        ("warn", c_void_p),
        ("algorithm", c_int32),
        ("quantization", Quantized * 4),
    )

    def set_tensor(self, name: str, dtype: Any, shape: Sequence[int], address: int | None = None) -> None:
        """Describes a tensor in row-major order. `name` is that of a field, or one of `VECTORS`."""
        if len(shape) > MAX_RANK:
            raise ValueError(f"{name} has too many axes, in shape {tuple(shape)}")
        dtype_name = dtype if isinstance(dtype, str) else getattr(dtype, "name", None) or np.dtype(dtype).name
        tensor = Tensor(True, choice("dtype", dtype_name, DTYPES), len(shape), False, tuple(shape), data=address)
        if name in VECTORS:
            self.vectors[VECTORS.index(name)] = tensor
        else:
            setattr(self, name, tensor)


_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "bs_convolution_create": (POINTER(ConvolutionSpec), POINTER(c_void_p)),
    "bs_plan_describe": (c_void_p, POINTER(c_int64), POINTER(PlanInfo)),
    "bs_prepared_create": (POINTER(c_void_p),),
    "bs_infer_result": (c_void_p, POINTER(Call)),
    "bs_scratch_bytes": (c_void_p, POINTER(Call), POINTER(c_size_t)),
    "bs_run": (c_void_p, POINTER(Call)),
    "bs_hash_weights": (c_void_p, POINTER(Call), POINTER(ctypes.c_uint64)),
    "bs_hash_scattered": (POINTER(Scattered), POINTER(Threads), POINTER(ctypes.c_uint64)),
    "bs_cpu_explain": (c_void_p, POINTER(Call), POINTER(c_char_p)),
    "bs_cpu_estimate": (c_void_p, POINTER(Call), POINTER(ctypes.c_double)),
    "bs_cpu_isa": (POINTER(c_char_p),),
    "bs_cpu_force_isa": (c_char_p,),
    "bs_cpu_force_algorithm": (c_char_p,),
    "bs_int8_force_isa": (c_char_p,),
    "bs_int8_to_quads": (POINTER(Tensor), c_int32, POINTER(Tensor), POINTER(Threads)),
    "bs_int8_from_quads": (POINTER(Tensor), POINTER(Tensor), c_int32, POINTER(Threads)),
    "bs_int8_max_pool": (POINTER(Window), POINTER(Tensor), POINTER(Tensor), POINTER(Threads)),
    "bs_cuda_device_count": (POINTER(c_int32),),
    "bs_cuda_describe_device": (c_int32, POINTER(CudaDescription)),
    "bs_cuda_explain": (c_void_p, POINTER(Call), POINTER(CudaDescription), POINTER(CudaAnswer)),
    "bs_cuda_force_kernel": (c_char_p,),
    "bs_cuda_allocate": (POINTER(CudaContext), c_size_t, POINTER(c_void_p)),
    "bs_cuda_free": (POINTER(CudaContext), c_void_p),
    "bs_cuda_copy": (POINTER(CudaContext), c_void_p, c_void_p, c_size_t),
    "bs_cuda_synchronize": (POINTER(CudaContext),),
    "bs_cuda_order": (POINTER(CudaContext), c_void_p, c_void_p),
    "bs_cuda_device_of": (c_void_p, POINTER(c_int32)),
    "bs_cudnn_explain": (c_void_p, POINTER(Call), POINTER(CudaDescription), c_char_p),
    "bs_cudnn_suggest_library": (c_char_p,),
    "bs_cudnn_version": (POINTER(c_int64),),
}
_TEXTS = (
    "bs_last_error",
    "bs_cpu_available_isas",
    "bs_int8_available_isas",
    "bs_cuda_architectures",
    "bs_cuda_kernels",
    "bs_cuda_last_choice",
    "bs_cuda_last_trials",
)


class UnavailableError(RuntimeError):
    """There is no CUDA code, usable driver, GPU or cuDNN, or the forced kernel cannot run the call."""


_ERRORS = {1: ValueError, 2: MemoryError, 3: UnavailableError}


def load(path: Path) -> ctypes.CDLL:
    """A build of the core, with its functions typed. Those that return a status raise an exception instead."""
    if not path.exists():
        raise ImportError(f"{path} has not been built; run `make` in a checkout of blocksparse, or `pip install .`")
    library = ctypes.CDLL(str(path))

    def raise_on_failure(status: Any, *_: Any) -> Any:
        if status:
            raise _ERRORS.get(status, RuntimeError)(library.bs_last_error().decode(errors="replace"))

    for name, arguments in _SIGNATURES.items():
        function = getattr(library, name)
        function.argtypes, function.restype, function.errcheck = arguments, c_int, raise_on_failure
    for name in _TEXTS:
        getattr(library, name).restype = c_char_p
    library.bs_convolution_destroy.argtypes, library.bs_convolution_destroy.restype = (c_void_p,), None
    library.bs_prepared_destroy.argtypes, library.bs_prepared_destroy.restype = (c_void_p,), None
    library.bs_prepared_packings.argtypes, library.bs_prepared_packings.restype = (c_void_p,), c_int64
    library.bs_unprepared_calls.restype = library.bs_prepared_objects.restype = c_int64
    library.bs_cudnn_last_report.restype = POINTER(CudnnAnswer)
    if cudnn := _cudnn_of_a_wheel():
        library.bs_cudnn_suggest_library(os.fsencode(cudnn))
    return library


def _cudnn_of_a_wheel() -> str | None:
    """The dynamic linker does not look where pip puts NVIDIA's libraries."""
    paths = (os.path.abspath(os.path.join(root, "nvidia", "cudnn", "lib", "libcudnn.so.9")) for root in sys.path)
    return next(filter(os.path.isfile, paths), None)


@cache
def core() -> ctypes.CDLL:
    return load(CORE_LIBRARY)


def read_text(function: Any, *arguments: Any) -> str:
    """The string that a function returns through its last argument."""
    text = c_char_p()
    function(*arguments, text)
    return (text.value or b"").decode()


def bytes_of(data: bytes) -> Bytes:
    """A view, which is valid while `data` lives."""
    return Bytes(ctypes.cast(c_char_p(data), c_void_p), len(data))


def make_call(pass_name: str, channels_last: bool, algorithm: str = "auto") -> Call:
    """A call on the CPU that has no tensors yet."""
    number = ALGORITHMS.index(read_algorithm(algorithm))
    return Call(ctypes.sizeof(Call), choice("pass", pass_name, PASSES), bool(channels_last), algorithm=number)


def scratch_bytes(convolution: c_void_p, call: Call) -> int:
    size = c_size_t()
    core().bs_scratch_bytes(convolution, call, size)
    return size.value


def choice(name: str, value: str | None, allowed: tuple[str | None, ...]) -> int:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(str, allowed))}, got {value!r}")
    return allowed.index(value)
