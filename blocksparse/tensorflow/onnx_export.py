"""Teaches tf2onnx, with which Keras exports to ONNX, the ops of the layers. It is not imported for that."""

from dataclasses import fields
from importlib import import_module
from typing import Any

import numpy as np
import wrapt
from numpy.typing import NDArray

from ..core._epilogue import Epilogue
from ..core._onnx_nodes import Writer
from ..core._spec import Spec
from ..lut import ChannelMap
from ..lut.layouts import LAYOUTS
from ..lut.packing import deserialize


class _Graph:
    """Its values are the names of tensors."""

    def __init__(self, graph: Any, utils: Any) -> None:
        self._graph, self._utils = graph, utils

    def node(self, kind: str, *inputs: str, **attributes: Any) -> Any:
        return self._graph.make_node(kind, list(inputs), attributes).output[0]

    def constant(self, array: NDArray[Any]) -> Any:
        return self._graph.make_const(self._utils.make_name("blocksparse"), array).output[0]

    def array_of(self, value: str) -> NDArray[Any] | None:
        node = self._graph.get_node_by_output(value)
        while node.type == "Identity":
            node = node.inputs[0]
        return node.get_tensor_value(as_list=False) if node.is_const() else None

    def cast(self, value: str, dtype: np.dtype[Any]) -> Any:
        return self.node("Cast", value, to=self._utils.map_numpy_to_onnx_dtype(dtype))


def _register(handler: Any) -> None:
    @handler.tf_op(["BlocksparseFusedFprop", "BlocksparseFusedBprop"])
    class Handler:
        @classmethod
        def version_11(cls, graph: Any, node: Any, **_: Any) -> None:
            _replace(graph, node, import_module("tf2onnx.utils"))


def _replace(graph: Any, node: Any, utils: Any) -> None:
    def text(name: str) -> str:
        return str(node.get_attr_value(name).decode())

    attributes = {field.name: node.get_attr_value(field.name) for field in fields(Spec)}
    attributes.update(padding=text("padding"), data_format=text("data_format"))
    spec = Spec(**attributes)
    (images, kernel, *rest), (result,) = node.input, node.output
    is_transposed = node.type == "BlocksparseFusedBprop"
    rest = rest[is_transposed:]
    residual = rest.pop(0) if node.get_attr_value("residual_count") else None
    vectors = {name.decode(): own for name, own in zip(node.get_attr_value("vector_names", []), rest, strict=True)}
    numbers = node.get_attr_value("negative_slope"), float(text("epsilon"))
    epilogue = Epilogue(vectors, residual, text("activation"), *numbers)

    dtype, shapes = graph.get_dtype(result), [graph.get_shape(own) for own in (images, result)]
    given, wanted = ([None if length < 0 else length for length in shape] for shape in shapes)
    writer = Writer(_Graph(graph, utils), spec, _map_in(spec), utils.map_onnx_to_numpy_type(dtype), given)
    values = writer.write(images, kernel, epilogue, wanted if is_transposed else None)
    graph.remove_node(node.name)
    graph.make_node("Identity", [values], name=node.name, outputs=[result], shapes=shapes[1:], dtypes=[dtype])


def _map_in(spec: Spec) -> ChannelMap:
    tables = deserialize(spec.channel_tables, LAYOUTS)
    sizes, blocks = (LAYOUTS[name].unpack(tables[name]) for name in ("sizes", "block_lut"))
    channels = np.split(tables["ck_lut"].ravel(), blocks["first_channel"][1:])
    pairs = [(own[:count], own[count:]) for own, count in zip(channels, blocks["input_count"], strict=True)]
    return ChannelMap(pairs, sizes["in_channels"].item(), sizes["out_channels"].item())


wrapt.register_post_import_hook(_register, "tf2onnx.handler")
