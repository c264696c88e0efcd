"""src/blocksparse.h through ctypes."""

import ctypes
from ctypes import CFUNCTYPE, POINTER, Structure, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

CORE_LIBRARY = Path(__file__).parent / "_native" / "libblocksparse_core.so"

PASSES = ("fprop", "bprop", "updat")
DTYPES = ("float32", "float16", "bfloat16", "float64")

Task = CFUNCTYPE(None, c_void_p)
Submit = CFUNCTYPE(None, c_void_p, Task, c_void_p)


class Call(Structure):
    _fields_ = (*((name, c_int32) for name in ("pass_", "dtype", "layout", "activation")), ("batch", c_int64))


class Tensors(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("source", "operand", "bias", "result", "scratch")),
        ("scratch_bytes", c_size_t),
    )


class Threads(Structure):
    _fields_ = (("count", c_int32), ("pool", c_void_p), ("submit", Submit))


_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "bs_plan_create": (c_char_p, c_size_t, c_char_p, c_size_t, POINTER(c_void_p)),
    "bs_plan_derive": (c_char_p, c_size_t, POINTER(c_int64), POINTER(c_void_p)),
    "bs_plan_image_tables": (c_void_p, POINTER(c_void_p), POINTER(c_size_t)),
    "bs_cpu_scratch_bytes": (c_void_p, POINTER(Call), c_int32, POINTER(c_size_t)),
    "bs_cpu_run": (c_void_p, POINTER(Call), POINTER(Tensors), POINTER(Threads)),
    "bs_cpu_explain": (c_void_p, POINTER(Call), c_int32, POINTER(c_char_p)),
    "bs_cpu_isa": (POINTER(c_char_p),),
    "bs_cpu_force_isa": (c_char_p,),
}
_ERRORS = {1: ValueError, 2: MemoryError}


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
    library.bs_last_error.restype = library.bs_cpu_available_isas.restype = c_char_p
    library.bs_plan_destroy.argtypes, library.bs_plan_destroy.restype = (c_void_p,), None
    return library


@cache
def core() -> ctypes.CDLL:
    return load(CORE_LIBRARY)


def read_text(function: Any, *arguments: Any) -> str:
    """The string that a function returns through its last argument."""
    text = c_char_p()
    function(*arguments, text)
    return (text.value or b"").decode()
