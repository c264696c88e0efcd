"""Keras's own convolution layers, seen alike: which to leave alone, and their weights."""

from collections.abc import Collection, Iterable
from typing import Any

import keras
import numpy as np
from keras import layers as stock
from numpy.typing import NDArray

from ...pruning import Kernel
from .._private import layers_within
from ..layers import BlocksparseConv, BlocksparseConvTranspose
from ._structure import Structure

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


def find_convolutions(structure: Structure, excluded: Collection[keras.Layer]) -> dict[keras.Layer, str | None]:
    """Every convolution layer in the model, with the reason to leave it alone if there is one."""
    every = [part for layer in structure.nodes if isinstance(layer, keras.Layer) for part in layers_within(layer)]
    replaceable = set(structure.replaceable())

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
