"""From block-sparse layers to stock ones."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import layers as stock
from numpy.typing import NDArray

from ...graph._nodes import reordered
from ...lut import ChannelMap, Window
from .._private import Node, layers_within
from ..layers import BlocksparseConvTranspose
from ._copies import copy_whole
from ._stock import (
    DEPTHWISE,
    PLAIN,
    SPARSE,
    TRANSPOSED,
    ZERO_PADDING,
    any_shape,
    assign_weights,
    common_arguments,
)
from ._structure import Rewrite, Structure, named_arguments
from ._writer import changed_copy

_CROPPING = (stock.Cropping1D, stock.Cropping2D, stock.Cropping3D)


def densify(model: keras.Model) -> keras.Model:
    """A new, uncompiled model of stock layers that gives the same results, and needs no blocksparse to run.

    Kernels are dense, with zeros outside the blocks, except that a depthwise map becomes a depthwise layer.

    >>> from blocksparse.layers import BlocksparseConv
    >>> sparse = keras.Sequential([keras.Input((8, 8, 32)), BlocksparseConv(ChannelMap.grouped(32, 16, 4), 3)])
    >>> tuple(densify(sparse).layers[0].kernel.shape)
    (3, 3, 32, 16)
    """
    structure = Structure(model)
    for holder in structure.nodes:
        for layer in layers_within(holder) if isinstance(holder, keras.Layer) else ():
            if isinstance(layer, SPARSE) and (layer not in structure.nodes or type(layer) not in SPARSE):
                raise ValueError(
                    f"layer {layer.name!r} cannot be replaced, since it is a subclass or lies inside a custom layer; "
                    "its dense_kernel() has the weights for a stock layer"
                )
    return with_stock_layers(structure, [layer for layer in structure.nodes if isinstance(layer, SPARSE)])


def with_stock_layers(structure: Structure, ours: list[keras.Layer]) -> keras.Model:
    names = Counter(layer.name for layer in layers_within(structure.model))
    restored = _in_their_old_order(structure, ours)
    return structure.rebuild(
        own for layer in ours for own in _rewrites(restored.get(layer, layer), structure.nodes[layer], names)
    )


def _in_their_old_order(structure: Structure, ours: list[keras.Layer]) -> dict[keras.Layer, keras.Layer]:
    """Copies of the layers between which `sparsify` has moved channels."""
    nodes = {layer: structure.nodes[layer][0] for layer in ours if len(structure.nodes[layer]) == 1}
    readers = {id(node.input_tensors[0]): layer for layer, node in nodes.items() if not layer.lora_enabled}
    reads = Counter(id(own) for calls in structure.nodes.values() for node in calls for own in node.input_tensors)
    reads.update(id(own) for model in structure.models for own in model.outputs)
    inputs, outputs = {}, {}
    for layer in readers.values():
        if layer._output_places and reads[key := id(nodes[layer].outputs[0])] == 1 and key in readers:
            outputs[layer] = inputs[readers[key]] = np.array(layer._output_places)
    maps = {own: reordered(own.channel_map, inputs.get(own), outputs.get(own)) for own in inputs | outputs}
    return {own: changed_copy(own, None, outputs.get(own), channel_map=maps[own]) for own in maps}


def convolution_name(name: str) -> str:
    """That of a layer's stock convolution, where further stock layers follow it."""
    return f"{name}_convolution"


def _rewrites(layer: keras.Layer, nodes: list[Node], names: Counter[str]) -> Iterator[Rewrite]:
    """For each call of a layer, of which only some may have a residual."""
    calls = [named_arguments(node) for node in nodes]
    has_residual = any(call.get("residual") is not None for call in calls)
    *first, last = _stock_layers(layer, names, ends_apart=has_residual)
    add = stock.Add(dtype=layer.dtype_policy, name=f"{layer.name}_residual") if has_residual else None
    for node, call in zip(nodes, calls, strict=True):
        layers = [*first, last] if call.get("residual") is None else [*first, add, last]
        yield Rewrite([node], layers, call["inputs"], call.get("residual"), add, call.get("training"))


