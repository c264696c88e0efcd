"""GPU memory, for callers that have no library of GPU arrays."""

import ctypes
import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..lut.integers import integer
from . import _dlpack
from ._c_api import CudaContext, core
from ._cuda import device_ordinal
from ._views import LEGACY_STREAM


class DeviceMemory:
    """Bytes that are allocated, and freed with this object, in the order of the context's stream."""

    def __init__(self, context: CudaContext, size: int) -> None:
        memory = ctypes.c_void_p()
        core().bs_cuda_allocate(context, integer("the size in bytes", size, 0, 2**63 - 1), memory)
        self.context, self.address, self.size = context, memory.value or 0, size
        self.free = weakref.finalize(self, core().bs_cuda_free, context, memory)
        self.free.atexit = False  # the stream may be gone by then, and the driver frees everything anyway

    def __reduce__(self) -> Any:
        raise TypeError("GPU memory cannot be copied or pickled; use numpy() and DeviceArray.from_numpy()")


class DeviceArray:
    """A dense array on a GPU, on the default stream. Other libraries take it by DLPack or the array interface.

    >>> DeviceArray.from_numpy(np.arange(3.0)).numpy()  # doctest: +SKIP
    array([0., 1., 2.])
    """

    def __init__(self, shape: Sequence[int], dtype: Any, device: int = 0) -> None:
        """Leaves the contents unset."""
        self._shape = tuple(integer("a size in shape", size, 0, 2**63 - 1) for size in shape)
        self._dtype: np.dtype[Any] = np.dtype(dtype)
        if self._dtype.hasobject:
            raise ValueError(f"a GPU cannot hold Python objects, got dtype {self._dtype}")
        context = CudaContext(device=device_ordinal(device))
        self._memory = DeviceMemory(context, math.prod(self._shape) * self._dtype.itemsize)

    @classmethod
    def from_numpy(cls, array: NDArray[Any], device: int = 0) -> "DeviceArray":
        array = np.asarray(array, order="C")
        copy = cls(array.shape, array.dtype, device)
        core().bs_cuda_copy(copy._memory.context, copy._memory.address, array.ctypes.data, array.nbytes)
        return copy

    def numpy(self) -> NDArray[Any]:
        """A copy on the host, once the default stream has finished."""
        array = np.empty(self._shape, self._dtype)
        core().bs_cuda_copy(self._memory.context, array.ctypes.data, self._memory.address, array.nbytes)
        return array

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def device(self) -> int:
        return int(self._memory.context.device)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "shape": self._shape,
            "typestr": self._dtype.str,
            "data": (self._memory.address, False),
            "strides": None,
            "stream": LEGACY_STREAM,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return _dlpack.CUDA, self.device

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        """The reader's `stream` is made to wait for the default one, unless it is -1."""
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a DeviceArray lends only its own memory; numpy() gives a copy on the host")
        if stream not in (None, -1, LEGACY_STREAM):
            core().bs_cuda_order(CudaContext(stream=stream, device=self.device), 0, stream)
        return _dlpack.lend(self, self._memory.address, self._shape, self._dtype, self.device, max_version)

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self._shape}, dtype={self._dtype.name}, device={self.device})"
