"""Teaches jax2onnx, with which Keras exports to ONNX, the primitive. It is not imported for that."""

from importlib import import_module
from typing import Any

import numpy as np
import wrapt
from numpy.typing import NDArray

from ..core._epilogue import Epilogue
from ..core._onnx_nodes import Writer
from ._primitive import _pass_p


class _Graph:
    """Its values are those of `onnx_ir`."""

    def __init__(self, context: Any) -> None:
        self._builder, self._name = context.builder, context.fresh_name

    def node(self, kind: str, *inputs: Any, **attributes: Any) -> Any:
        return getattr(self._builder, kind)(*inputs, _outputs=[self._name(kind)], **attributes)

    def constant(self, array: NDArray[Any]) -> Any:
        return self._builder.add_initializer_from_array(self._name("blocksparse"), array)

    def array_of(self, value: Any) -> NDArray[Any] | None:
        return None if value.const_value is None else np.asarray(value.const_value.numpy())

    def cast(self, value: Any, dtype: np.dtype[Any]) -> Any:
        return self.node("Cast", value, to=int(import_module("onnx_ir").DataType.from_numpy(dtype)))


def _register(plugins: Any) -> None:
    plugin = type("Plugin", (plugins.PrimitiveLeafPlugin,), {"lower": staticmethod(_lower)})
    plugins.register_primitive(jaxpr_primitive=_pass_p.name)(plugin)


def _lower(context: Any, equation: Any) -> None:
    own, (result,) = equation.params["own"], equation.outvars
    if own.name != "fprop" and own.finish is None:
        raise NotImplementedError("the derivative of a block-sparse convolution has no ONNX export")
    images, kernel, *others = map(context.get_value_for_var, equation.invars)
    vectors = dict(zip(own.tensor_names[2:], others, strict=True))
    residual = vectors.pop("residual", None)
    epilogue = Epilogue(vectors, residual, own.activation, own.negative_slope, own.epsilon)
    given, wanted = (
        [length if isinstance(length, int) else None for length in tensor.aval.shape]
        for tensor in (equation.invars[0], result)
    )
    writer = Writer(_Graph(context), own.spec, own.channel_map, result.aval.dtype, given)
    values = writer.write(images, kernel, epilogue, wanted if own.name == "bprop" else None)
    declared = context.get_value_for_var(result)
    values.type, values.shape = declared.type, declared.shape
    context.bind_value_for_var(result, values)


wrapt.register_post_import_hook(_register, "jax2onnx.plugins.plugin_system")
