"""A learned gain and bias for the outputs of a convolution that saw its padding."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike, NDArray

from ...core._reference import Floats, rounded_like
from ...lut import Window
from ...lut.integers import integers, is_sequence
from .. import as_images
from ._edge_classes import edge_classes
from ._operands import widest

_Steps = Sequence[int] | int | None

_CHANNELS_FIRST = ("NCW", "NCHW", "NCDHW")
_CHANNELS_LAST = ("NWC", "NHWC", "NDHWC")


class ConvEdgeBias:
    """`op(y, g, b)` applies `y * g + b` at the edges of the output of a stock TensorFlow convolution.

    Positions fall into classes by which taps of the filter land in the padding. Classes are numbered by their first
    position, and each has a gain and a bias for each channel. The interior is in no class, and passes unchanged.

    Args:
        y_shape: The shape of the convolution's output. Only the batch size may be None.
        x_shape: The shape of its input.
        w_shape: The shape of its filter, `(*filter_size, inputs, outputs)`.
        strides: As given to the convolution, and so are `dilations`.
        padding: "SAME", by TensorFlow's rule, or "VALID".
        data_format: "NWC", "NHWC" or "NDHWC", or "NCW", "NCHW" or "NCDHW".
        deconv: Act on the output of the transposed convolution, which has `x_shape`. A tap that falls between
            strides is not padding.

    Attributes:
        shape: That of `g` and `b`: `(classes, channels)` for channels last, else `(channels, classes)`.
        edgeBiasDim: The number of classes.

    >>> op = ConvEdgeBias((None, 4, 1), (None, 4, 1), (3, 1, 1), data_format="NWC")
    >>> op.shape
    (2, 1)
    >>> op(tf.ones([1, 4, 1]), g=[[2.0], [3.0]], b=[[0.0], [0.5]]).numpy().ravel().tolist()
    [2.0, 1.0, 1.0, 3.5]
    """

    def __init__(
        self,
        y_shape: Sequence[int | None],
        x_shape: Sequence[int | None],
        w_shape: Sequence[int],
        strides: _Steps = None,
        padding: str = "SAME",
        data_format: str = "NHWC",
        dilations: _Steps = None,
        deconv: bool = False,
    ) -> None:
        if data_format not in _CHANNELS_FIRST + _CHANNELS_LAST:
            raise ValueError(f"data_format must be one of {_CHANNELS_LAST + _CHANNELS_FIRST}, got {data_format!r}")
        if not isinstance(padding, str) or padding.upper() not in ("SAME", "VALID"):
            raise ValueError(f'padding must be "SAME" or "VALID", got {padding!r}')
        y, x, w = _read_shape("y_shape", y_shape), _read_shape("x_shape", x_shape), _read_shape("w_shape", w_shape)
        if not len(y) == len(x) == len(w):
            raise ValueError(f"y_shape, x_shape and w_shape must have one rank, got {y}, {x} and {w}")
        self._channels_last = data_format in _CHANNELS_LAST
        image = slice(1, -1) if self._channels_last else slice(2, None)
        window = Window(
            integers("w_shape's filter size", w[:-2]),
            _image_steps("strides", strides, len(x), image),
            _image_steps("dilations", dilations, len(x), image),
            padding,
        )
        geometry = window.on(integers("x_shape's image size", x[image]))
        if tuple(y[image]) != geometry.output_size:
            raise ValueError(
                f"y_shape must have image size {geometry.output_size}, which the convolution gives for {data_format} "
                f"x_shape {x}, got {y}"
            )

        self._sample_shape = (x if deconv else y)[1:]
        self._image_size = geometry.input_size if deconv else geometry.output_size
        channels = self._sample_shape[-1 if self._channels_last else 0]
        if channels is None:
            raise ValueError(f"{'x' if deconv else 'y'}_shape must give the number of channels, got None")
        self._channels = channels
        self._classes = edge_classes(geometry, deconv)
        self.edgeBiasDim = int(self._classes.max())
        self.shape = (self.edgeBiasDim, channels) if self._channels_last else (channels, self.edgeBiasDim)

    @tf.autograph.experimental.do_not_convert
    def __call__(
        self, x: Any, g: Any, b: Any, inference: bool = False, bench: int = 0, name: str | None = None
    ) -> tf.Tensor:
        """`x` is the convolution's output. `inference` and `bench` change nothing: these are stock ops."""
        images = as_images("x", x)
        self._check_images("x", images.shape)
        if not self.edgeBiasDim:
            return images
        with tf.name_scope(name or "edge_bias"):
            # Broadcasting would hide a wrong shape that shows only at run time.
            images = tf.ensure_shape(images, [None, *self._sample_shape])
            dtype = widest(images.dtype)
            gains, biases = self._by_position("g", g, 1, dtype), self._by_position("b", b, 0, dtype)
            return tf.cast(tf.cast(images, dtype) * gains + biases, images.dtype)

    def edge_bias_test(self, x: ArrayLike, g: ArrayLike, b: ArrayLike) -> NDArray[Any]:
        """The NumPy reference for `op(x, g, b)`."""
        result = self._as_rows("x", x)
        for number, (gain, bias) in enumerate(zip(self._by_class("g", g), self._by_class("b", b), strict=True), 1):
            members = self._classes == number
            result[:, members] = result[:, members] * gain + bias
        return self._from_rows(result, x)

    def edge_bias_grad_test(
        self, dy: ArrayLike, x: ArrayLike, g: ArrayLike
    ) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        """The NumPy reference for `(dx, dg, db)`, given the result's gradient `dy`."""
        errors, images, gains = self._as_rows("dy", dy), self._as_rows("x", x), self._by_class("g", g)
        dg, db = np.empty_like(gains), np.empty_like(gains)
        for index, gain in enumerate(gains):
            members = self._classes == index + 1
            dg[index] = (errors[:, members] * images[:, members]).sum((0, 1))
            db[index] = errors[:, members].sum((0, 1))
            errors[:, members] *= gain
        if not self._channels_last:
            dg, db = dg.T, db.T
        return self._from_rows(errors, x), rounded_like(dg, x), rounded_like(db, x)

    def _by_position(self, name: str, value: Any, interior: int, dtype: tf.DType) -> tf.Tensor:
        table = tf.convert_to_tensor(value, dtype_hint=dtype)
        self._check_table(name, table.shape)
        table = tf.cast(tf.ensure_shape(table, self.shape), dtype)
        axis, room = (0, [(1, 0), (0, 0)]) if self._channels_last else (1, [(0, 0), (1, 0)])
        table = tf.pad(table, room, constant_values=interior)
        return tf.reshape(tf.gather(table, self._classes.astype(np.int32), axis=axis), self._sample_shape)

    def _check_images(self, name: str, shape: Any) -> None:
        if not tf.TensorShape(shape).is_compatible_with([None, *self._sample_shape]):
            raise ValueError(f"{name} must have shape (N, {', '.join(map(str, self._sample_shape))}), got {shape}")

    def _check_table(self, name: str, shape: Any) -> None:
        if not tf.TensorShape(shape).is_compatible_with(self.shape):
            raise ValueError(f"{name} must have shape {self.shape}, got {shape}")

    def _by_class(self, name: str, value: ArrayLike) -> Floats:
        table = np.asarray(value, np.float64)
        self._check_table(name, table.shape)
        return table if self._channels_last else table.T

    def _as_rows(self, name: str, value: ArrayLike) -> Floats:
        """A copy, as (batch, positions, channels)."""
        images = np.array(value, np.float64)
        self._check_images(name, images.shape)
        images = images if self._channels_last else np.moveaxis(images, 1, -1)
        return images.reshape(-1, len(self._classes), self._channels)

    def _from_rows(self, rows: Floats, like: ArrayLike) -> NDArray[Any]:
        images = rows.reshape(-1, *self._image_size, self._channels)
        return rounded_like(images if self._channels_last else np.moveaxis(images, -1, 1), like)


