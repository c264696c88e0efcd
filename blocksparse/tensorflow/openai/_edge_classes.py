"""Sorts a convolution's positions into classes by which taps of the filter land in the padding."""

import numpy as np
from numpy.typing import NDArray

from ...lut import Axis, Geometry
from ...lut.integers import Ints


def edge_classes(geometry: Geometry, transposed: bool) -> Ints:
    """The class of each output position, flat; or of each input position, if `transposed`.

    The interior is 0, and the others count from 1 in the order of their first positions.
    """
    # A tap is in the padding if it is so on any axis. So one pattern for each axis settles the class, except that
    # all positions with an axis wholly in the padding are alike.
    keys, interior, all_padding = np.zeros((), np.int64), np.ones((), bool), np.zeros((), bool)
    for axis in geometry.axes:
        padded = _padded_taps(axis, transposed)
        patterns, pattern = np.unique(padded, axis=0, return_inverse=True)
        keys = np.add.outer(keys * len(patterns), pattern.ravel())
        interior = np.logical_and.outer(interior, ~padded.any(axis=1))
        all_padding = np.logical_or.outer(all_padding, padded.all(axis=1))
    keys[all_padding] = -1
    _, first_position, kind = np.unique(keys[~interior], return_index=True, return_inverse=True)
    classes = np.zeros(keys.size, np.int64)
    classes[~interior.ravel()] = 1 + np.argsort(np.argsort(first_position))[kind]
    return classes


def _padded_taps(axis: Axis, transposed: bool) -> NDArray[np.bool_]:
    """Positions by taps."""
    reach = np.arange(axis.filter_size) * axis.dilation - axis.pad_before
    if transposed:
        source, between_strides = np.divmod(np.arange(axis.input_size)[:, None] - reach, axis.stride)
        return np.asarray((between_strides == 0) & ((source < 0) | (source >= axis.output_size)))
    source = np.arange(axis.output_size)[:, None] * axis.stride + reach
    return np.asarray((source < 0) | (source >= axis.input_size))
