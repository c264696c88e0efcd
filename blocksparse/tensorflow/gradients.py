"""The ops' gradients. A pass is linear in both its tensors, so each gradient is one of the three passes again."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import tensorflow as tf

from .convolution import HOST, OPS_WITH_A_FILTER, Convolution
from .epilogue import GRADIENTS_BY_OUTPUT, Epilogue

Gradients = list[tf.Tensor | None]

_BIAS_ADD_GRAD_LIMIT = 2**31 - 1


class _Backward:
    """The gradients of an op that has a filter. Each part is computed once, and only if a gradient needs it.

    Before its activation the op gives `factor * sum + offset + residual`, with a factor and an offset for each
    channel. The factors are applied to the filter rather than to the images, which are far larger.
    """

    def __init__(self, op: tf.Operation, gradient: tf.Tensor) -> None:
        is_transposed, is_fused = OPS_WITH_A_FILTER[op.type]
        self._op, self._convolution = op, Convolution.of(op)
        self._source, self._kernel, *rest = op.inputs
        self._image_size = rest.pop(0) if is_transposed else None
        self._epilogue = Epilogue.of(op, rest, is_fused)
        self._is_transposed = is_transposed
        self._is_scaled = bool(self._epilogue.vectors.keys() & {"scale", "variance"})
        self._wide = tf.float64 if self._source.dtype == tf.float64 else tf.float32
        self._gradient = self._before_activation(tf.convert_to_tensor(gradient))

    def gradients(self) -> Gradients:
        return _wanted(
            self._op,
            self._for_source,
            self._for_kernel,
            *[lambda: None] * self._is_transposed,
            *[lambda: self._gradient] * len(self._epilogue.residuals),
            *(partial(self._for_vector, name) for name in self._epilogue.vectors),
        )

    def _before_activation(self, gradient: tf.Tensor) -> tf.Tensor:
        epilogue = self._epilogue
        if by_output := GRADIENTS_BY_OUTPUT.get(epilogue.activation):
            return by_output(gradient, self._op.outputs[0], epilogue.negative_slope)
        # The op was traced with no tape in sight, so the activation's input was not kept.
        linear = replace(epilogue, activation="linear")
        inputs = self._convolution.fused(self._source, self._kernel, linear, self._image_size)
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(inputs)
            outputs = epilogue.activate(inputs)
        return tape.gradient(outputs, inputs, gradient)

    def _for_source(self) -> tf.Tensor:
        kernel = _cast(self._scaled(self._kernel), self._source.dtype)
        if self._is_transposed:
            return self._convolution.fprop(self._gradient, kernel)
        return _input_gradient(self._convolution, self._gradient, kernel, self._source)

    def _for_kernel(self) -> tf.Tensor:
        return _cast(self._scaled(self._for_scaled_kernel), self._kernel.dtype)

    def _for_vector(self, name: str) -> tf.Tensor:
        """From factor = gain * scale and offset = gain * (bias - mean) + beta, where gain = gamma / deviation."""
        formulas: dict[str, Callable[[], tf.Tensor]] = {
            "scale": lambda: self._gain * self._for_factor,
            "bias": lambda: self._gain * self._for_offset if self._is_scaled else self._for_offset,
            "gamma": lambda: self._inverse_deviation * self._for_gain,
            "beta": lambda: self._for_offset,
            "mean": lambda: -self._gain * self._for_offset,
            "variance": lambda: -0.5 * self._gain * tf.square(self._inverse_deviation) * self._for_gain,
        }
        return _cast(formulas[name](), self._epilogue.vectors[name].dtype)

    @cached_property
    def _for_scaled_kernel(self) -> tf.Tensor:
        return self._convolution.updat(*self._in_forward_order(self._source, self._gradient))

    @cached_property
    def _for_offset(self) -> tf.Tensor:
        return _channel_sums(self._convolution, self._gradient)

    @cached_property
    def _for_factor(self) -> tf.Tensor:
        """Adds up each channel's weights times their gradients. A pass over an image of ones knows which those are."""
        products = tf.reduce_sum(self._by_pair(self._kernel) * self._by_pair(self._for_scaled_kernel), 1)
        one_tap = self._convolution.on_one_position()
        if self._is_transposed:
            with tf.device(HOST):
                size = tf.constant([1], tf.int64)
            return tf.reshape(one_tap.bprop(self._ones, products, size), [-1])
        return tf.reshape(one_tap.fprop(self._ones, products), [-1])

    @cached_property
    def _for_gain(self) -> tf.Tensor:
        centred = self._vector("bias", 0) - self._vector("mean", 0)
        return self._vector("scale", 1) * self._for_factor + centred * self._for_offset

    @cached_property
    def _inverse_deviation(self) -> tf.Tensor:
        epsilon = self._epilogue.epsilon if "variance" in self._epilogue.vectors else 0
        return tf.math.rsqrt(self._vector("variance", 1) + epsilon)

    @cached_property
    def _gain(self) -> tf.Tensor:
        return self._vector("gamma", 1) * self._inverse_deviation

    @cached_property
    def _factor_of_each_pair(self) -> tf.Tensor:
        factors = tf.reshape(self._gain * self._vector("scale", 1), [1, 1, -1])
        return self._convolution.on_one_position().updat(*self._in_forward_order(self._ones, factors))[:, None]

    @cached_property
    def _ones(self) -> tf.Tensor:
        """A source of one position."""
        axis = -1 if self._convolution.channels_last else 1
        known = self._source.shape[axis] if self._source.shape.rank else None
        return tf.ones([1, 1, known or tf.shape(self._source)[axis]], self._wide)

    def _scaled(self, kernel: tf.Tensor) -> tf.Tensor:
        return tf.reshape(self._by_pair(kernel) * self._factor_of_each_pair, [-1]) if self._is_scaled else kernel

    def _by_pair(self, kernel: tf.Tensor) -> tf.Tensor:
        return tf.reshape(_cast(kernel, self._wide), [-1, math.prod(self._convolution.filter_size)])

    def _vector(self, name: str, neutral: float) -> tf.Tensor:
        vectors = self._epilogue.vectors
        return _cast(vectors[name], self._wide) if name in vectors else tf.constant(neutral, self._wide)

    def _in_forward_order(self, like_source: tf.Tensor, like_result: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return (like_result, like_source) if self._is_transposed else (like_source, like_result)


for _name in OPS_WITH_A_FILTER:
    tf.RegisterGradient(_name)(lambda op, gradient: _Backward(op, gradient).gradients())


@tf.RegisterGradient("BlocksparseUpdat")
def _updat_gradient(op: tf.Operation, gradient: tf.Tensor) -> Gradients:
    convolution = Convolution.of(op)
    inputs, output_gradient = op.inputs
    return _wanted(
        op,
        lambda: _input_gradient(convolution, output_gradient, gradient, inputs),
        lambda: convolution.fprop(inputs, gradient),
    )


def _wanted(op: tf.Operation, *gradients: Callable[[], tf.Tensor | None]) -> Gradients:
    """Computes only what the tape asks for: eager execution has no graph to prune afterwards."""
    skipped = getattr(op, "skip_input_indices", None) or ()
    return [None if index in skipped else gradient() for index, gradient in enumerate(gradients)]


def _cast(tensor: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tensor if tensor.dtype == dtype else tf.cast(tensor, dtype)


def _input_gradient(
    convolution: Convolution, output_gradient: tf.Tensor, kernel: tf.Tensor, inputs: tf.Tensor
) -> tf.Tensor:
    image_axes = slice(1, -1) if convolution.channels_last else slice(2, None)
    static_size = inputs.shape[image_axes]
    # With a static size the graph need not keep the input alive for the sake of its shape.
    shape = None if static_size.is_fully_defined() else tf.shape(inputs, tf.int64)
    with tf.device(HOST):
        size = tf.constant(static_size.as_list(), tf.int64) if shape is None else shape[image_axes]
    return convolution.bprop(output_gradient, kernel, size)


def _channel_sums(convolution: Convolution, gradient: tf.Tensor) -> tf.Tensor:
    """In at least float32. BiasAddGrad is twice as fast as reduce_sum, but refuses large tensors."""
    widened = gradient if gradient.dtype == tf.float64 else _cast(gradient, tf.float32)

    def fast() -> tf.Tensor:
        if convolution.channels_last:
            return tf.raw_ops.BiasAddGrad(out_backprop=widened, data_format="NHWC")
        return tf.raw_ops.BiasAddGrad(out_backprop=_in_rank_4(widened), data_format="NCHW")

    def of_any_size() -> tf.Tensor:
        rank = tf.rank(gradient)
        axes = tf.range(rank - 1) if convolution.channels_last else tf.concat([[0], tf.range(2, rank)], 0)
        return tf.reduce_sum(widened, axes)

    if (count := gradient.shape.num_elements()) is not None:
        return fast() if count < _BIAS_ADD_GRAD_LIMIT else of_any_size()
    count = tf.size(gradient, tf.int64)
    with tf.device(HOST):
        is_small = count < _BIAS_ADD_GRAD_LIMIT
    return tf.cond(is_small, fast, of_any_size)


def _in_rank_4(images: tf.Tensor) -> tf.Tensor:
    """TensorFlow's rule for vectorising BiasAddGrad takes channels-first tensors to have two image axes."""
    if images.shape.rank == 4:
        return images
    shape = tf.shape(images)
    return tf.reshape(images, [shape[0], shape[1], tf.reduce_prod(shape[2:]), 1])
