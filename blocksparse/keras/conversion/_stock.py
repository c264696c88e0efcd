"""Keras's own convolution layers, seen alike: which to leave alone, their weights, and their block-sparse twins."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import layers as stock
from numpy.typing import NDArray

from ...lut import ChannelMap
from ...lut.integers import Ints
from ...pruning import Kernel
from ..layers import BlocksparseConv, BlocksparseConvTranspose
from ._copies import copy_whole, from_own_config, layers_within
from ._structure import Graph

# By rank, from 1.
PLAIN = (stock.Conv1D, stock.Conv2D, stock.Conv3D)
TRANSPOSED = (stock.Conv1DTranspose, stock.Conv2DTranspose, stock.Conv3DTranspose)
DEPTHWISE = (stock.DepthwiseConv1D, stock.DepthwiseConv2D)
SEPARABLE = (stock.SeparableConv1D, stock.SeparableConv2D)
ZERO_PADDING = (stock.ZeroPadding1D, stock.ZeroPadding2D, stock.ZeroPadding3D)
SPARSE = (BlocksparseConv, BlocksparseConvTranspose)
CONVOLUTIONS = (*PLAIN, *TRANSPOSED, *DEPTHWISE, *SEPARABLE)

_KERNEL_ARGUMENTS = ("initializer", "regularizer", "constraint")


def kernel_name(kind: type) -> str:
    """What its arguments call a layer's kernel. Of a separable layer's two, the pointwise one does the work."""
    return "depthwise" if issubclass(kind, DEPTHWISE) else "pointwise" if issubclass(kind, SEPARABLE) else "kernel"


def kernel_of(layer: keras.Layer) -> keras.Variable:
    if isinstance(layer, SPARSE):
        return layer._stored_kernel  # without any LoRA update
    return layer.pointwise_kernel if isinstance(layer, SEPARABLE) else layer.kernel


def common_arguments(layer: keras.Layer, new_kind: type) -> dict[str, Any]:
    """What passes unchanged between a stock convolution and a block-sparse one."""
    names = "data_format", "use_bias", "trainable", "name", *(f"bias_{name}" for name in _KERNEL_ARGUMENTS)
    old, new = kernel_name(type(layer)), kernel_name(new_kind)
    arguments = {name: getattr(layer, name) for name in names} | {"dtype": layer.dtype_policy}
    return arguments | {f"{new}_{name}": getattr(layer, f"{old}_{name}") for name in _KERNEL_ARGUMENTS}


def assign_weights(layer: keras.Layer, kernel: NDArray[Any], source: keras.Layer) -> None:
    """Gives `layer` the kernel, and the bias of `source`. What is frozen there stays so."""
    layer._assign_kernel(kernel) if isinstance(layer, SPARSE) else layer.kernel.assign(kernel)
    layer.kernel.trainable = kernel_of(source).trainable or (
        getattr(source, "lora_enabled", False) and source.trainable
    )
    if source.use_bias:
        layer.bias.assign(source.bias.numpy())
        layer.bias.trainable = source.bias.trainable


def is_transposed(layer: keras.Layer) -> bool:
    return isinstance(layer, (*TRANSPOSED, BlocksparseConvTranspose))


def groups_of(layer: keras.Layer) -> int:
    return int(layer.kernel.shape[-2] if isinstance(layer, DEPTHWISE) else getattr(layer, "groups", 1))


def read_kernel(layer: keras.Layer) -> Kernel:
    """A layer's weights as they are now."""
    weights = keras.ops.convert_to_numpy(layer.dense_kernel() if isinstance(layer, SPARSE) else kernel_of(layer))
    if isinstance(layer, DEPTHWISE):
        weights = weights.reshape(*weights.shape[:-2], 1, -1)
    return Kernel(weights.swapaxes(-1, -2) if is_transposed(layer) else weights, groups_of(layer), layer.name)


