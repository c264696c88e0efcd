"""Keras's own convolution layers, seen alike: which to leave alone, their weights, and their block-sparse twins."""

import math
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
from keras import layers as stock
from numpy.typing import NDArray

from ..layers import BlocksparseConv, BlocksparseConvTranspose
from ..lut import ChannelMap
from ._copies import copy_whole, layers_within
from ._graph import Graph

# By rank, from 1.
PLAIN = (stock.Conv1D, stock.Conv2D, stock.Conv3D)
TRANSPOSED = (stock.Conv1DTranspose, stock.Conv2DTranspose, stock.Conv3DTranspose)
DEPTHWISE = (stock.DepthwiseConv1D, stock.DepthwiseConv2D)
SEPARABLE = (stock.SeparableConv1D, stock.SeparableConv2D)
SPARSE = (BlocksparseConv, BlocksparseConvTranspose)

_KERNEL_ARGUMENTS = ("initializer", "regularizer", "constraint")


def kernel_name(kind: type) -> str:
    """What its arguments call a layer's kernel. Of a separable layer's two, the pointwise one does the work."""
    return "depthwise" if issubclass(kind, DEPTHWISE) else "pointwise" if issubclass(kind, SEPARABLE) else "kernel"


def kernel_of(layer: keras.Layer) -> keras.Variable:
    return layer.pointwise_kernel if isinstance(layer, SEPARABLE) else layer.kernel


def common_arguments(layer: keras.Layer, new_kind: type) -> dict[str, Any]:
    """What passes unchanged between a stock convolution and a block-sparse one."""
    names = "data_format", "use_bias", "trainable", "name", *(f"bias_{name}" for name in _KERNEL_ARGUMENTS)
    old, new = kernel_name(type(layer)), kernel_name(new_kind)
    arguments = {name: getattr(layer, name) for name in names} | {"dtype": layer.dtype_policy}
    return arguments | {f"{new}_{name}": getattr(layer, f"{old}_{name}") for name in _KERNEL_ARGUMENTS}


def assign_weights(layer: keras.Layer, kernel: NDArray[Any], source: keras.Layer) -> None:
    """Gives `layer` the kernel, and the bias of `source`. What is frozen there stays so."""
    layer.kernel.assign(kernel)
    layer.kernel.trainable = kernel_of(source).trainable
    if source.use_bias:
        layer.bias.assign(source.bias)
        layer.bias.trainable = source.bias.trainable


