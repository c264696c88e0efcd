"""From the graph to a Keras model: a block-sparse layer for each convolution that is replaced."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from ...graph import Activation, Convolution, Graph, Tensor
from ...lut import ChannelMap
from ..layers import BlocksparseConv, BlocksparseConvTranspose
from ._copies import copy_whole, from_own_config
from ._stock import SEPARABLE, any_shape, assign_weights, common_arguments, is_transposed, kernel_of
from ._structure import Rewrite, Structure, named_arguments


def write(
    structure: Structure, graph: Graph, tensors: Mapping[Tensor, keras.KerasTensor], algorithm: str, freezes: bool
) -> keras.Model:
    """If it `freezes`, the batch norms that layers take in come frozen."""
    rewrites, hidden = list[Rewrite](), {}
    for own in (own for own in graph.convolutions if own.is_replaced):
        layers = [_extended(own)] if own.is_ours else _twins(own, algorithm)
        if freezes and "batch norm" in own.taken:
            layers[-1].batch_norm.trainable = False
        if own.origin not in structure.nodes:
            hidden[own.origin] = layers
        for node in structure.nodes.get(own.origin, []):
            before = [step.origin for role, step in own.taken.items() if role == "padding"]
            chain = [*before, node, *(step.origin for role, step in own.taken.items() if role != "padding")]
            given = named_arguments(node)
            residual = tensors[own.inputs[1]] if "add" in own.taken else given.get("residual")
            # A mode that was given to the convolution never reached the batch norm after it.
            training = None if "batch norm" in own.taken else given.get("training")
            source = before[0].input_tensors[0] if before else given["inputs"]
            rewrites.append(Rewrite(chain, layers, source, residual, layers[-1], training))
    return structure.rebuild(rewrites, hidden)


def changed_copy(layer: keras.Layer, flat: Any = None, output_order: Any = None, **changes: Any) -> keras.Layer:
    """Of a block-sparse layer, with other arguments, perhaps another kernel, and its vectors in another order."""
    parts = {"batch_norm": copy_whole(layer.batch_norm), "activation": copy_whole(layer.activation)}
    copy = from_own_config(layer, **parts | changes | {"channel_map": changes["channel_map"].to_config()})
    copy.build(any_shape(layer, layer.channel_map.in_channels))
    for weight, copied in zip(layer.weights, copy.weights, strict=False):  # a new batch norm's come last
        if weight is kernel_of(layer):
            copy._assign_kernel(np.array(weight.numpy()) if flat is None else flat)
        else:
            copied.assign(weight.numpy()[slice(None) if output_order is None else output_order])
        copied.trainable = weight.trainable
    return copy


def _taken_in(own: Convolution) -> dict[str, Any]:
    """As arguments of our layer."""
    arguments: dict[str, Any] = {"padding": own.window.padding} if "padding" in own.taken else {}
    if "batch norm" in own.taken:
        arguments["batch_norm"] = copy_whole(own.taken["batch norm"].origin.operation)
    if isinstance(step := own.taken.get("activation"), Activation):
        is_leaky = step.function == "leaky_relu"
        arguments["activation"] = keras.layers.LeakyReLU(step.slope, dtype=own.precision) if is_leaky else step.function
    return arguments


def _extended(own: Convolution) -> keras.Layer:
    flat = None if own.channel_map is own.origin.channel_map else _flat_kernel(own)
    return changed_copy(own.origin, flat, channel_map=own.channel_map, **_taken_in(own))


def _twins(own: Convolution, algorithm: str) -> list[keras.Layer]:
    """The layers that take a stock one's place: two for a separable one, and else one."""
    layer, arguments = own.origin, {"activation": copy_whole(own.origin.activation)} | _taken_in(own)
    kind = BlocksparseConvTranspose if is_transposed(layer) else BlocksparseConv
    is_separable = isinstance(layer, SEPARABLE)
    names = "kernel_size", "strides", "dilation_rate", *["output_padding"] * is_transposed(layer)
    geometry = {name: getattr(layer, name) for name in names} | {"padding": arguments.pop("padding", layer.padding)}
    twin = kind(
        own.ordered_map(),
        **({"kernel_size": (1,) * layer.rank} if is_separable else geometry),
        activity_regularizer=layer.activity_regularizer,
        algorithm=algorithm,
        **arguments | common_arguments(layer, kind),
    )
    twin.build(any_shape(layer, own.channel_map.in_channels))
    assign_weights(twin, _flat_kernel(own), layer)
    if own.output_order is not None:
        twin.__dict__["_output_places"] = np.argsort(own.output_order).tolist()
        for vector in twin.weights[1:]:
            vector.assign(keras.ops.take(vector, own.output_order))
    return [_depthwise_half(layer, geometry | {"algorithm": algorithm}), twin] if is_separable else [twin]


def _flat_kernel(own: Convolution) -> NDArray[Any]:
    # A transposed layer keeps its weights in the order of the convolution that runs the other way.
    assert own.kernel is not None
    blocks = own.channel_map
    pairs = blocks.transposed().pair_channels()[::-1] if is_transposed(own.origin) else blocks.pair_channels()
    return own.kernel.filters_of(*pairs).ravel()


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
