"""Weight normalisation of a flat filter in stock ops, following `norm_lut`."""

from typing import Any

import numpy as np
import tensorflow as tf

from ...lut.integers import Ints, expand
from ...lut.packing import Words
from .. import as_images
from ._operands import check_epsilon, widest


def filter_of_each_pair(norm_lut: Words) -> Ints:
    """For each channel pair of the flat filter, the row of `norm_lut` that holds it."""
    first_pair, pair_count, pair_step = norm_lut.astype(np.int64).T
    row, place = expand(pair_count)
    rows = np.empty_like(row)
    rows[first_pair[row] + place * pair_step[row]] = row
    return rows


def normalize(F: Any, gain: Any, filter_of_pair: Ints, taps: int, epsilon: float, dtype: Any) -> tf.Tensor:
    check_epsilon(epsilon)
    kernel, dtype = as_images("F", F), tf.as_dtype(dtype)
    if not dtype.is_floating:
        raise ValueError(f"dtype must be a floating-point type, got {dtype.name}")
    exact, count = widest(kernel.dtype, dtype), int(filter_of_pair.max()) + 1
    by_pair = tf.cast(_reshaped("F", kernel, [len(filter_of_pair), taps]), exact)
    filters = tf.constant(filter_of_pair, tf.int32)
    squares = tf.math.unsorted_segment_sum(tf.reduce_sum(tf.square(by_pair), 1), filters, count)
    scales = tf.math.rsqrt(tf.maximum(squares, epsilon))
    if gain is not None:
        scales *= tf.cast(_reshaped("gain", tf.convert_to_tensor(gain, dtype_hint=exact), [count]), exact)
    scaled = by_pair * tf.gather(scales, filters)[:, None]
    return tf.reshape(tf.cast(scaled, dtype), tf.shape(kernel))


def _reshaped(name: str, tensor: tf.Tensor, shape: list[int]) -> tf.Tensor:
    wanted, given = int(np.prod(shape)), tensor.shape.num_elements()
    if given not in (None, wanted):
        raise ValueError(f"{name} must have {wanted} elements, got {given} in shape {tensor.shape}")
    return tf.reshape(tensor, shape)
