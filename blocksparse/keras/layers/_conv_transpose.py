"""The block-sparse transposed convolution layer."""

from collections.abc import Sequence
from typing import Any

import keras

from ...lut import ChannelMap, Window
from ...lut.integers import integers, is_sequence
from ...lut.limits import MAX_INDEX
from ..backends import Shape
from ._base import BaseConv


@keras.saving.register_keras_serializable(package="blocksparse")
class BlocksparseConvTranspose(BaseConv):
    """A transposed convolution in 1 to 3 dimensions that connects only the channels in the blocks of a map.

    It takes the arguments of `keras.layers.Conv2DTranspose`, with the map in place of `filters`, and gives the values
    that Keras's layer would with `dense_kernel()`, which is `(*kernel_size, outputs, inputs)`. No work is spent on the
    holes between strides. Arguments not listed here are as in `BlocksparseConv`.

    Args:
        channel_map: A `ChannelMap`, or a list of blocks `(input channels, output channels)`.
        padding: "valid", "same", or `((before, after), ...)` to cut that much off the whole result. "causal", in 1-D,
            gives the size of "same" and cuts only the end, so that no output depends on a later input.
        output_padding: Chooses among the output sizes that a stride allows: from 0 to the stride less one, for all
            image axes or for each.

    Attributes:
        kernel: The blocks' weights alone, flat: block after block, each `(inputs, outputs, *kernel_size)`.

    >>> layer = BlocksparseConvTranspose(ChannelMap.grouped(64, 32, groups=4), 4, strides=2, padding="same")
    >>> tuple(layer(keras.ops.zeros([8, 14, 14, 64])).shape), layer.count_params()
    ((8, 28, 28, 32), 8224)
    """

    _is_transposed = True

    def __init__(
        self,
        channel_map: Any,
        kernel_size: int | Sequence[int],
        strides: int | Sequence[int] = 1,
        padding: Any = "valid",
        data_format: str | None = None,
        dilation_rate: int | Sequence[int] = 1,
        activation: Any = None,
        use_bias: bool = True,
        *,
        output_padding: int | Sequence[int] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            channel_map, kernel_size, strides, padding, data_format, dilation_rate, activation, use_bias, **kwargs
        )
        self.output_padding: int | tuple[int, ...] | None = None
        if output_padding is not None:
            numbers = integers("output_padding", output_padding, low=0)
            self.output_padding = numbers if is_sequence(output_padding) else numbers[0]
        self._kernel_window(self._implied_rank(self.output_padding))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "output_padding": self.output_padding}

    def _kernel_map(self) -> ChannelMap:
        return self.channel_map.transposed()

    def _kernel_window(self, rank: int) -> Window:
        """Every kind of padding comes down to cutting a fixed amount off each end, whatever the image's size."""
        window = self._window_in(rank)
        extras: Sequence[int | None] = [None] * rank
        if self.output_padding is not None:
            extras = numbers = integers("output_padding", self.output_padding, rank, low=0)
            if any(extra >= stride for extra, stride in zip(numbers, window.strides, strict=True)):
                raise ValueError(
                    f"output_padding must be less than strides, {self.strides}, on every axis, "
                    f"got {self.output_padding}"
                )
        paddings = [self.padding] * rank if isinstance(self.padding, str) else window.padding
        cuts = list(map(_cuts, paddings, window.dilated_size, window.strides, extras))
        return Window(window.filter_size, window.strides, window.dilations, cuts)

    def _output_size(self, window: Window, image_size: Shape) -> Shape:
        sizes = tuple(
            None if size is None else window.transposed_length(axis, size) for axis, size in enumerate(image_size)
        )
        if 0 in image_size or not all(1 <= size <= MAX_INDEX for size in sizes if isinstance(size, int)):
            raise ValueError(
                f"an image of size {image_size} with strides {self.strides} and padding {self.padding!r} gives an "
                f"output of size {sizes}, but each axis of both must have 1 to {MAX_INDEX} positions"
            )
        return sizes


def _cuts(padding: Any, span: int, stride: int, output_padding: int | None) -> tuple[int, int]:
    """What is cut from each end of the `(size - 1) * stride + span` positions that the taps reach.

    A negative cut adds positions. The sizes are Keras's, and "same" centres them as TensorFlow does.
    """
    if not isinstance(padding, str):
        return padding[0], padding[1] - (output_padding or 0)
    if padding == "valid":
        return 0, -(max(stride - span, 0) if output_padding is None else output_padding)
    if padding == "causal":
        return 0, span - (stride if output_padding is None else 1 + output_padding)
    total = span - (stride if output_padding is None else span % 2 + output_padding)
    before = max(total, 0) // 2
    return before, total - before
