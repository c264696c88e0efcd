"""Callers' arrays, on the host or on a GPU, reduced to what the C API needs to know."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..lut.integers import integer
from . import _dlpack

# The array interface keeps 0 from naming a stream, so it has 1 for the one that the runtime calls 0.
LEGACY_STREAM = 1


class View(NamedTuple):
    """Dense memory in C order. `stream` may still be working on it."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read_only: bool
    on_gpu: bool
    stream: int | None = None
    loan: Any = None  # keeps the memory of an array that came by DLPack

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def overlaps(self, other: "View") -> bool:
        return max(self.address, other.address) < min(self.address + self.nbytes, other.address + other.nbytes)


def view_of(name: str, array: Any) -> View:
    if isinstance(array, np.ndarray):
        if isinstance(array, np.ma.MaskedArray):
            raise ValueError(f"{name} must not have a mask")
        view = View(array.ctypes.data, array.shape, array.dtype, not array.flags.writeable, on_gpu=False)
        strides = array.strides
    elif (interface := getattr(array, "__cuda_array_interface__", None)) is not None:
        view, strides = _described_view(name, interface, on_gpu=True), interface.get("strides")
    elif hasattr(array, "__dlpack__"):
        interface, on_gpu = _dlpack.borrow(name, array)
        view, strides = _described_view(name, interface, on_gpu), interface["strides"]
    else:
        raise TypeError(
            f"{name} must be a NumPy array or have __cuda_array_interface__ or __dlpack__, got {type(array).__name__}"
        )
    if not view.dtype.isnative:
        raise ValueError(f"{name} must have this machine's byte order, got {view.dtype.str}")
    if strides is not None and not _is_dense(view, strides):
        raise ValueError(f"{name} must be C-contiguous, got strides {tuple(strides)} for shape {view.shape}")
    return view


def stream_handle(name: str, stream: Any) -> int:
    handle = integer(name, stream, 0, 2**64 - 1)
    return 0 if handle == LEGACY_STREAM else handle


def _described_view(name: str, interface: Mapping[str, Any], on_gpu: bool) -> View:
    if missing := [key for key in ("shape", "typestr", "data") if key not in interface]:
        raise ValueError(f"the __cuda_array_interface__ of {name} lacks {missing[0]!r}")
    if interface.get("mask") is not None:
        raise ValueError(f"{name} must not have a mask")
    stream = interface.get("stream")
    if stream == 0:
        raise ValueError(f"{name} names stream 0, which __cuda_array_interface__ forbids; the default stream is 1")
    stream = None if stream is None else stream_handle(f"the stream of {name}", stream)
    address, read_only = interface["data"]
    shape = tuple(int(size) for size in interface["shape"])
    # Older versions of the interface leave the address of an empty array open.
    address = int(address or 0) if math.prod(shape) else 0
    if math.prod(shape) and not address:
        raise ValueError(f"{name} has shape {shape} but a null pointer")
    return View(address, shape, _dtype(interface), bool(read_only), on_gpu, stream, interface.get("loan"))


def _dtype(interface: Mapping[str, Any]) -> np.dtype[Any]:
    """No typestr means bfloat16. PyTorch and ml_dtypes give it as two opaque bytes."""
    has_fields = any(field[0] for field in interface.get("descr") or ())
    dtype: np.dtype[Any] = np.dtype(interface["typestr"])
    if dtype.kind == "V" and dtype.itemsize == 2 and not has_fields:
        import ml_dtypes  # only bfloat16 needs it

        dtype = np.dtype(ml_dtypes.bfloat16)
    return dtype


def _is_dense(view: View, strides: tuple[int, ...]) -> bool:
    """The stride of an axis of size 1 means nothing, nor does any stride of an empty array."""
    return not view.nbytes or all(
        size == 1 or stride == math.prod(view.shape[axis + 1 :]) * view.dtype.itemsize
        for axis, (size, stride) in enumerate(zip(view.shape, strides, strict=True))
    )
