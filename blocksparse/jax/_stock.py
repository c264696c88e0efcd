"""A pass in JAX's own operations, for an exported program, whose runtime does not have our kernels."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from ..core._epilogue import Epilogue
from ..lut import ChannelMap
from ._custom_call import Pass

_MOST_DENSE_WEIGHTS = 1 << 28


def in_stock_operations(own: Pass, result_shape: tuple[Any, ...], source: Any, operand: Any, *others: Any) -> Any:
    result = jax.ShapeDtypeStruct(result_shape, source.dtype)
    if own.name == "fprop":
        sums = _convolve(own, source, operand)
    elif own.name == "bprop":
        (sums,) = jax.linear_transpose(lambda images: _convolve(own, images, operand), result)(source)
    else:
        (sums,) = jax.linear_transpose(lambda kernel: _convolve(own, source, kernel), result)(operand)
    if own.finish is None:
        return sums
    vectors = dict(zip(own.tensor_names[2:], others, strict=True))
    residual = vectors.pop("residual", None)
    numbers: dict[str, Any] = {"activation": own.activation, "negative_slope": own.negative_slope}
    epilogue = Epilogue(vectors=vectors, residual=residual, epsilon=own.epsilon, **numbers)
    return own.finish(sums, epilogue, own.spec.channels_last)


def _convolve(own: Pass, images: Any, kernel: Any) -> Any:
    spec, rank = own.spec, images.ndim - 2
    weights, groups = _stock_kernel(own.channel_map, kernel.astype(images.dtype), spec.filter_size[-rank:])
    sides, axes = spec.explicit_paddings[-2 * rank :], "DHW"[-rank:]
    layout = f"N{axes}C" if spec.channels_last else f"NC{axes}"
    return jax.lax.conv_general_dilated(
        images,
        weights,
        spec.strides[-rank:],
        "SAME" if spec.padding == "SAME" else list(zip(sides[::2], sides[1::2], strict=True)),
        rhs_dilation=spec.dilations[-rank:],
        dimension_numbers=(layout, f"OI{axes}", layout),
        feature_group_count=groups,
        precision="default" if own.allow_tf32 else "highest",
    )


def _stock_kernel(channel_map: ChannelMap, kernel: Any, filter_size: tuple[int, ...]) -> tuple[Any, int]:
    """`(outputs, inputs of a group, *filter_size)`, with zeros outside the blocks, and the number of groups."""
    inputs, outputs, groups = channel_map.in_channels, channel_map.out_channels, len(channel_map)
    if not (inputs % groups or outputs % groups) and channel_map == ChannelMap.grouped(inputs, outputs, groups):
        return kernel.reshape(outputs, -1, *filter_size), groups
    if (size := math.prod(shape := (outputs, inputs, *filter_size))) > _MOST_DENSE_WEIGHTS:
        raise ValueError(
            f"an export from JAX holds dense kernels of up to {_MOST_DENSE_WEIGHTS} weights, but one has {size}. "
            "Export a Keras model with KERAS_BACKEND=tensorflow, which keeps its blocks"
        )
    places = channel_map.pair_channels()[::-1]
    return jnp.zeros(shape, kernel.dtype).at[places].add(kernel.reshape(-1, *filter_size)), 1
