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
from ._graph import Graph, copy_state, copy_without_state, layers_within

# By rank, from 1.
PLAIN = (stock.Conv1D, stock.Conv2D, stock.Conv3D)
TRANSPOSED = (stock.Conv1DTranspose, stock.Conv2DTranspose, stock.Conv3DTranspose)
DEPTHWISE = (stock.DepthwiseConv1D, stock.DepthwiseConv2D)
SPARSE = (BlocksparseConv, BlocksparseConvTranspose)

_KERNEL_ARGUMENTS = ("initializer", "regularizer", "constraint")


def common_arguments(layer: keras.Layer, new_kind: type) -> dict[str, Any]:
    """What passes unchanged between a stock convolution and a block-sparse one."""
    names = "data_format", "use_bias", "trainable", "name", *(f"bias_{name}" for name in _KERNEL_ARGUMENTS)
    old, new = ("depthwise" if kind in DEPTHWISE else "kernel" for kind in (type(layer), new_kind))
    arguments = {name: getattr(layer, name) for name in names} | {"dtype": layer.dtype_policy}
    return arguments | {f"{new}_{name}": getattr(layer, f"{old}_{name}") for name in _KERNEL_ARGUMENTS}


def assign_weights(layer: keras.Layer, kernel: NDArray[Any], source: keras.Layer) -> None:
    """Gives `layer` the kernel, and the bias of `source`. What is frozen there stays so."""
    layer.kernel.assign(kernel)
    layer.kernel.trainable = source.kernel.trainable
    if source.use_bias:
        layer.bias.assign(source.bias)
        layer.bias.trainable = source.bias.trainable


class StockConvolution:
    def __init__(self, layer: keras.Layer) -> None:
        self.layer = layer
        self.is_transposed = isinstance(layer, TRANSPOSED)
        *self._filter_size, rows, columns = layer.kernel.shape
        self.taps = math.prod(self._filter_size)
        if isinstance(layer, DEPTHWISE):
            self.groups, self.channels = rows, (rows, rows * columns)
        else:
            self.groups = getattr(layer, "groups", 1)
            self.channels = (columns, rows) if self.is_transposed else (rows * self.groups, columns)

    def _kernel(self) -> NDArray[Any]:
        """(taps, inputs of a group, outputs)"""
        kernel: NDArray[Any] = self.layer.kernel.numpy()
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
        return (by_group.T if self.is_transposed else by_group).reshape(self.layer.kernel.shape[-2:])

    def sparse_twin(self, channel_map: ChannelMap, batch_norm: keras.Layer | None, relu: bool) -> keras.Layer:
        layer = self.layer
        kind = BlocksparseConvTranspose if self.is_transposed else BlocksparseConv
        twin = kind(
            channel_map,
            tuple(layer.kernel_size),
            tuple(layer.strides),
            layer.padding,
            dilation_rate=tuple(layer.dilation_rate),
            activation="relu" if relu else layer.activation,
            activity_regularizer=layer.activity_regularizer,
            batch_norm=None if batch_norm is None else copy_without_state(batch_norm),
            **({"output_padding": layer.output_padding} if self.is_transposed else {}),
            **common_arguments(layer, kind),
        )
        twin.build(any_shape(layer, self.channels[0]))
        assign_weights(twin, self._flat_kernel(channel_map), layer)
        if batch_norm is not None:
            copy_state(batch_norm, twin.batch_norm)
        return twin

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


def any_shape(layer: keras.Layer, channels: int) -> tuple[int | None, ...]:
    image = [None] * getattr(layer, "rank", len(np.atleast_1d(layer.kernel_size)))
    return (None, *image, channels) if layer.data_format == "channels_last" else (None, channels, *image)


def find_convolutions(graph: Graph, exclude: Any) -> dict[keras.Layer, str | None]:
    """Every convolution layer in the model, with the reason to leave it alone if there is one."""
    every = list(dict.fromkeys(part for x in graph.nodes if isinstance(x, keras.Layer) for part in layers_within(x)))
    excluded = set()
    for entry in [exclude] if isinstance(exclude, str) or not isinstance(exclude, Iterable) else exclude:
        matches = [layer for layer in every if layer is entry or (isinstance(entry, str) and layer.name == entry)]
        if not matches:
            raise ValueError(f"exclude must hold layers of model {graph.model.name!r} or their names, got {entry!r}")
        excluded |= {part for layer in matches for part in layers_within(layer)}

    def obstacle(layer: keras.Layer) -> str | None:
        if isinstance(layer, SPARSE):
            return "already block-sparse"
        if layer in excluded:
            return "excluded"
        if layer not in graph.nodes:
            return "inside a custom layer"
        if type(layer) not in (*PLAIN, *TRANSPOSED, *DEPTHWISE):
            return f"a subclass, {type(layer).__name__}"
        if getattr(layer, "lora_enabled", False):
            return "uses LoRA"
        return "constrained in the depthwise layout" if getattr(layer, "depthwise_constraint", None) else None

    kinds = (*PLAIN, *TRANSPOSED, *DEPTHWISE, *SPARSE)
    return {layer: obstacle(layer) for layer in every if isinstance(layer, kinds) and layer.built}
