"""Convolution op objects, with the interface of `blocksparse.conv` in openai/blocksparse.

The short names are that interface's: `BCK` is the list of blocks, `C` and `K` count input and output channels, and
`TRS`, `DHW` and `MPQ` are the sizes of the filter, the input image and the output image.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike, DTypeLike, NDArray

from . import _cudnn_options, _reference
from ._debug import DebugLog
from ._ops import Convolution, as_images
from .lut import ChannelMap, CudnnRule, Plan, Window
from .lut.integers import integer, integers, is_sequence
from .lut.limits import MAX_INDEX

__all__ = ["BlocksparseConv"]


def _table(name: str) -> property:
    return property(lambda op: op._plan.tables[name], doc="One of the plan's tables. Its contents may change.")


class BlocksparseConv:
    """A block-sparse convolution on channels-first images of one size: `op(F, I)`, differentiable in both.

    Args:
        BCK: A `ChannelMap`, or a list of blocks `(input channels, output channels)`.
        TRS: The filter's size, 1 to 3 numbers. Like every size here, it is filled on the left to three.
        DHW: The input image's size.
        MPQ: The output image's size, if not the one that the padding gives. What falls outside the image is zero.
        strides: The step between outputs on each axis.
        dilates: The step between filter taps on each axis.
        padding: "VALID", a number for both sides of each axis, or "SAME". Here "SAME" pads each side by half the
            dilated filter, rounded down, which is not TensorFlow's rule.
        debug: Whether to log the plan, where blocks go and each pass's kernel, to the logger "blocksparse".
        deconv: Marks the filter as that of a transposed convolution. It does not change `op(F, I)`.
        cudnn_prefer: "fastest", "autotune", "limited_workspace" or "no_workspace". No effect on the CPU.
        workspace_byte_limit: The most scratch memory for cuDNN, copies included. No effect on the CPU.
        cudnn_rule: A `CudnnRule`, to change which blocks go to cuDNN. No effect on the CPU.

    >>> op = BlocksparseConv([([0, 1], [0]), ([1, 2], [1])], TRS=(3,), DHW=(4,))
    >>> op(tf.ones(op.f_shape()), tf.ones([1, op.C, 4])).numpy().tolist()
    [[[4.0, 6.0, 6.0, 4.0], [4.0, 6.0, 6.0, 4.0]]]
    """

    fprop_grid = _table("fprop_grid")
    bprop_grid = _table("bprop_grid")
    updat_grid = _table("updat_grid")
    ck_lut = _table("ck_lut")
    mpq_lut = _table("mpq_lut")
    dhw_lut = _table("dhw_lut")
    norm_lut = _table("norm_lut")
    magic_trs = _table("magic_trs")

    def __init__(
        self,
        BCK: Any,
        TRS: Sequence[int],
        DHW: Sequence[int],
        MPQ: Sequence[int] | None = None,
        strides: Sequence[int] | int = (1, 1, 1),
        dilates: Sequence[int] | int = (1, 1, 1),
        padding: str | Sequence[int] | int = "SAME",
        debug: bool = False,
        deconv: bool = False,
        cudnn_prefer: str = _cudnn_options.DEFAULT_PREFERENCE,
        workspace_byte_limit: int = _cudnn_options.DEFAULT_WORKSPACE_BYTE_LIMIT,
        cudnn_rule: CudnnRule | None = None,
    ) -> None:
        self.channel_map = channel_map = ChannelMap.of(BCK)
        self.BCK = BCK if isinstance(BCK, list | tuple) else channel_map.blocks
        self.debug, self.deconv = debug, deconv
        self.cudnn_prefer = _cudnn_options.read_preference(cudnn_prefer)
        self.workspace_byte_limit = _cudnn_options.read_workspace_byte_limit(workspace_byte_limit)

        self._given_filter_size = integers("TRS", TRS)
        rank = max(len(self._given_filter_size), len(integers("DHW", DHW)))
        self.TRS = _three("TRS", self._given_filter_size, rank)
        self.DHW = _three("DHW", DHW, rank)
        self.strides = _three("strides", strides, rank)
        self.dilates = _three("dilates", dilates, rank)
        window = Window(self.TRS, self.strides, self.dilates, _window_padding(padding, rank))
        geometry = window.on(self.DHW, None if MPQ is None else _three("MPQ", MPQ, rank))
        self.MPQ = list(geometry.output_size)
        self.padding = [axis.pad_before for axis in geometry.axes]

        self._plan = Plan(channel_map, geometry, cudnn_rule)
        self.cudnn_rule, self.routing = cudnn_rule, self._plan.routing
        self._convolution = Convolution.for_plan(
            self._plan, "channels_first", self.cudnn_prefer, self.workspace_byte_limit
        )
        self._debug_log = DebugLog(self._plan) if debug else None

        self.C, self.K, self.blocks = channel_map.in_channels, channel_map.out_channels, len(channel_map)
        self.overlapC, self.overlapK = channel_map.overlaps_inputs, channel_map.overlaps_outputs
        self.fixed_block_size = not (np.ptp(channel_map.input_counts) or np.ptp(channel_map.output_counts))
        self.trs = geometry.taps
        self.sizeF = self._plan.weight_count
        self.flops = 2 * self.sizeF * math.prod(self.MPQ)

    @property
    def normSize(self) -> int:
        """The number of rows of `norm_lut`: one for each output of each block."""
        return len(self.norm_lut)

    def i_shape(self, N: int) -> list[int]:
        return [N, self.C, *self.DHW]

    def o_shape(self, N: int) -> list[int]:
        return [N, self.K, *self.MPQ]

    def f_shape(self, block: int | None = None) -> list[int]:
        """`[outputs, inputs, *TRS]` of one block; without `block`, a shape for the whole filter.

        >>> op = BlocksparseConv(ChannelMap.grouped(4, 6, groups=2), TRS=(3, 3), DHW=(8, 8))
        >>> op.f_shape(0), op.f_shape()
        ([3, 2, 3, 3], [2, 3, 2, 3, 3])
        """
        if block is None:
            return [self.blocks, *self.f_shape(0)] if self.fixed_block_size else [self.sizeF]
        block = integer("block", block, -self.blocks, self.blocks - 1)
        outputs, inputs = self.channel_map.output_counts[block], self.channel_map.input_counts[block]
        return [int(outputs), int(inputs), *self._given_filter_size]

    def collapse_filter(self, blocks: Sequence[ArrayLike], dtype: DTypeLike | None = None) -> NDArray[Any]:
        """One array for each block, as the flat filter.

        >>> op = BlocksparseConv([([0], [0]), ([0, 1], [1])], TRS=(1,), DHW=(4,))
        >>> op.collapse_filter([[[[1]]], [[[2], [3]]]], np.float32).tolist()
        [1.0, 2.0, 3.0]
        """
        if len(blocks) != self.blocks:
            raise ValueError(f"the filter must list an array for each of {self.blocks} blocks, got {len(blocks)}")
        arrays = [np.asarray(block, dtype) for block in blocks]
        for index, array in enumerate(arrays):
            if array.size != math.prod(shape := self.f_shape(index)):
                raise ValueError(f"the filter of block {index} must have shape {shape}, got {list(array.shape)}")
        return np.concatenate([array.ravel() for array in arrays])

    @tf.autograph.experimental.do_not_convert
    def __call__(self, F: Any, I: Any) -> tf.Tensor:
        """Convolves `I`, of shape `i_shape(N)` less any leading image axes of size 1, with `sizeF` weights `F`."""
        images = as_images("I", I)
        kernel = tf.convert_to_tensor(F, dtype_hint=images.dtype)
        if kernel.shape.num_elements() not in (None, self.sizeF):
            raise ValueError(
                f"F must have {self.sizeF} elements, got {kernel.shape.num_elements()} in shape {kernel.shape}"
            )
        if kernel.shape.rank != 1:
            kernel = tf.reshape(kernel, [-1])
        if kernel.dtype != images.dtype:
            kernel = tf.cast(kernel, images.dtype)

        # What is not known yet, the kernel checks when it runs.
        result_shape = None
        if images.shape.rank is not None:
            result_shape = _result_shape("I", images.shape, [self.C, *self.DHW], [self.K, *self.MPQ])
        if self._debug_log:
            self._debug_log.explain(images)
        result = self._convolution.fprop(images, kernel)
        if tf.is_symbolic_tensor(result):
            result.set_shape(result_shape)
        return result

    def fprop_test(self, F: Sequence[ArrayLike], I: ArrayLike, alpha: float = 1.0) -> NDArray[Any]:
        """The NumPy reference for the output, times `alpha`. `F` lists an array for each block.

        >>> op = BlocksparseConv([([0], [0])], TRS=(2,), DHW=(3,), padding="VALID")
        >>> op.fprop_test([[1, 10]], [[[1, 2, 3]]]).tolist()
        [[[21.0, 32.0]]]
        """
        kernel, images = self.collapse_filter(F), np.asarray(I)
        shape = _result_shape("I", images.shape, [self.C, *self.DHW], [self.K, *self.MPQ])
        result = _reference.fprop(
            self.channel_map, self._plan.geometry, kernel, images.reshape(self.i_shape(len(images)))
        )
        return _scaled(result.reshape(shape), alpha, images)

    def bprop_test(self, F: Sequence[ArrayLike], E: ArrayLike, alpha: float = 1.0) -> NDArray[Any]:
        """The NumPy reference for the input's gradient, times `alpha`, given the output's gradient `E`."""
        kernel, errors = self.collapse_filter(F), np.asarray(E)
        shape = _result_shape("E", errors.shape, [self.K, *self.MPQ], [self.C, *self.DHW])
        result = _reference.bprop(
            self.channel_map, self._plan.geometry, kernel, errors.reshape(self.o_shape(len(errors)))
        )
        return _scaled(result.reshape(shape), alpha, errors)

    def updat_test(self, E: ArrayLike, I: ArrayLike, alpha: float = 1.0) -> NDArray[Any]:
        """The NumPy reference for the flat filter's gradient, times `alpha`, given the output's gradient `E`."""
        errors, images = np.asarray(E), np.asarray(I)
        _check_shape("I", images.shape, [self.C, *self.DHW])
        _check_shape("E", errors.shape, [self.K, *self.MPQ])
        batch = len(images)
        if len(errors) != batch:
            raise ValueError(f"E must have the batch size of I, {batch}, got {len(errors)}")
        result = _reference.updat(
            self.channel_map,
            self._plan.geometry,
            images.reshape(self.i_shape(batch)),
            errors.reshape(self.o_shape(batch)),
        )
        return _scaled(result, alpha, images)


def _three(name: str, value: Any, rank: int, fill: int = 1, low: int = 1) -> list[int]:
    """A number for each of three axes. A lone number stands for all `rank` axes that are in use."""
    numbers = integers(name, value, None if is_sequence(value) else rank, low)
    return [fill] * (3 - len(numbers)) + list(numbers)


def _window_padding(padding: Any, rank: int) -> str | list[int]:
    if not isinstance(padding, str):
        return _three("padding", padding, rank, fill=0, low=-MAX_INDEX)
    if padding.upper() not in ("SAME", "VALID"):
        raise ValueError(f'padding must be "SAME", "VALID" or a number for each axis, got {padding!r}')
    return "half" if padding.upper() == "SAME" else "valid"


def _in_rank(sample: list[int], rank: int) -> list[int] | None:
    """`[channels, *image]` as a tensor of `rank` holds it, or None if that would drop an axis longer than 1."""
    channels, *image = sample
    if not 3 <= rank <= 5 or math.prod(image[: 5 - rank]) != 1:
        return None
    return [channels, *image[5 - rank :]]


def _check_shape(name: str, shape: Sequence[int | None], sample: list[int]) -> None:
    expected = _in_rank(sample, len(shape))
    if expected is None or any(size not in (None, want) for size, want in zip(shape[1:], expected, strict=True)):
        raise ValueError(
            f"{name} must have shape (N, {', '.join(map(str, sample))}), less any leading image axes of size 1, "
            f"got {tuple(shape)}"
        )


def _result_shape(name: str, shape: Sequence[Any], sample: list[int], result_sample: list[int]) -> list[Any]:
    """Checks a batch of `sample`s, and gives the shape of as many `result_sample`s in the same rank."""
    shape = tuple(shape)
    _check_shape(name, shape, sample)
    result = _in_rank(result_sample, len(shape))
    if result is None:
        raise ValueError(
            f"{name} must have enough axes for a result of image size {tuple(result_sample[1:])}, got shape {shape}"
        )
    return [shape[0], *result]


def _scaled(result: NDArray[np.float64], alpha: float, like: NDArray[Any]) -> NDArray[Any]:
    return (alpha * result).astype(np.float64 if like.dtype == np.float64 else np.float32)
