"""A pass and its epilogue as standard ONNX nodes, for the converters that let a library write its own."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ..lut import ChannelMap, Window
from ._epilogue import Epilogue
from ._spec import Spec
from ._standard import StockWeight, fixed_padding

Shape = Sequence[int | None]
_END = np.iinfo(np.int64).max


class Graph(Protocol):
    """A converter's graph, whose values are of its own type."""

    def node(self, kind: str, *inputs: Any, **attributes: Any) -> Any: ...

    def constant(self, array: NDArray[Any]) -> Any: ...

    def array_of(self, value: Any) -> NDArray[Any] | None:
        """None unless the value is a constant."""

    def cast(self, value: Any, dtype: np.dtype[Any]) -> Any: ...


class Writer:
    """For images of one dtype and shape. Between its first node and its last, their channels come first."""

    def __init__(self, graph: Graph, spec: Spec, kernel_map: ChannelMap, dtype: Any, shape: Shape) -> None:
        self._graph, self._node, self._map, self._dtype = graph, graph.node, kernel_map, np.dtype(dtype)
        self._rank = rank = len(shape) - 2
        self._channels_last, sides = spec.channels_last, spec.explicit_paddings[-2 * rank :]
        self._size = self._size_in(shape)
        padding = "same" if spec.padding == "SAME" else list(zip(sides[::2], sides[1::2], strict=True))
        self._window = Window(spec.filter_size[-rank:], spec.strides[-rank:], spec.dilations[-rank:], padding)

    def write(self, images: Any, kernel: Any, epilogue: Epilogue, transposed_shape: Shape | None = None) -> Any:
        """The forward pass, or the transposed one with a result of this shape."""
        window, stock = self._window, StockWeight(self._map, self._window.filter_size)
        vectors = {name: self._in_dtype(vector) for name, vector in epilogue.vectors.items()}
        if "scale" in vectors:
            raise ValueError("a convolution with a scale for each channel has no ONNX export; multiply after it")
        operands = self._channels_first(images), self._weight(kernel, stock)
        bias = [vectors["bias"]] if "bias" in vectors else []
        geometry = {"kernel_shape": window.filter_size, "strides": window.strides, "dilations": window.dilations}
        attributes = {name: list(numbers) for name, numbers in geometry.items()} | {"group": stock.groups}
        if transposed_shape is None:
            values, channels = self._convolved(*operands, bias, attributes), self._map.out_channels
        else:
            cuts = self._cuts(self._size_in(transposed_shape))
            values, channels = self._transposed(*operands, bias, attributes, cuts), self._map.in_channels
        if "variance" in vectors:
            gamma = vectors["gamma"] if "gamma" in vectors else self._floats([1] * channels)
            beta = vectors["beta"] if "beta" in vectors else self._floats([0] * channels)
            statistics = vectors["mean"], vectors["variance"]
            values = self._node("BatchNormalization", values, gamma, beta, *statistics, epsilon=epilogue.epsilon)
        for residual in epilogue.residuals:
            values = self._node("Add", values, self._channels_first(residual))
        values = self._activated(values, epilogue)
        return (
            self._node("Transpose", values, perm=[0, *range(2, self._rank + 2), 1]) if self._channels_last else values
        )

    def _weight(self, kernel: Any, stock: StockWeight) -> Any:
        if (flat := self._graph.array_of(kernel)) is not None:
            return self._floats(stock.of(flat))
        by_pair = self._node("Reshape", self._in_dtype(kernel), self._integers([-1, self._window.taps]))
        by_pair = self._node("Pad", by_pair, self._integers([0, 0, 1, 0]))
        parts = [self._node("Gather", by_pair, self._graph.constant(row)) for row in stock.sources()]
        return self._node("Reshape", self._node("Sum", *parts), self._integers(stock.shape))

    def _convolved(self, images: Any, weight: Any, bias: list[Any], attributes: dict[str, Any]) -> Any:
        window = self._window
        pairs = fixed_padding(window) if None in self._size else window.padding_on(self._size)
        if pairs is None:
            # ONNX Runtime's `auto_pad` takes no dilation, and crops where a stride is longer than the filter.
            if max(window.dilations) == 1 and min(np.subtract(window.filter_size, window.strides)) >= 0:
                return self._node("Conv", images, weight, *bias, auto_pad="SAME_UPPER", **attributes)
            return self._node("Conv", self._padded_for_same(images), weight, *bias, **attributes)
        if np.min(pairs) < 0:
            return self._node("Conv", self._padded(images, np.array(pairs)), weight, *bias, **attributes)
        return self._node("Conv", images, weight, *bias, pads=np.transpose(pairs).ravel().tolist(), **attributes)

    def _cuts(self, result_size: Shape) -> NDArray[Any]:
        """What goes from each end of the positions that the taps reach. An unknown size is the shortest that fits."""
        cuts = np.array(self._window.padding)
        for axis, (length, wanted) in enumerate(zip(self._size, result_size, strict=True)):
            if length is not None and wanted is not None:
                cuts[axis, 1] += self._window.transposed_length(axis, length) - wanted
        return cuts

    def _transposed(self, images: Any, weight: Any, bias: list[Any], attributes: dict[str, Any], cuts: Any) -> Any:
        extras = np.maximum(-cuts[:, 1], 0)
        if cuts[:, 0].min() >= 0 and (extras < self._window.strides).all():
            ends = {"pads": np.maximum(cuts, 0).T.ravel().tolist(), "output_padding": extras.tolist()}
            return self._node("ConvTranspose", images, weight, *bias, **ends, **attributes)
        sums = self._padded(self._node("ConvTranspose", images, weight, **attributes), -cuts)
        for vector in bias:
            sums = self._node("Add", sums, self._node("Reshape", vector, self._integers([-1] + [1] * self._rank)))
        return sums

    def _padded(self, images: Any, pairs: NDArray[Any]) -> Any:
        """With zeros. Negative padding crops."""
        if pairs.max() > 0:
            images = self._node("Pad", images, self._integers(np.pad(np.maximum(pairs, 0), ((2, 0), (0, 0))).T.ravel()))
        if pairs.min() < 0:
            starts, ends = np.maximum(-pairs[:, 0], 0), np.where(pairs[:, 1] < 0, pairs[:, 1], _END)
            images = self._node("Slice", images, *map(self._integers, (starts, ends, range(2, self._rank + 2))))
        return images

    def _padded_for_same(self, images: Any) -> Any:
        """Each axis's padding is looked up by what its stride leaves over of its length."""
        window, ends = self._window, []
        rests = self._node("Mod", self._node("Shape", images), self._integers([1, 1, *window.strides]))
        firsts = np.cumsum([0, 0, 1, *window.strides[:-1]])
        places = self._node("Add", rests, self._integers(firsts))
        for end in range(2):
            sides = [
                window.padding_on((stride + rest,) * self._rank)[axis][end]
                for axis, stride in enumerate(window.strides)
                for rest in range(stride)
            ]
            ends.append(self._node("Gather", self._integers([0, *sides]), places))
        return self._node("Pad", images, self._node("Concat", *ends, axis=0))

    def _activated(self, values: Any, epilogue: Epilogue) -> Any:
        node, number = self._node, self._floats
        match epilogue.activation:
            case "linear":
                return values
            case "relu":
                return node("Relu", values)
            case "relu6":
                return node("Clip", values, number(0), number(6))
            case "leaky_relu":
                return node("LeakyRelu", values, alpha=float(epilogue.negative_slope))
            case "silu":
                return node("Mul", values, node("Sigmoid", values))
            case "hard_silu":
                return node("Mul", values, node("HardSigmoid", values, alpha=1 / 6, beta=0.5))
            case "gelu":
                gate = node("Add", node("Erf", node("Div", values, number(math.sqrt(2)))), number(1))
                return node("Mul", node("Mul", values, gate), number(0.5))
        raise ValueError(f"the activation {epilogue.activation!r} has no ONNX export")

    def _size_in(self, shape: Shape) -> tuple[Any, ...]:
        return tuple(shape[1:-1] if self._channels_last else shape[2:])

    def _channels_first(self, images: Any) -> Any:
        order = [0, self._rank + 1, *range(1, self._rank + 1)]
        return self._node("Transpose", images, perm=order) if self._channels_last else images

    def _in_dtype(self, value: Any) -> Any:
        array = self._graph.array_of(value)
        return self._graph.cast(value, self._dtype) if array is None else self._floats(array)

    def _floats(self, numbers: Any) -> Any:
        return self._graph.constant(np.array(numbers, self._dtype))

    def _integers(self, numbers: Any) -> Any:
        return self._graph.constant(np.array(numbers, np.int64))
