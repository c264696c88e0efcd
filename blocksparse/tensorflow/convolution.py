"""A convolution's passes as TensorFlow ops."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import fields, replace
from functools import cached_property
from typing import Any

import tensorflow as tf

from ..core._spec import Spec
from . import loans
from ._private import is_watched
from .epilogue import GRADIENTS_BY_OUTPUT, Epilogue
from .library import raw_ops, warn_of_an_unused_gpu
from .prepared import eager_input_holders

# TensorFlow would put int64 sizes in a GPU's memory, and the host would then wait for the stream to read them back.
HOST = "/device:CPU:0"

# For each: whether it is transposed, which gives it the input `image_size`, and whether it takes a whole epilogue.
OPS_WITH_A_FILTER = {
    "BlocksparseFprop": (False, False),
    "BlocksparseBprop": (True, False),
    "BlocksparseFusedFprop": (False, True),
    "BlocksparseFusedBprop": (True, True),
}

_DTYPES = (tf.float32, tf.float16, tf.bfloat16, tf.float64)
_TABLES = ("channel_tables", "image_tables", "route_tables")
_TEXTS = ("padding", "data_format", "cudnn_prefer", "algorithm")


def as_images(name: str, value: Any) -> tf.Tensor:
    """`value` as a tensor of a dtype that the ops take."""
    tensor = tf.convert_to_tensor(value)
    if tensor.dtype not in _DTYPES:
        raise ValueError(f"{name} must be float32, float16, bfloat16 or float64, got {tensor.dtype.name}")
    return tensor


def as_kernel_for(images: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Casts only where a fused op cannot: it rounds float32 to half precision itself, and once if it prepares."""
    is_taken = kernel.dtype == images.dtype or (kernel.dtype == tf.float32 and images.dtype.size == 2)
    return kernel if is_taken else tf.cast(kernel, images.dtype)


class Convolution(Spec):
    @classmethod
    def of(cls, op: tf.Operation) -> "Convolution":
        """Read from the op itself, since one loaded from a SavedModel has no Python object behind it."""
        attributes = {field.name: op.get_attr(field.name) for field in fields(cls)}
        texts = {name: tf.compat.as_str(attributes[name]) for name in _TEXTS}
        tables: dict[str, Any] = {name: loans.tables_of(attributes[name]) for name in _TABLES}
        return cls(**attributes | texts | tables)

    def fprop(
        self, inputs: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor | None = None, activation: str = "linear"
    ) -> tf.Tensor:
        return self._run(raw_ops.blocksparse_fprop, inputs, kernel, _listed(bias), activation=activation)

    def bprop(
        self,
        output_gradient: tf.Tensor,
        kernel: tf.Tensor,
        image_size: Sequence[int] | tf.Tensor,
        bias: tf.Tensor | None = None,
        activation: str = "linear",
    ) -> tf.Tensor:
        return self._run(
            raw_ops.blocksparse_bprop, output_gradient, kernel, image_size, _listed(bias), activation=activation
        )

    def updat(self, inputs: tf.Tensor, output_gradient: tf.Tensor) -> tf.Tensor:
        return self._run(raw_ops.blocksparse_updat, inputs, output_gradient)

    def fused(
        self,
        source: tf.Tensor,
        kernel: tf.Tensor,
        epilogue: Epilogue,
        image_size: Sequence[int] | tf.Tensor | None = None,
        prepare: bool = False,
    ) -> tf.Tensor:
        """`fprop`, or with `image_size` `bprop`, and a whole epilogue. `kernel` may be float32 for half precision.

        With `prepare`, the op keeps the weights packed for later calls, unless a tape is watching them.
        """
        weights = [kernel, *epilogue.vectors.values()]
        prepare = prepare and not is_watched(weights)
        if epilogue.activation not in GRADIENTS_BY_OUTPUT and is_watched([source, *weights, *epilogue.residuals]):
            # Its gradient needs its input, which costs less to keep than to convolve again.
            linear = replace(epilogue, activation="linear")
            return epilogue.activate(self.fused(source, kernel, linear, image_size, prepare))
        arguments = epilogue.arguments() | {"prepare": prepare}
        if prepare and tf.executing_eagerly():
            arguments["input_holders"] = eager_input_holders()
        if image_size is None:
            return self._run(raw_ops.blocksparse_fused_fprop, source, kernel, **arguments)
        return self._run(raw_ops.blocksparse_fused_bprop, source, kernel, image_size, **arguments)

    @cached_property
    def _eager_attributes(self) -> dict[str, Any]:
        return self.attributes() | {name: loans.lend(getattr(self, name)) for name in _TABLES}

    def _run(self, op: Callable[..., tf.Tensor], *inputs: Any, **arguments: Any) -> tf.Tensor:
        warn_of_an_unused_gpu()
        if tf.executing_eagerly():
            return op(*inputs, **arguments, **self._eager_attributes)
        # An unknown size may depend on a tensor's values, which XLA must not meet unless the user asks for it.
        with nullcontext() if self.image_tables else tf.xla.experimental.jit_scope(compile_ops=False):
            return op(*inputs, **arguments, **self.attributes())


def _listed(bias: tf.Tensor | None) -> list[tf.Tensor]:
    return [] if bias is None else [bias]
