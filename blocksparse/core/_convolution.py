"""A `Spec` that the core has validated, and the shapes of its calls. For front ends that bring their own tensors."""

import ctypes
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from . import _c_api
from ._c_api import Call, core
from ._cudnn import context_with
from ._spec import Spec

_UNKNOWN = -1


class TensorType(NamedTuple):
    """A size that is no `int` is a compiler's symbol."""

    dtype: str
    shape: Sequence[Any]


class CoreConvolution:
    def __init__(self, spec: Spec) -> None:
        self.spec, self.handle = spec, ctypes.c_void_p()
        sides = spec.explicit_paddings or (0,) * 6
        padding = tuple(zip(sides[::2], sides[1::2], strict=True))
        window = _c_api.Window(spec.filter_size, spec.strides, spec.dilations, padding, spec.padding == "SAME")
        tables = map(_c_api.bytes_of, (spec.channel_tables, spec.image_tables, spec.route_tables))
        core().bs_convolution_create(_c_api.ConvolutionSpec(*tables, ctypes.pointer(window)), self.handle)
        weakref.finalize(self, core().bs_convolution_destroy, self.handle).atexit = False

    def describe(
        self, pass_name: str, tensors: Mapping[str, TensorType], image_size: Sequence[Any]
    ) -> tuple[Call, tuple[Any, ...]]:
        """A call that the core has checked, without addresses, and the shape of its result.

        `tensors` goes by the fields of a call. `image_size` is that of the result of bprop.
        """
        spec, source = self.spec, tensors["source"]
        call = _c_api.make_call(pass_name, spec.channels_last, spec.algorithm)
        call.cuda = context_with(False, spec.cudnn_prefer, spec.workspace_byte_limit, False)
        for name, (dtype, shape) in tensors.items():
            if dtype not in _c_api.DTYPES:
                raise ValueError(
                    f"{_called(name, pass_name)} must be float32, float16, bfloat16 or float64, got {dtype}"
                )
            call.set_tensor(name, dtype, _known(shape))
        image_axes = slice(1, -1) if spec.channels_last else slice(2, None)
        if pass_name == "bprop":
            result = [_UNKNOWN] * (len(image_size) + 2)
            result[image_axes] = _known(image_size)
            call.set_tensor("result", source.dtype, result)
        core().bs_infer_result(self.handle, call)

        shape = call.result.shape[: call.result.rank]
        if _UNKNOWN in shape:
            given = source.shape[image_axes]
            forward = [spec.output_length(axis, given[axis]) for axis in range(-len(given), 0)]
            shape[0], shape[image_axes] = source.shape[0], image_size if pass_name == "bprop" else forward
        return call, tuple(shape)


def _known(shape: Sequence[Any]) -> list[int]:
    return [size if isinstance(size, int) else _UNKNOWN for size in shape]


def _called(field: str, pass_name: str) -> str:
    """In the core's own messages."""
    source = "output_gradient" if pass_name == "bprop" else "input"
    return {"source": source, "operand": "output_gradient" if pass_name == "updat" else "filter"}.get(field, field)
