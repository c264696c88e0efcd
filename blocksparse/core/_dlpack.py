"""DLPack's capsules, read and made. The structs are those of dlpack.h, version 1."""

import ctypes
import math
from ctypes import POINTER, Structure, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from types import SimpleNamespace
from typing import Any

import numpy as np

from ._c_api import DTYPES

CPU, CUDA = 1, 2
_CUDA_HOST, _CUDA_MANAGED = 3, 13
_TYPESTRS = {(2, 16): "f2", (2, 32): "f4", (2, 64): "f8", (4, 16): "V2"}  # by code and bits
_READ_ONLY, _COPIED = 1, 2


class _Tensor(Structure):
    _fields_ = (
        ("data", c_void_p),
        *((name, c_int32) for name in ("device_type", "device_id", "ndim")),
        *(("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)),
        *(("shape", POINTER(c_int64)), ("strides", POINTER(c_int64))),
        ("byte_offset", c_uint64),
    )


class _Versioned(Structure):
    _fields_ = (
        *(("major", c_uint32), ("minor", c_uint32)),
        *(("manager", c_void_p), ("deleter", c_void_p)),
        *(("flags", c_uint64), ("tensor", _Tensor)),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_in = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


def borrow(name: str, array: Any) -> tuple[dict[str, Any], bool]:
    """The array in the terms of `__cuda_array_interface__`, and whether it is on a GPU.

    The memory is valid while the entry "loan" lives. That capsule is never marked as consumed, so its own destructor
    returns the memory. On a GPU, the array's owner makes the default stream wait for its own work.
    """
    device_type = int(array.__dlpack_device__()[0])
    if device_type not in (CPU, _CUDA_HOST, CUDA, _CUDA_MANAGED):
        raise ValueError(f"{name} must be on the host or on a CUDA GPU, got DLPack device type {device_type}")
    on_gpu = device_type in (CUDA, _CUDA_MANAGED)
    options = {"stream": 1} if on_gpu else {}
    try:
        capsule = array.__dlpack__(max_version=(1, 0), **options)
    except TypeError:  # which the protocol prescribes for a library from before version 1
        capsule = array.__dlpack__(**options)
    tensor, flags = _open(capsule)
    if tensor.lanes != 1 or (tensor.code, tensor.bits) not in _TYPESTRS:
        given = getattr(array, "dtype", "another")
        raise ValueError(f"the dtype of {name} must be one of {', '.join(DTYPES)}, got {given}")
    # Writing to a copy would be lost. JAX and TensorFlow set no flag, though their arrays are immutable.
    read_only = bool(flags & (_READ_ONLY | _COPIED)) or type(array).__module__.startswith(("jax", "tensorflow"))
    interface = {
        "shape": tensor.shape[: tensor.ndim],
        "strides": [step * tensor.bits // 8 for step in tensor.strides[: tensor.ndim]] if tensor.strides else None,
        "typestr": _TYPESTRS[tensor.code, tensor.bits],
        "data": (memory_of(capsule)[0], read_only),
        "loan": capsule,
    }
    return interface | options, on_gpu


def lend(owner: Any, address: int, shape: tuple[int, ...], dtype: np.dtype[Any], device: int, max_version: Any) -> Any:
    """A capsule of dense memory on a GPU, which keeps `owner` alive.

    NumPy makes it, for the sake of a deleter that is written in C, and never reads the memory.
    """
    is_bfloat16 = dtype.name == "bfloat16"
    typestr = "<f2" if is_bfloat16 else dtype.str
    interface = {"version": 3, "shape": shape, "typestr": typestr, "data": (address or 256, False)}  # it refuses null
    capsule = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).__dlpack__(
        max_version=max_version
    )
    tensor, _ = _open(capsule)
    tensor.data, tensor.device_type, tensor.device_id = address, CUDA, device
    tensor.code = 4 if is_bfloat16 else tensor.code
    return capsule


def memory_of(capsule: Any) -> tuple[int, int]:
    """The address and the size in bytes of a dense tensor. The capsule stays unused."""
    tensor, _ = _open(capsule)
    return (tensor.data or 0) + tensor.byte_offset, math.prod(tensor.shape[: tensor.ndim]) * tensor.bits // 8


def _open(capsule: Any) -> tuple[_Tensor, int]:
    """The tensor in a capsule, and its flags."""
    address = _pointer_in(capsule, name := _name_of(capsule))
    if name == b"dltensor":
        return _Tensor.from_address(address), 0
    managed = _Versioned.from_address(address)
    if name != b"dltensor_versioned" or managed.major != 1:
        raise ValueError(f"expected an unused capsule of DLPack 1, got one named {name!r}")
    return managed.tensor, managed.flags
