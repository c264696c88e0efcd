"""int8 inference on NumPy's arrays. src/blocksparse_int8.h defines the layout in quads."""

import ctypes
import weakref
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..lut import QuadBlocks, Window
from ..lut.quad_tables import QUAD
from . import _c_api
from ._c_api import Call, Tensor, core
from ._epilogue import DEFAULT_SLOPE
from ._plan import PreparedWeights

Array = NDArray[Any]

_DTYPES = (*_c_api.DTYPES, "uint8", "int8")
_CHANNELS_FIRST, _QUADS = 0, 2  # of bs_layout


class Quantized(NamedTuple):
    """An unsigned 8-bit value `q` stands for `scale * (q - zero_point)`."""

    scale: float
    zero_point: int = 0


def available_int8_isas() -> tuple[str, ...]:
    """The int8 kernels that this processor runs, the best first."""
    return tuple(core().bs_int8_available_isas().decode().split())


def force_int8_isa(name: str | None) -> None:
    """For the whole process. None restores the default."""
    core().bs_int8_force_isa(None if name is None else name.encode())


def to_quads(images: Array) -> Array:
    """From (batch, channels, *image size) in uint8 or int8. Signed values, and their zero point, become 128 more."""
    quads = np.empty((-(-images.shape[1] // QUAD), len(images), *images.shape[2:], QUAD), np.uint8)
    core().bs_int8_to_quads(_tensor(images), _CHANNELS_FIRST, _tensor(quads), _c_api.Threads())
    return quads


def from_quads(quads: Array, channels: int, dtype: Any = np.uint8) -> Array:
    images = np.empty((quads.shape[1], channels, *quads.shape[2:-1]), dtype)
    core().bs_int8_from_quads(_tensor(quads), _tensor(images), _CHANNELS_FIRST, _c_api.Threads())
    return images


class Int8Convolution:
    """`activation(scale * sum + bias + residual)` on images in quads, with exact sums.

    Args:
        source: What the input's values stand for.
        result: The same for the result. None gives float32, channels first.
        scale, bias: One float for each output. The scale is that of its weights.
        sums: If given, `scale * sum + bias` is first rounded to such 8 bits.

    >>> layer = Int8Convolution(QuadBlocks.of(np.array([[[2], [-1]]])), Window(1), Quantized(0.5), None)
    >>> layer.run(to_quads(np.array([[[10, 20], [4, 8]]], np.uint8)))
    array([[[ 8., 16.]]], dtype=float32)
    """

    def __init__(
        self,
        blocks: QuadBlocks,
        window: Window,
        source: Quantized,
        result: Quantized | None,
        *,
        scale: Any = None,
        bias: Any = None,
        sums: Quantized | None = None,
        residual: Quantized | None = None,
        activation: str | None = None,
        negative_slope: float = DEFAULT_SLOPE,
    ) -> None:
        self._handle, self._prepared, tables = ctypes.c_void_p(), PreparedWeights(), blocks.to_bytes()
        spec = _c_api.ConvolutionSpec(_c_api.bytes_of(tables), window=ctypes.pointer(core_window(window)))
        core().bs_convolution_create(spec, self._handle)
        weakref.finalize(self, core().bs_convolution_destroy, self._handle).atexit = False
        vectors = (None if own is None else np.array(own, np.float32) for own in (scale, bias))
        self._arrays = [blocks.weights.flatten(), *vectors]
        self._call = call = Call(ctypes.sizeof(Call), axes=_QUADS, slope=negative_slope, prepared=self._prepared.handle)
        call.operand, call.vectors[0], call.vectors[1] = map(_tensor, self._arrays)
        call.activation = _c_api.choice("activation", activation, _c_api.ACTIVATIONS)
        call.quantization = tuple(tuple(own or (0, 0)) for own in (source, sums, residual, result))

    def run(self, quads: Array, residual: Array | None = None, *, out: Array | None = None, threads: int = 1) -> Array:
        call = self._call_on(quads, residual, threads)
        if out is None:
            core().bs_infer_result(self._handle, call)
            out = np.empty(call.result.shape[: call.result.rank], _DTYPES[call.result.dtype])
        elif not out.flags.writeable:
            raise ValueError("out must be writable")
        call.result = _tensor(out)
        core().bs_run(self._handle, call)
        return out

    def explain(self, quads: Array, threads: int = 1) -> str:
        """One line on the kernel, its groups of blocks and its tiling."""
        return _c_api.read_text(core().bs_cpu_explain, self._handle, self._call_on(quads, None, threads))

    def _call_on(self, quads: Array, residual: Array | None, threads: int) -> Call:
        call = Call.from_buffer_copy(self._call)
        call.source, call.residual = _tensor(quads), _tensor(residual)
        call.threads = _c_api.Threads(threads, None, ctypes.cast(core().bs_cpu_start_thread, _c_api.Submit))
        return call


def core_window(window: Window) -> _c_api.Window:
    ones, is_same = (1,) * (3 - window.rank), window.padding == "same"
    sides = ((0, 0),) * 3 if window.padding == "same" else ((0, 0),) * len(ones) + window.padding
    return _c_api.Window(
        *(ones + own for own in (window.filter_size, window.strides, window.dilations)), sides, is_same
    )


def _tensor(array: Array | None) -> Tensor:
    if array is None:
        return Tensor()
    if not array.flags.c_contiguous or array.ndim > _c_api.MAX_RANK:
        raise ValueError(f"arrays must be C-contiguous, got one of shape {array.shape} and strides {array.strides}")
    return Tensor(
        True, _c_api.choice("dtype", array.dtype.name, _DTYPES), array.ndim, False, array.shape, data=array.ctypes.data
    )
