"""The convolution and the transposed convolution as op objects. `blocksparse.conv` explains the short names."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ...core import _cudnn_options, _reference
from ...core._algorithms import read_algorithm
from ...core._epilogue import DEFAULT_SLOPE
from ...core._reference import rounded_like
from ...lut import ChannelMap, CudnnRule, Plan, Window
from ...lut.channel_tables import norm_lut
from ...lut.integers import Ints, integer, integers
from ...lut.limits import MAX_INDEX
from ...lut.op_geometry import op_geometry, op_rank, op_window, three
from ...lut.packing import Words
from .. import HOST, Convolution, as_images, as_kernel_for
from . import _weight_norm
from ._debug import DebugLog
from ._operands import is_resource_variable, read_epilogue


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
        deconv: Makes `l2_normalize` treat the filter as a transposed convolution's. It does not change `op(F, I)`.
        cudnn_prefer: "fastest", "autotune", "limited_workspace" or "no_workspace". No effect on the CPU.
        workspace_byte_limit: The most scratch memory for cuDNN, copies included. No effect on the CPU.
        cudnn_rule: A `CudnnRule`, to change which blocks go to cuDNN. No effect on the CPU.
        algorithm: "auto", or "direct" for plain sums of products, so that zeros stay zeros and signs hold.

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
        *,
        algorithm: str = "auto",
    ) -> None:
        self.algorithm = read_algorithm(algorithm)
        self.channel_map = channel_map = ChannelMap.of(BCK)
        self.BCK = BCK if isinstance(BCK, list | tuple) else channel_map.blocks
        self.debug, self.deconv = debug, deconv
        self.cudnn_prefer = _cudnn_options.read_preference(cudnn_prefer)
        self.workspace_byte_limit = _cudnn_options.read_workspace_byte_limit(workspace_byte_limit)

        self._given_filter_size = integers("TRS", TRS)
        geometry = op_geometry(TRS, DHW, MPQ, strides, dilates, padding)
        self.TRS, self.DHW = list(geometry.filter_size), list(geometry.input_size)
        self.strides = [axis.stride for axis in geometry.axes]
        self.dilates = [axis.dilation for axis in geometry.axes]
        self.MPQ = list(geometry.output_size)
        self.padding = [axis.pad_before for axis in geometry.axes]

        self._plan = Plan(channel_map, geometry, cudnn_rule)
        self.cudnn_rule, self.routing = cudnn_rule, self._plan.routing
        self._convolution = Convolution.for_plan(
            self._plan, "channels_first", self.cudnn_prefer, self.workspace_byte_limit, algorithm
        )
        self._debug_log = DebugLog(self._plan, algorithm) if debug else None

        self.C, self.K, self.blocks = channel_map.in_channels, channel_map.out_channels, len(channel_map)
        self.overlapC, self.overlapK = channel_map.overlaps_inputs, channel_map.overlaps_outputs
        self.fixed_block_size = not (np.ptp(channel_map.input_counts) or np.ptp(channel_map.output_counts))
        self.trs = geometry.taps
        self.sizeF = self._plan.weight_count
        self.flops = 2 * self.sizeF * math.prod(self.MPQ)

    @cached_property
    def norm_lut(self) -> Words:
        """Where the filter of each output of each block lies in `F`. Its contents may change."""
        return norm_lut(self.channel_map, per_input=self.deconv)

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
    def __call__(
        self,
        F: Any,
        I: Any,
        *,
        scale: Any = None,
        bias: Any = None,
        residual: Any = None,
        activation: Any = None,
        negative_slope: float = DEFAULT_SLOPE,
    ) -> tf.Tensor:
        """Convolves `I`, of shape `i_shape(N)` less any leading image axes of size 1, with `sizeF` weights `F`.

        The result is `activation(scale * sum + bias + residual)`, from one op. `scale` and `bias` are vectors with an
        entry for each of its channels, and `residual` has its shape. `activation` is "relu", "relu6", "leaky_relu"
        (with `negative_slope`), "silu", "hard_silu" or "gelu", or else a function, which runs after the op. If `F`,
        `scale` and `bias` are variables, they are packed once for all calls until they change.

        >>> op = BlocksparseConv([([0], [0])], TRS=(1,), DHW=(2,))
        >>> op([2.0], [[[1.0, -4.0]]], bias=[1.0], residual=[[[0.5, 0.5]]], activation="relu").numpy().tolist()
        [[[3.5, 0.0]]]
        """
        images = as_images("I", I)
        kernel = tf.convert_to_tensor(F, dtype_hint=images.dtype)
        if kernel.shape.num_elements() not in (None, self.sizeF):
            raise ValueError(
                f"F must have {self.sizeF} elements, got {kernel.shape.num_elements()} in shape {kernel.shape}"
            )
        if kernel.shape.rank != 1:
            kernel = tf.reshape(kernel, [-1])
        kernel = as_kernel_for(images, kernel)
        after = activation if callable(activation) else None
        epilogue = read_epilogue(images, scale, bias, residual, None if after else activation, negative_slope)
        prepare = all(is_resource_variable(weight) for weight in (F, scale, bias) if weight is not None)

        # What is not known yet, the kernel checks when it runs.
        result_shape = None
        if images.shape.rank is not None:
            result_shape = _result_shape("I", images.shape.as_list(), self.i_shape(1)[1:], self.o_shape(1)[1:])
        if self._debug_log:
            self._debug_log.explain(images)
        result = self._convolution.fused(images, kernel, epilogue, self._transposed_size(images), prepare)
        if tf.is_symbolic_tensor(result):
            result.set_shape(result_shape)
        return after(result) if after else result

    @tf.autograph.experimental.do_not_convert
    def l2_normalize(self, F: Any, gain: Any = None, epsilon: float = 1e-12, dtype: Any = np.float32) -> tf.Tensor:
        """Weight normalisation: `F`, in its own shape, with each output's filter in each block scaled to length 1.

        Each filter is divided by `sqrt(max(sum of squares, epsilon))`. `gain` has an entry for each of these
        `normSize` filters, block after block, and gives its length.

        >>> op = BlocksparseConv([([0, 1], [0]), ([2], [1])], TRS=(1,), DHW=(4,))
        >>> op.l2_normalize([3.0, 4.0, -2.0], gain=[10.0, 7.0]).numpy().round(4).tolist()
        [6.0, 8.0, -7.0]
        """
        return _weight_norm.normalize(F, gain, self._filter_of_pair, self.trs, epsilon, dtype)

    def l2_normalize_test(
        self, F: Sequence[ArrayLike], gain: ArrayLike | None = None, epsilon: float = 1e-12
    ) -> NDArray[Any]:
        """The NumPy reference for `l2_normalize`, flat. `F` lists an array for each block."""
        kernel = self.collapse_filter(F)
        return rounded_like(_reference.normalize(self.channel_map, self.deconv, kernel, gain, epsilon), kernel)

    def l2_normalize_grad_test(
        self, F: Sequence[ArrayLike], U: Sequence[ArrayLike], gain: ArrayLike | None = None, epsilon: float = 1e-12
    ) -> tuple[NDArray[Any], NDArray[Any] | None]:
        """The NumPy reference for the gradients of the flat `F` and of `gain`, given the result's, `U`, by block."""
        kernel = self.collapse_filter(F)
        for_kernel, for_gain = _reference.normalize_gradients(
            self.channel_map, self.deconv, kernel, self.collapse_filter(U), gain, epsilon
        )
        return rounded_like(for_kernel, kernel), None if gain is None else rounded_like(for_gain, kernel)

    def fprop_test(self, F: Sequence[ArrayLike], I: ArrayLike, alpha: float = 1.0) -> NDArray[Any]:
        """The NumPy reference for the output, times `alpha`. `F` lists an array for each block.

        >>> op = BlocksparseConv([([0], [0])], TRS=(2,), DHW=(3,), padding="VALID")
        >>> op.fprop_test([[1, 10]], [[[1, 2, 3]]]).tolist()
        [[[21.0, 32.0]]]
        """
        kernel, images = self.collapse_filter(F), np.asarray(I)
        shape = _result_shape("I", images.shape, [self.C, *self.DHW], [self.K, *self.MPQ])
        result = _reference.fprop(self.channel_map, self._plan.geometry, kernel, images.reshape(-1, self.C, *self.DHW))
        return rounded_like(alpha * result.reshape(shape), images)

    def bprop_test(self, F: Sequence[ArrayLike], E: ArrayLike, alpha: float = 1.0) -> NDArray[Any]:
        """The NumPy reference for the input's gradient, times `alpha`, given the output's gradient `E`."""
        kernel, errors = self.collapse_filter(F), np.asarray(E)
        shape = _result_shape("E", errors.shape, [self.K, *self.MPQ], [self.C, *self.DHW])
        result = _reference.bprop(self.channel_map, self._plan.geometry, kernel, errors.reshape(-1, self.K, *self.MPQ))
        return rounded_like(alpha * result.reshape(shape), errors)

    def updat_test(self, E: ArrayLike, I: ArrayLike, alpha: float = 1.0) -> NDArray[Any]:
        """The NumPy reference for the flat filter's gradient, times `alpha`, given the output's gradient `E`."""
        errors, images = np.asarray(E), np.asarray(I)
        _check_shape("I", images.shape, self.i_shape(1)[1:])
        _check_shape("E", errors.shape, self.o_shape(1)[1:])
        batch = len(images)
        if len(errors) != batch:
            raise ValueError(f"E must have the batch size of I, {batch}, got {len(errors)}")
        result = self._reference_updat(images.reshape(self.i_shape(batch)), errors.reshape(self.o_shape(batch)))
        return rounded_like(alpha * result, images)

    @cached_property
    def _filter_of_pair(self) -> Ints:
        return _weight_norm.filter_of_each_pair(self.norm_lut)

    def _transposed_size(self, images: tf.Tensor) -> tf.Tensor | None:
        """The image size of a transposed convolution's result."""
        return None

    def _reference_updat(self, images: NDArray[Any], errors: NDArray[Any]) -> NDArray[np.float64]:
        return _reference.updat(self.channel_map, self._plan.geometry, images, errors)