class StockConvolution:
    def __init__(self, layer: keras.Layer) -> None:
        self.layer, self.kernel = layer, kernel_of(layer)
        self.is_transposed = isinstance(layer, TRANSPOSED)
        *filter_size, rows, columns = self.kernel.shape
        self.taps = math.prod(filter_size)
        if isinstance(layer, DEPTHWISE):
            self.groups, self.channels = rows, (rows, rows * columns)
        else:
            self.groups = getattr(layer, "groups", 1)
            self.channels = (columns, rows) if self.is_transposed else (rows * self.groups, columns)

    def _kernel(self) -> NDArray[Any]:
        """(taps, inputs of a group, outputs)"""
        kernel: NDArray[Any] = self.kernel.numpy()
        kernel = kernel.swapaxes(-1, -2) if self.is_transposed else kernel
        return kernel.reshape(self.taps, -1, self.channels[1])

    def _spread(self, by_group: NDArray[Any]) -> NDArray[Any]:
        """From (inputs of a group, outputs) to (inputs, outputs)."""
        whole, groups = np.zeros(self.channels, by_group.dtype), np.arange(self.groups)
        blocks = by_group.reshape(len(by_group), self.groups, -1).swapaxes(0, 1)
        whole.reshape(self.groups, len(by_group), self.groups, -1)[groups, :, groups] = blocks
        return whole

    def nonzero_pairs(self) -> NDArray[np.bool_]:
        return self._spread(np.asarray((self._kernel() != 0).any(axis=0)))

    def energy(self) -> NDArray[np.float32]:
        """The sum of squares of each pair's filter, on a scale that neither overflows nor vanishes."""
        kernel = self._kernel().astype(np.float64)
        largest = np.abs(kernel).max()
        if not np.isfinite(largest):
            raise ValueError(f"layer {self.layer.name!r} cannot be pruned, since its kernel holds {largest}")
        return self._spread(np.square(kernel / (largest or 1)).sum(axis=0).astype(np.float32))

    def kernel_mask(self, kept_pairs: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """From (inputs, outputs) to what broadcasts against the layer's kernel."""
        groups = np.arange(self.groups)
        blocks = kept_pairs.reshape(self.groups, self.channels[0] // self.groups, self.groups, -1)[groups, :, groups]
        by_group = blocks.swapaxes(0, 1).reshape(-1, self.channels[1])
        return (by_group.T if self.is_transposed else by_group).reshape(self.kernel.shape[-2:])

    def sparse_twins(self, channel_map: ChannelMap, batch_norm: keras.Layer | None, relu: bool) -> list[keras.Layer]:
        """The layers that take its place: two for a separable one, and else one."""
        layer, is_separable = self.layer, isinstance(self.layer, SEPARABLE)
        kind = BlocksparseConvTranspose if self.is_transposed else BlocksparseConv
        twin = kind(
            channel_map,
            **({"kernel_size": (1,) * layer.rank} if is_separable else _geometry(layer)),
            activation="relu" if relu else copy_whole(layer.activation),
            activity_regularizer=layer.activity_regularizer,
            batch_norm=copy_whole(batch_norm),
            **common_arguments(layer, kind),
        )
        twin.build(any_shape(layer, self.channels[0]))
        assign_weights(twin, self._flat_kernel(channel_map), layer)
        return [_depthwise_half(layer), twin] if is_separable else [twin]

    def _flat_kernel(self, channel_map: ChannelMap) -> NDArray[Any]:
        """Without the dense kernel, which is far larger than a layer of many groups."""
        if self.is_transposed:
            outputs, inputs = channel_map.transposed().pair_channels()
        else:
            inputs, outputs = channel_map.pair_channels()
        group, place = np.divmod(inputs, self.channels[0] // self.groups)
        by_pair = self._kernel()[:, place, outputs]
        by_pair[:, group != outputs // (self.channels[1] // self.groups)] = 0
        return by_pair.T.ravel()


def _geometry(layer: keras.Layer) -> dict[str, Any]:
    sizes = {name: tuple(getattr(layer, name)) for name in ("kernel_size", "strides", "dilation_rate")}
    names = ("padding", "output_padding") if isinstance(layer, TRANSPOSED) else ("padding",)
    return sizes | {name: getattr(layer, name) for name in names}


def _depthwise_half(layer: keras.Layer) -> keras.Layer:
    *_, channels, multiplier = layer.depthwise_kernel.shape
    half = BlocksparseConv(
        ChannelMap.depthwise(channels, multiplier),
        **_geometry(layer),
        data_format=layer.data_format,
        use_bias=False,
        kernel_regularizer=layer.depthwise_regularizer,
        trainable=layer.trainable,
        dtype=layer.dtype_policy,
        name=f"{layer.name}_depthwise",
    )
    half.build(any_shape(layer, channels))
    half.kernel.assign(layer.depthwise_kernel.numpy().reshape(-1, channels * multiplier).T.ravel())
    half.kernel.trainable = layer.depthwise_kernel.trainable
    return half


def any_shape(layer: keras.Layer, channels: int) -> tuple[int | None, ...]:
    image = [None] * layer.rank
    return (None, *image, channels) if layer.data_format == "channels_last" else (None, channels, *image)


def read_exclusions(graph: Graph, exclude: Any) -> set[keras.Layer]:
    every, excluded = layers_within(graph.model), set()
    is_one = isinstance(exclude, str) or not isinstance(exclude, Iterable)
    for entry in () if exclude is None else [exclude] if is_one else exclude:
        matches = [layer for layer in every if layer is entry or (isinstance(entry, str) and layer.name == entry)]
        if not matches:
            raise ValueError(f"exclude must hold layers of model {graph.model.name!r} or their names, got {entry!r}")
        excluded |= {part for layer in matches for part in layers_within(layer)}
    return excluded


def find_convolutions(graph: Graph, excluded: set[keras.Layer]) -> dict[keras.Layer, str | None]:
    """Every convolution layer in the model, with the reason to leave it alone if there is one."""
    every = [part for layer in graph.nodes if isinstance(layer, keras.Layer) for part in layers_within(layer)]
    stock_kinds = (*PLAIN, *TRANSPOSED, *DEPTHWISE, *SEPARABLE)

    def obstacle(layer: keras.Layer) -> str | None:
        if isinstance(layer, SPARSE):
            return "already block-sparse"
        if layer in excluded:
            return "excluded"
        if layer not in graph.nodes:
            return "inside a custom layer"
        if type(layer) not in stock_kinds:
            return f"a subclass, {type(layer).__name__}"
        if getattr(layer, "lora_enabled", False):
            return "uses LoRA"
        return "constrained in the depthwise layout" if getattr(layer, "depthwise_constraint", None) else None

    return {layer: obstacle(layer) for layer in every if isinstance(layer, (*stock_kinds, *SPARSE)) and layer.built}
