"""The format of the nodes in the domain `ai.blocksparse`, which src/onnxruntime/operators/ runs.

The runtime infers no shapes through these nodes, so give their outputs one wherever it is known. It plans its memory by
them, and lets a `Conv` overwrite its residual only if the two shapes are equal, symbol for symbol.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ..lut import ChannelMap, channel_bytes
from ..lut.integers import expand
from ..lut.layouts import LAYOUTS
from ..lut.packing import deserialize, serialize
from ._values import attribute

DOMAIN = "ai.blocksparse"
OPSET = 1  # of the domain, for the model's imports
FORMAT_VERSION = 1  # of each node


@dataclass(frozen=True)
class Geometry:
    """The attributes of ONNX's `Conv`, `ConvTranspose` and pools, with ONNX's meanings. An empty one is absent."""

    kernel_shape: Sequence[int]
    strides: Sequence[int] = ()
    dilations: Sequence[int] = ()
    pads: Sequence[int] = ()
    auto_pad: str = "NOTSET"
    output_padding: Sequence[int] = ()
    output_shape: Sequence[int] = ()
    ceil_mode: int = 0
    count_include_pad: int = 0

    @classmethod
    def of(cls, node: ir.Node, kernel_shape: Sequence[int] = ()) -> Self:
        """That of a standard node or one of ours. `kernel_shape` serves a convolution that leaves it to its weights."""
        given = {
            field.name: node.attributes[field.name].value for field in fields(cls) if field.name in node.attributes
        }
        given = {"kernel_shape": kernel_shape, **given}
        values: dict[str, Any] = {k: v if isinstance(v, str | int) else tuple(v) for k, v in given.items()}
        return cls(**values)

    def attributes(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        values["output_shape"] = self.output_shape[-len(self.kernel_shape) :]  # some exporters list all the axes
        values["auto_pad"] = "" if self.auto_pad == "NOTSET" else self.auto_pad
        return {k: v if isinstance(v, str | int) else [int(n) for n in v] for k, v in values.items() if v}


@dataclass(frozen=True, eq=False)
class Convolution:
    """`activation(convolution(x) + bias + residual)`.

    The map leads from the node's inputs to its outputs, in a transposed convolution too. `weights` has the shape
    `(pairs, *kernel_shape)`, in the order of `channel_map.pair_channels()`. `alpha` is the slope of "leaky_relu".
    """

    channel_map: ChannelMap
    geometry: Geometry
    weights: NDArray[np.float32]
    bias: NDArray[np.float32] | None = None
    activation: str = "linear"
    alpha: float = 0.01
    transposed: bool = False
    channels_last: bool = True
    algorithm: str = "auto"


def make_node(
    op_type: str,
    inputs: Sequence[ir.Value | None],
    attributes: Mapping[str, Any],
    name: str | None = None,
    dtype: ir.DataType = ir.DataType.FLOAT,
) -> ir.Node:
    """A node of ours with one output. Absent inputs at the end are dropped."""
    given = list(inputs)
    while given[-1] is None:
        given.pop()
    node = ir.node(op_type, given, {"format_version": FORMAT_VERSION, **attributes}, domain=DOMAIN, name=name)
    node.outputs[0].dtype = dtype
    return node


def conv(convolution: Convolution, x: ir.Value, residual: ir.Value | None = None, *, name: str) -> ir.Node:
    """A `Conv` node. The caller adds its `constants`, which are named after it, to the graph's initializers.

    The residual has the layout of the output, and may broadcast.
    """
    channel_map, geometry = convolution.channel_map, convolution.geometry
    weights = np.reshape(convolution.weights, (channel_map.pair_count, math.prod(geometry.kernel_shape)))
    if convolution.transposed:  # the core runs the opposite map backwards
        channel_map, weights = _transpose(channel_map, weights)
    attributes = {
        **geometry.attributes(),
        "tables": ir.tensor(np.frombuffer(_cpu_tables(channel_map), np.uint8)),
        "activation": convolution.activation,
        "alpha": float(convolution.alpha),
        "transposed": int(convolution.transposed),
        "channels_last": int(convolution.channels_last),
        "algorithm": convolution.algorithm,
    }
    bias = None if convolution.bias is None else vector(f"{name}.B", convolution.bias)
    return make_node("Conv", [x, vector(f"{name}.W", weights), bias, residual], attributes, name)


def constants(node: ir.Node) -> list[ir.Value]:
    """The weights and any bias of a `Conv` node."""
    return [value for value in node.inputs[1:3] if value is not None]


def pool(op_type: str, x: ir.Value, geometry: Geometry | None = None, *, name: str | None = None) -> ir.Node:
    """A channels-last "MaxPool", "AveragePool" or "GlobalAveragePool". The last has no geometry, and keeps the rank."""
    return make_node(op_type, [x], geometry.attributes() if geometry else {}, name)


def move_channels(x: ir.Value, *, last: bool, name: str | None = None) -> ir.Node:
    """A `Transpose` of a float32 tensor's channels from axis 1 to the end, or back, that uses all the threads."""
    return make_node("ChannelsLast" if last else "ChannelsFirst", [x], {}, name)