def _stock_layers(layer: keras.Layer, names: Counter[str], ends_apart: bool) -> list[keras.Layer]:
    """The last of them has the layer's name, by which losses and `get_layer` know its output.

    With `ends_apart`, that one is the activation alone.
    """
    ending = {"activation": copy_whole(layer.activation), "activity_regularizer": layer.activity_regularizer}
    convert = _transposed if isinstance(layer, BlocksparseConvTranspose) else _plain
    if layer.batch_norm is None and layer.data_format == "channels_last" and not ends_apart:
        return convert(layer, ending | {"name": layer.name})
    parts = convert(layer, {"name": convolution_name(layer.name)})
    if layer.data_format == "channels_first":  # which TensorFlow's convolutions take on only some processors
        axes = range(1, layer.rank + 1)
        there = stock.Permute((*(axis + 1 for axis in axes), 1), dtype=layer.dtype_policy, name=f"{layer.name}_last")
        back = stock.Permute((layer.rank + 1, *axes), dtype=layer.dtype_policy, name=f"{layer.name}_first")
        parts = [there, *parts, back]
    if layer.batch_norm is not None:
        parts.append(norm := copy_whole(layer.batch_norm))
        if names[norm.name] > 1:
            norm.name = f"{layer.name}_{norm.name}"
    return [*parts, stock.Activation(**ending, dtype=layer.dtype_policy, name=layer.name)]


def _plain(layer: keras.Layer, ending: dict[str, Any]) -> list[keras.Layer]:
    window, kernel = layer._window, keras.ops.convert_to_numpy(layer.dense_kernel())
    dilations, padding, borders = window.dilations, layer.padding, []
    if max(window.strides) > 1 or layer.rank == 3:  # where TensorFlow's CPU kernels take no dilation
        kernel, dilations = _dilated(kernel, window), (1,) * layer.rank
    if padding not in ("valid", "same"):
        sides = np.array(window.padding) if padding != "causal" else np.array([[window.dilated_size[0] - 1, 0]])
        padding, name = "valid", layer.name
        borders = _border(layer, ZERO_PADDING, sides, f"{name}_padding") + _border(
            layer, _CROPPING, -sides, f"{name}_cropping"
        )
    arguments = {"strides": window.strides, "padding": padding, "dilation_rate": dilations, **ending}

    inputs, outputs = layer.channel_map.in_channels, layer.filters
    can_be_depthwise = layer.rank < 3 and len(set(window.strides)) == 1 and layer.kernel_constraint is None
    if (
        can_be_depthwise
        and outputs % inputs == 0
        and layer.channel_map == ChannelMap.depthwise(inputs, outputs // inputs)
    ):
        kernel = kernel.sum(axis=-2).reshape(*kernel.shape[:-1], -1)
        return [
            *borders,
            _built(DEPTHWISE[layer.rank - 1], layer, kernel, depth_multiplier=outputs // inputs, **arguments),
        ]
    return [*borders, _built(PLAIN[layer.rank - 1], layer, kernel, filters=outputs, **arguments)]


def _transposed(layer: keras.Layer, ending: dict[str, Any]) -> list[keras.Layer]:
    window = layer._window
    kernel, kind = _dilated(keras.ops.convert_to_numpy(layer.dense_kernel()), window), TRANSPOSED[layer.rank - 1]
    arguments = {"filters": layer.filters, "strides": window.strides, **ending}
    if layer.padding in ("valid", "same") and layer.output_padding is None:
        return [_built(kind, layer, kernel, padding=layer.padding, **arguments)]
    # The whole result, cut to size. Taps of zero reach the positions that a negative cut adds.
    cuts = np.array(window.padding)
    added = np.maximum(-cuts, 0)
    added[:, 1] += np.maximum(np.array(window.strides) - window.dilated_size - added.sum(axis=1), 0)
    cropping = _border(layer, _CROPPING, cuts + added, ending["name"])
    arguments["name"] += "_uncropped" if cropping else ""
    return [_built(kind, layer, np.pad(kernel, [*added, (0, 0), (0, 0)]), **arguments), *cropping]


def _dilated(kernel: NDArray[Any], window: Window) -> NDArray[Any]:
    spread = np.zeros((*window.dilated_size, *kernel.shape[-2:]), kernel.dtype)
    spread[tuple(slice(None, None, step) for step in window.dilations)] = kernel
    return spread


def _built(kind: Any, layer: keras.Layer, kernel: NDArray[Any], **arguments: Any) -> keras.Layer:
    arguments |= {"kernel_size": kernel.shape[:-2], "data_format": "channels_last"}
    twin = kind(**common_arguments(layer, kind) | arguments)
    twin.build(any_shape(twin, layer.channel_map.in_channels))
    assign_weights(twin, kernel, layer)
    return twin


def _border(layer: keras.Layer, kinds: tuple[Any, ...], sides: NDArray[Any], name: str) -> list[keras.Layer]:
    """Pads or crops by the positive ones of each axis's (before, after), if there are any."""
    pairs = tuple(map(tuple, np.maximum(sides, 0).tolist()))
    if not np.any(pairs):
        return []
    options = {"dtype": layer.dtype_policy, "name": name}
    if kinds[layer.rank - 1] is not stock.Cropping1D:  # which has one layout; the others default to Keras's setting
        options["data_format"] = "channels_last"
    return [kinds[layer.rank - 1](pairs if layer.rank > 1 else pairs[0], **options)]