def conv_edge_bias_init(
    y: Any,
    x: Any,
    w: Any,
    strides: _Steps = None,
    padding: str = "SAME",
    data_format: str = "NHWC",
    dilations: _Steps = None,
) -> ConvEdgeBias:
    """The `ConvEdgeBias` for the output `y` of a convolution of `x` with the filter `w`.

    >>> x, w = tf.ones([1, 8, 8, 2]), tf.ones([3, 3, 2, 4])
    >>> conv_edge_bias_init(tf.nn.conv2d(x, w, 1, "SAME"), x, w).shape
    (8, 4)
    """
    return ConvEdgeBias(y.shape, x.shape, w.shape, strides, padding, data_format, dilations)


def deconv_edge_bias_init(
    y: Any,
    x: Any,
    w: Any,
    strides: _Steps = None,
    padding: str = "SAME",
    data_format: str = "NHWC",
    dilations: _Steps = None,
) -> ConvEdgeBias:
    """The `ConvEdgeBias` for the output `y` of a transposed convolution of `x` with the filter `w`.

    >>> x, w = tf.ones([1, 4, 4, 4]), tf.ones([3, 3, 2, 4])
    >>> y = tf.nn.conv2d_transpose(x, w, [1, 8, 8, 2], [1, 2, 2, 1])
    >>> deconv_edge_bias_init(y, x, w, [1, 2, 2, 1]).shape
    (3, 2)
    """
    return ConvEdgeBias(x.shape, y.shape, w.shape, strides, padding, data_format, dilations, deconv=True)


def _read_shape(name: str, shape: Any) -> list[int | None]:
    try:
        sizes: list[int | None] = tf.TensorShape(shape).as_list()
    except (TypeError, ValueError) as problem:
        raise ValueError(f"{name} must be a shape of rank 3 to 5, got {shape!r}") from problem
    if not 3 <= len(sizes) <= 5:
        raise ValueError(f"{name} must be a shape of rank 3 to 5, got {sizes}")
    return sizes


def _image_steps(name: str, steps: Any, rank: int, image: slice) -> Any:
    """TensorFlow takes one number, one for each image axis, or one for each axis of the tensor."""
    if steps is None or not is_sequence(steps):
        return 1 if steps is None else steps
    steps = list(steps)
    if len(steps) in (1, rank - 2):
        return steps[0] if len(steps) == 1 else steps
    others = steps.copy()
    del others[image]
    if len(steps) != rank or others != [1, 1]:
        raise ValueError(f"{name} must hold 1, {rank - 2} or {rank} numbers, and 1 for batch and channels, got {steps}")
    return steps[image]
