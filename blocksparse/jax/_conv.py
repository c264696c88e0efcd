"""The convolution as a function of arrays."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp

from ..core._algorithms import read_algorithm
from ..core._spec import Spec
from ..lut import ChannelMap, Window
from ..lut.integers import integers
from ._primitive import convolve, is_tf32_allowed


def conv(
    x: Any,
    kernel: Any,
    channel_map: Any,
    kernel_size: int | Sequence[int],
    strides: int | Sequence[int] = 1,
    padding: Any = "valid",
    dilation: int | Sequence[int] = 1,
    *,
    algorithm: str = "auto",
) -> jax.Array:
    """Convolves channels-last images in 1 to 3 dimensions, connecting only the channels in the blocks of a map.

    Args:
        x: `(batch, *image, inputs)`.
        kernel: Flat: block after block, each `(outputs, inputs, *kernel_size)`. float32 also serves half precision.
        channel_map: A `ChannelMap`, or a list of blocks `(input channels, output channels)`.
        kernel_size: A number for all image axes, or one for each. So are `strides` and `dilation`.
        padding: "valid", "same", "causal", or `((before, after), ...)`.
        algorithm: "auto", or "direct" for plain sums of products.

    >>> conv(jnp.ones((1, 3, 2)), jnp.arange(4.0), ChannelMap.depthwise(2), 2).tolist()
    [[[1.0, 5.0], [1.0, 5.0]]]
    """
    x, kernel = jnp.asarray(x), jnp.asarray(kernel)
    if not 3 <= x.ndim <= 5:
        raise ValueError(f"input must have rank 3 to 5, got rank {x.ndim} in shape {x.shape}")
    padding = padding.lower() if isinstance(padding, str) else padding
    window = Window(integers("kernel_size", kernel_size, x.ndim - 2), strides, dilation, padding)
    if kernel.dtype == jnp.float32 and x.dtype in (jnp.float16, jnp.bfloat16):
        kernel = kernel.astype(x.dtype)
    channel_map = ChannelMap.of(channel_map)
    spec = _spec_of(channel_map, window, read_algorithm(algorithm))
    return convolve(spec, "fprop", x, kernel, channel_map=channel_map, allow_tf32=is_tf32_allowed())


@lru_cache(256)
def _spec_of(channel_map: ChannelMap, window: Window, algorithm: str) -> Spec:
    return Spec.for_any_size(channel_map, window, "channels_last", algorithm=algorithm)
