"""Independent answers from TensorFlow's stock ops in float64, and random cases to ask them about."""

import math
from dataclasses import dataclass

import numpy as np
import tensorflow as tf
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from blocksparse import ChannelMap

# Bad input is a ValueError where Python or shape inference can see it, and else an InvalidArgumentError.
BAD_INPUT = (ValueError, tf.errors.InvalidArgumentError)

# Unordered channels, a pair (0, 0) in two blocks, input 5 and output 5 in none.
RAGGED = ChannelMap([([4, 0, 2], [3, 0]), ([1, 0], [0, 4, 2]), ([3], [1])], 6, 6)


def quick(examples):
    return settings(
        max_examples=examples, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )


def full(inputs, outputs):
    return ChannelMap([(range(inputs), range(outputs))])


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def dense_kernel(channel_map, filter_size, flat):
    blocks = channel_map.blocks
    places = [
        (*tap, c, k) for inputs, outputs in blocks for k in outputs for c in inputs for tap in np.ndindex(*filter_size)
    ]
    shape = (*filter_size, channel_map.in_channels, channel_map.out_channels)
    return tf.scatter_nd(places, tf.reshape(flat, [-1]), shape)


def convolve(images, kernel, strides, dilations, padding):
    """Channels last. Padding and dilation are spelt out, as the stock op cannot crop, or dilate with a stride."""
    rank = len(strides)
    images = tf.pad(images, [(0, 0), *np.maximum(padding, 0), (0, 0)])
    images = images[(slice(None), *(slice(max(-a, 0), b if b < 0 else None) for a, b in padding))]
    for axis, gap in enumerate(dilations):
        size = kernel.shape[axis]
        padded = tf.concat([kernel, tf.zeros_like(kernel)], axis)
        kernel = tf.gather(padded, [size if i % gap else i // gap for i in range((size - 1) * gap + 1)], axis=axis)
    unused = (1,) * (3 - rank)
    outputs = tf.nn.conv3d(
        tf.reshape(images, (images.shape[0], *unused, *images.shape[1:])),
        tf.reshape(kernel, (*unused, *kernel.shape)),
        (1, *unused, *strides, 1),
        "VALID",
    )
    return tf.reshape(outputs, (outputs.shape[0], *outputs.shape[-rank - 1 :]))


def scatter(case, images, flat, cut_before, output_size):
    """The transposed convolution, channels last: through each tap, each input adds to one output of each axis."""
    kernel = dense_kernel(case.channel_map.transposed(), case.filter_size, flat)
    outputs = 0
    for tap in np.ndindex(*case.filter_size):
        part = tf.tensordot(images, kernel[tap], [[-1], [1]])
        for axis, size in enumerate(case.image_size):
            targets = np.arange(size) * case.strides[axis] + tap[axis] * case.dilations[axis] - cut_before[axis]
            lands = (targets[:, None] == np.arange(output_size[axis])).astype(np.float64)
            part = tf.tensordot(part, lands, [[1], [0]])  # the new axis goes last
        outputs += part
    return to_channels_last(outputs)


def to_channels_first(images):
    return tf.experimental.numpy.moveaxis(images, -1, 1)


def to_channels_last(images):
    return tf.experimental.numpy.moveaxis(images, 1, -1)


def value_and_gradients(function, *arguments):
    """The result, then each argument's gradient under an output gradient that is exact in every dtype."""
    tensors = [tf.convert_to_tensor(argument) for argument in arguments]
    with tf.GradientTape() as tape:
        tape.watch(tensors)
        result = function(*tensors)
    return [result, *tape.gradient(result, tensors, tf.cast(output_gradient(result.shape), result.dtype))]


def output_gradient(shape):
    return np.round(normal(*shape, seed=9) * 8) / 8


def assert_all_close(actual, expected, tolerance=1e-11):
    for got, want in zip(actual, expected, strict=True):
        got, want = np.asarray(got).astype(np.float64), np.asarray(want).astype(np.float64)
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance, strict=True)


@dataclass
class Case:
    channel_map: ChannelMap
    batch: int
    image_size: tuple
    filter_size: tuple
    strides: tuple
    dilations: tuple
    padding: object  # "same", or (before, after) for each axis

    @property
    def padding_pairs(self):
        if self.padding != "same":
            return self.padding
        axes = zip(self.image_size, self.filter_size, self.strides, self.dilations, strict=True)
        totals = [max((math.ceil(n / s) - 1) * s + (f - 1) * d + 1 - n, 0) for n, f, s, d in axes]
        return [(total // 2, total - total // 2) for total in totals]

    def images(self):
        return normal(self.batch, *self.image_size, self.channel_map.in_channels)

    def kernel(self):
        return normal(self.channel_map.pair_count * math.prod(self.filter_size))

    def expected(self, images, kernel):
        dense = dense_kernel(self.channel_map, self.filter_size, kernel)
        return convolve(images, dense, self.strides, self.dilations, self.padding_pairs)


@st.composite
def channel_maps(draw):
    inputs, outputs = draw(st.integers(1, 20)), draw(st.integers(1, 20))

    def channels(count):
        return st.lists(st.integers(0, count - 1), min_size=1, max_size=count, unique=True)

    blocks = draw(st.lists(st.tuples(channels(inputs), channels(outputs)), min_size=1, max_size=4))
    return ChannelMap(blocks, inputs, outputs)


@st.composite
def cases(draw, symmetric=False):
    rank = draw(st.integers(1, 3))
    filter_size, strides, dilations = (draw(st.tuples(*[st.integers(1, most)] * rank)) for most in (4, 3, 2))
    padding = draw(st.tuples(*[st.tuples(st.integers(-2, 3), st.integers(-2, 3))] * rank))
    if symmetric:
        padding = tuple((before, before) for before, _ in padding)
    image_size = tuple(
        max((size - 1) * gap + 1 - sum(pair), 1 - sum(np.minimum(pair, 0)).item()) + draw(st.integers(0, 36 // rank**2))
        for size, gap, pair in zip(filter_size, dilations, padding, strict=True)
    )
    if not symmetric and draw(st.booleans()):
        padding = "same"
    return Case(draw(channel_maps()), draw(st.integers(1, 3)), image_size, filter_size, strides, dilations, padding)