def read_conv(node: ir.Node) -> Convolution:
    """The reverse of `conv`."""
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    check_version(node)
    geometry, transposed = Geometry.of(node), bool(attributes.get("transposed", 0))
    with damaged(node):
        channel_map = _read_map(attributes["tables"].tobytes())
        weights, *bias = (value.const_value.numpy() for value in constants(node) if value.const_value is not None)
        weights = weights.reshape(channel_map.pair_count, *geometry.kernel_shape)
    if transposed:
        channel_map, weights = _transpose(channel_map, weights)
    return Convolution(
        channel_map,
        geometry,
        weights,
        bias[0] if bias else None,
        transposed=transposed,
        channels_last=bool(attributes.get("channels_last", 1)),
        **{name: attributes[name] for name in ("activation", "alpha", "algorithm") if name in attributes},
    )


def check_version(node: ir.Node) -> None:
    if (version := attribute(node, "format_version")) != FORMAT_VERSION:
        raise ValueError(
            f"the node {node.name!r} has format version {version}, but this release reads version {FORMAT_VERSION}; "
            "upgrade blocksparse"
        )


@contextmanager
def damaged(node: ir.Node) -> Iterator[None]:
    """Encloses the reading of a node's tables and weights."""
    try:
        yield
    except (AttributeError, KeyError, IndexError, ValueError) as problem:
        raise ValueError(
            f"the node {node.name!r} is damaged ({problem}); compile the original model again"
        ) from problem


def vector(name: str, values: NDArray[Any], dtype: Any = np.float32) -> ir.Value:
    tensor = ir.tensor(np.ascontiguousarray(values, dtype).ravel(), name=name)
    return ir.Value(name=name, shape=ir.Shape([values.size]), type=ir.TensorType(tensor.dtype), const_value=tensor)


def _transpose(channel_map: ChannelMap, weights: NDArray[np.float32]) -> tuple[ChannelMap, NDArray[np.float32]]:
    """The opposite map, and the weights in the order of its pairs."""
    block, place = expand(np.diff(channel_map.pair_offsets))
    column, row = place // channel_map.output_counts[block], place % channel_map.output_counts[block]
    order = channel_map.pair_offsets[block] + row * channel_map.input_counts[block] + column
    return channel_map.transposed(), weights[order]


def _cpu_tables(channel_map: ChannelMap) -> bytes:
    """The channel tables without the tensor cores' matrices, which can outweigh the weights."""
    tables = deserialize(channel_bytes(channel_map), LAYOUTS)
    return serialize(
        {name: rows for name, rows in tables.items() if "bsr" not in name and "sorted" not in name}, LAYOUTS
    )


def _read_map(data: bytes) -> ChannelMap:
    tables = deserialize(data, LAYOUTS)
    if serialize(tables, LAYOUTS) != data:
        raise ValueError("its tables do not match their checksum")
    channels = tables["ck_lut"].ravel().astype(np.int64)
    blocks = [
        (channels[first:][:inputs], channels[first + inputs :][:outputs])
        for first, inputs, outputs, _ in tables["block_lut"].tolist()
    ]
    return ChannelMap(blocks, *tables["sizes"][0, :2].tolist())