def in_layout_of(layer: keras.Layer, mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """From the last two axes of `read_kernel`'s weights to those of the layer's own."""
    return (mask.T if is_transposed(layer) else mask).reshape(kernel_of(layer).shape[-2:])


@dataclass
class Epilogue:
    """What a new layer does after its convolution, beyond what the old one did."""

    batch_norm: keras.Layer | None = None
    activation: Any = None


@dataclass
class Orders:
    """The old channel at each place of a new layer's tensors. None leaves them as they are."""

    inputs: Ints | None = None
    outputs: Ints | None = None

    def applied_to(self, channel_map: ChannelMap) -> ChannelMap:
        """Each block lists the same channels in the same order, so the flat kernel stays as it is."""
        counts = channel_map.in_channels, channel_map.out_channels
        inputs, outputs = (
            np.arange(count) if order is None else np.argsort(order)
            for order, count in zip((self.inputs, self.outputs), counts, strict=True)
        )
        return ChannelMap([(inputs[list(ins)], outputs[list(outs)]) for ins, outs in channel_map.blocks], *counts)


def sparse_twins(
    layer: keras.Layer,
    kernel: Kernel,
    channel_map: ChannelMap,
    padding: Any,
    epilogue: Epilogue,
    algorithm: str,
    orders: Orders | None = None,
) -> list[keras.Layer]:
    """The layers that take a stock one's place: two for a separable one, and else one."""
    kind = BlocksparseConvTranspose if is_transposed(layer) else BlocksparseConv
    geometry, is_separable = _geometry(layer) | {"padding": padding or layer.padding}, isinstance(layer, SEPARABLE)
    twin = kind(
        orders.applied_to(channel_map) if orders else channel_map,
        **({"kernel_size": (1,) * layer.rank} if is_separable else geometry),
        activation=epilogue.activation or copy_whole(layer.activation),
        activity_regularizer=layer.activity_regularizer,
        batch_norm=copy_whole(epilogue.batch_norm),
        algorithm=algorithm,
        **common_arguments(layer, kind),
    )
    twin.build(any_shape(layer, channel_map.in_channels))
    assign_weights(twin, _flat_kernel(layer, kernel, channel_map), layer)
    if orders and orders.outputs is not None:
        twin.__dict__["_output_places"] = np.argsort(orders.outputs).tolist()
        for vector in twin.weights[1:]:
            vector.assign(keras.ops.take(vector, orders.outputs))
    return [_depthwise_half(layer, geometry | {"algorithm": algorithm}), twin] if is_separable else [twin]


def _flat_kernel(layer: keras.Layer, kernel: Kernel, channel_map: ChannelMap) -> NDArray[Any]:
    # A transposed layer keeps its weights in the order of the convolution that runs the other way.
    pairs = channel_map.transposed().pair_channels()[::-1] if is_transposed(layer) else channel_map.pair_channels()
    return kernel.filters_of(*pairs).ravel()


def extended_copy(
    layer: keras.Layer, padding: Any, epilogue: Epilogue, channel_map: ChannelMap | None = None
) -> keras.Layer:
    """Of a block-sparse layer, perhaps with fewer blocks."""
    norm = copy_whole(epilogue.batch_norm or layer.batch_norm)
    changes = {"padding": padding or layer.padding, "activation": epilogue.activation or copy_whole(layer.activation)}
    changes["channel_map"] = (channel_map or layer.channel_map).to_config()
    copy = from_own_config(layer, batch_norm=norm, **changes)
    copy.build(any_shape(layer, layer.channel_map.in_channels))
    for weight, copied in zip(layer.weights, copy.weights, strict=False):  # a batch norm's come last
        if channel_map is not None and weight is kernel_of(layer):
            copy._assign_kernel(_flat_kernel(layer, read_kernel(layer), copy.channel_map))
        else:
            copied.assign(weight.numpy())
        copied.trainable = weight.trainable
    return copy


def reordered_copy(layer: keras.Layer, orders: Orders) -> keras.Layer:
    """Of a block-sparse layer that is not transposed."""
    changes = {"batch_norm": copy_whole(layer.batch_norm), "activation": copy_whole(layer.activation)}
    copy = from_own_config(layer, channel_map=orders.applied_to(layer.channel_map).to_config(), **changes)
    copy.build(any_shape(layer, layer.channel_map.in_channels))
    for weight, copied in zip(layer.weights, copy.weights, strict=True):
        is_moved = orders.outputs is not None and weight is not layer.kernel
        copied.assign(keras.ops.take(weight, orders.outputs) if is_moved else keras.ops.copy(weight))
        copied.trainable = weight.trainable
    return copy


def _geometry(layer: keras.Layer) -> dict[str, Any]:
    sizes = {name: tuple(getattr(layer, name)) for name in ("kernel_size", "strides", "dilation_rate")}
    return sizes | {"output_padding": layer.output_padding} if is_transposed(layer) else sizes


def _depthwise_half(layer: keras.Layer, geometry: dict[str, Any]) -> keras.Layer:
    *_, channels, multiplier = layer.depthwise_kernel.shape
    half = BlocksparseConv(
        ChannelMap.depthwise(channels, multiplier),
        **geometry,
        data_format=layer.data_format,
        use_bias=False,
        kernel_regularizer=layer.depthwise_regularizer,
        trainable=layer.trainable,
        dtype=layer.dtype_policy,
        name=f"{layer.name}_depthwise",
    )
    half.build(any_shape(layer, channels))
    half._assign_kernel(layer.depthwise_kernel.numpy().reshape(-1, channels * multiplier).T.ravel())
    half.kernel.trainable = layer.depthwise_kernel.trainable
    return half


def any_shape(layer: keras.Layer, channels: int) -> tuple[int | None, ...]:
    image = [None] * layer.rank
    return (None, *image, channels) if layer.data_format == "channels_last" else (None, channels, *image)


def read_exclusions(model: keras.Model, exclude: Any) -> set[keras.Layer]:
    every, excluded = layers_within(model), set()
    is_one = isinstance(exclude, str) or not isinstance(exclude, Iterable)
    for entry in () if exclude is None else [exclude] if is_one else exclude:
        matches = [layer for layer in every if layer is entry or (isinstance(entry, str) and layer.name == entry)]
        if not matches:
            raise ValueError(f"exclude must hold layers of model {model.name!r} or their names, got {entry!r}")
        excluded |= {part for layer in matches for part in layers_within(layer)}
    return excluded


def find_convolutions(graph: Graph, excluded: set[keras.Layer]) -> dict[keras.Layer, str | None]:
    """Every convolution layer in the model, with the reason to leave it alone if there is one."""
    every = [part for layer in graph.nodes if isinstance(layer, keras.Layer) for part in layers_within(layer)]
    replaceable = set(graph.replaceable())

    def obstacle(layer: keras.Layer) -> str | None:
        if isinstance(layer, SPARSE):
            return "already block-sparse"
        if layer in excluded:
            return "excluded"
        if layer not in replaceable:
            return "inside a custom layer"
        if type(layer) not in CONVOLUTIONS:
            return f"a subclass, {type(layer).__name__}"
        if getattr(layer, "lora_enabled", False):
            return "uses LoRA"
        return "constrained in the depthwise layout" if getattr(layer, "depthwise_constraint", None) else None

    return {layer: obstacle(layer) for layer in every if isinstance(layer, (*CONVOLUTIONS, *SPARSE)) and layer.built}