class BlocksparseDeconv(BlocksparseConv):
    """A block-sparse transposed convolution: the input gradient of the convolution that runs the other way.

    The arguments are those of `BlocksparseConv`: `BCK` lists (inputs, outputs), and `DHW` is the input's size. The
    attributes are those of the convolution that runs the other way, so `C` and `K`, `DHW` and `MPQ`, and the two sides
    of `BCK` are exchanged, and a block of the filter is `[inputs, outputs, *TRS]`.

    `MPQ` defaults to `size * stride + S - 2 * padding - S % 2` on each axis, with `S` the dilated filter's size.

    >>> op = BlocksparseDeconv([([0], [0])], TRS=(3,), DHW=(2,), strides=(2,))
    >>> op([1.0, 2.0, 3.0], [[[1.0, 10.0]]]).numpy().tolist()
    [[[2.0, 13.0, 20.0, 30.0]]]
    """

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
        cudnn_prefer: str = _cudnn_options.DEFAULT_PREFERENCE,
        workspace_byte_limit: int = _cudnn_options.DEFAULT_WORKSPACE_BYTE_LIMIT,
        cudnn_rule: CudnnRule | None = None,
        *,
        algorithm: str = "auto",
    ) -> None:
        opposite = ChannelMap.of(BCK).transposed()
        rank = op_rank(TRS, DHW)
        input_size = three("DHW", DHW, rank)
        window = op_window(TRS, strides, dilates, padding, rank)
        output_size = _default_deconv_size(window, input_size) if MPQ is None else three("MPQ", MPQ, rank)
        super().__init__(
            opposite,
            TRS,
            output_size,
            input_size,
            window.strides,
            window.dilations,
            [before for before, _ in window.padding_on(tuple(output_size))],
            debug,
            deconv=True,
            cudnn_prefer=cudnn_prefer,
            workspace_byte_limit=workspace_byte_limit,
            cudnn_rule=cudnn_rule,
            algorithm=algorithm,
        )
        if isinstance(BCK, list | tuple):
            self.BCK = [[outputs, inputs] for inputs, outputs in BCK]

    def i_shape(self, N: int) -> list[int]:
        return super().o_shape(N)

    def o_shape(self, N: int) -> list[int]:
        return super().i_shape(N)

    def fprop_test(self, F: Sequence[ArrayLike], I: ArrayLike, alpha: float = 1.0) -> NDArray[Any]:
        """The NumPy reference for the output, times `alpha`. `F` lists an array for each block."""
        _check_shape("I", np.shape(I), self.i_shape(1)[1:])
        return super().bprop_test(F, I, alpha)

    def bprop_test(self, F: Sequence[ArrayLike], E: ArrayLike, alpha: float = 1.0) -> NDArray[Any]:
        """The NumPy reference for the input's gradient, times `alpha`, given the output's gradient `E`."""
        _check_shape("E", np.shape(E), self.o_shape(1)[1:])
        return super().fprop_test(F, E, alpha)

    def _transposed_size(self, images: tf.Tensor) -> tf.Tensor | None:
        rank = images.shape.rank
        with tf.device(HOST):
            if rank is None:
                return tf.constant(self.DHW, tf.int64)[5 - tf.rank(images) :]
            return tf.constant(self.DHW[5 - rank :], tf.int64)

    def _reference_updat(self, images: NDArray[Any], errors: NDArray[Any]) -> NDArray[np.float64]:
        return super()._reference_updat(errors, images)


def _default_deconv_size(window: Window, input_size: list[int]) -> list[int]:
    padding = [before for before, _ in window.padding_on(tuple(input_size))]
    axes = zip(input_size, window.strides, window.dilated_size, padding, strict=True)
    sizes = [size * stride + span - 2 * pad - span % 2 for size, stride, span, pad in axes]
    if min(sizes) < 1 or max(sizes) > MAX_INDEX:
        raise ValueError(
            f"DHW {input_size} with strides {list(window.strides)} and padding {padding} gives an output of size "
            f"{sizes}, but each axis must have 1 to {MAX_INDEX} positions"
        )
    return sizes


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
