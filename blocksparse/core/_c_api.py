"""src/blocksparse.h and src/blocksparse_cuda.h through ctypes."""

import ctypes
import os
import sys
from ctypes import CFUNCTYPE, POINTER, Structure, c_char_p, c_double, c_int, c_int32, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

CORE_LIBRARY = Path(__file__).parents[1] / "_native" / "libblocksparse_core.so"

PASSES = ("fprop", "bprop", "updat")
DTYPES = ("float32", "float16", "bfloat16", "float64")
ACTIVATIONS = (None, "relu", "relu6", "leaky_relu", "silu", "hard_silu", "gelu")

Task = CFUNCTYPE(None, c_void_p)
Submit = CFUNCTYPE(None, c_void_p, Task, c_void_p)


class Call(Structure):
    _fields_ = (*((name, c_int32) for name in ("pass_", "dtype", "layout", "activation")), ("batch", c_int64))


class Tensors(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("source", "operand", "bias", "result", "scratch")),
        ("scratch_bytes", c_size_t),
        ("scale", c_void_p),
        ("residual", c_void_p),
        ("slope", c_double),
        ("wide_vectors", c_int32),
        ("prepared", c_void_p),
    )


class Threads(Structure):
    _fields_ = (("count", c_int32), ("pool", c_void_p), ("submit", Submit))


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


_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "bs_plan_create": (c_char_p, c_size_t, c_char_p, c_size_t, POINTER(c_void_p)),
    "bs_plan_derive": (c_char_p, c_size_t, POINTER(c_int64), POINTER(c_void_p)),
    "bs_plan_set_routes": (c_void_p, c_char_p, c_size_t),
    "bs_plan_describe": (c_void_p, POINTER(c_int64)),
    "bs_plan_image_tables": (c_void_p, POINTER(c_void_p), POINTER(c_size_t)),
    "bs_prepared_create": (POINTER(c_void_p),),
    "bs_cpu_scratch_bytes": (c_void_p, POINTER(Call), c_int32, POINTER(c_size_t)),
    "bs_cpu_run": (c_void_p, POINTER(Call), POINTER(Tensors), POINTER(Threads)),
    "bs_cpu_explain": (c_void_p, POINTER(Call), c_int32, POINTER(c_char_p)),
    "bs_cpu_isa": (POINTER(c_char_p),),
    "bs_cpu_force_isa": (c_char_p,),
    "bs_cpu_force_algorithm": (c_char_p,),
    "bs_cuda_device_count": (POINTER(c_int32),),
    "bs_cuda_describe_device": (c_int32, POINTER(CudaDescription)),
    "bs_cuda_scratch_bytes": (c_void_p, POINTER(Call), POINTER(CudaContext), POINTER(c_size_t)),
    "bs_cuda_run": (c_void_p, POINTER(Call), POINTER(Tensors), POINTER(CudaContext)),
    "bs_cuda_explain": (c_void_p, POINTER(Call), POINTER(CudaDescription), c_int32, POINTER(CudaAnswer)),
    "bs_cuda_force_kernel": (c_char_p,),
    "bs_cuda_allocate": (POINTER(CudaContext), c_size_t, POINTER(c_void_p)),
    "bs_cuda_free": (POINTER(CudaContext), c_void_p),
    "bs_cuda_copy": (POINTER(CudaContext), c_void_p, c_void_p, c_size_t),
    "bs_cuda_synchronize": (POINTER(CudaContext),),
    "bs_cuda_device_of": (c_void_p, POINTER(c_int32)),
    "bs_cudnn_explain": (c_void_p, POINTER(Call), POINTER(CudaContext), POINTER(CudaDescription), c_char_p),
    "bs_cudnn_suggest_library": (c_char_p,),
    "bs_cudnn_version": (POINTER(c_int64),),
}
_TEXTS = ("bs_last_error", "bs_cpu_available_isas", "bs_cuda_architectures", "bs_cuda_kernels")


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
    library.bs_plan_destroy.argtypes, library.bs_plan_destroy.restype = (c_void_p,), None
    library.bs_prepared_destroy.argtypes, library.bs_prepared_destroy.restype = (c_void_p,), None
    library.bs_prepared_packings.argtypes, library.bs_prepared_packings.restype = (c_void_p,), c_int64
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


def make_call(pass_name: str, dtype: Any, channels_last: bool, batch: int, relu: bool = False) -> Call:
    dtype_name = dtype if isinstance(dtype, str) else getattr(dtype, "name", None) or np.dtype(dtype).name
    pass_, dtype_code = choice("pass", pass_name, PASSES), choice("dtype", dtype_name, DTYPES)
    return Call(pass_, dtype_code, bool(channels_last), bool(relu), batch)


def choice(name: str, value: str | None, allowed: tuple[str | None, ...]) -> int:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(str, allowed))}, got {value!r}")
    return allowed.index(value)
