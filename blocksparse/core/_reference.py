"""The three passes and weight normalisation in NumPy and float64. They use no table of the plan, and so can judge them.

Images are `(batch, channels, depth, height, width)`, and the filter is flat.
"""

from collections.abc import Iterator
from itertools import pairwise, product
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..lut import Axis, ChannelMap, Geometry

Floats = NDArray[np.float64]
Region = tuple[slice, ...]


def fprop(channel_map: ChannelMap, geometry: Geometry, kernel: NDArray[Any], inputs: NDArray[Any]) -> Floats:
    outputs = np.zeros((len(inputs), channel_map.out_channels, *(axis.output_size for axis in geometry.axes)))
    for tap, read, written in _taps(geometry):
        for sources, results, weights in _blocks(channel_map, kernel):
            outputs[written][:, results] += _mix(weights[..., tap], inputs[read][:, sources])
    return outputs


def bprop(channel_map: ChannelMap, geometry: Geometry, kernel: NDArray[Any], output_gradient: NDArray[Any]) -> Floats:
    gradient = np.zeros((len(output_gradient), channel_map.in_channels, *(axis.input_size for axis in geometry.axes)))
    for tap, read, written in _taps(geometry):
        for sources, results, weights in _blocks(channel_map, kernel):
            gradient[read][:, sources] += _mix(weights[..., tap].T, output_gradient[written][:, results])
    return gradient


def updat(channel_map: ChannelMap, geometry: Geometry, inputs: NDArray[Any], output_gradient: NDArray[Any]) -> Floats:
    gradient = np.zeros(channel_map.pair_count * geometry.taps)
    summed = (0, 2, 3, 4)
    for tap, read, written in _taps(geometry):
        for sources, results, weights in _blocks(channel_map, gradient):
            errors = output_gradient[written][:, results].astype(np.float64)
            weights[..., tap] = np.tensordot(errors, inputs[read][:, sources].astype(np.float64), (summed, summed))
    return gradient


def normalize(
    channel_map: ChannelMap, per_input: bool, kernel: NDArray[Any], gain: ArrayLike | None, epsilon: float
) -> Floats:
    result = kernel.astype(np.float64)
    filters = _filters(channel_map, per_input, result)
    for weights, length in zip(filters, _gains(gain, len(filters)), strict=True):
        weights *= length / np.sqrt(max(np.sum(weights**2), epsilon))
    return result


def normalize_gradients(
    channel_map: ChannelMap,
    per_input: bool,
    kernel: NDArray[Any],
    result_gradient: NDArray[Any],
    gain: ArrayLike | None,
    epsilon: float,
) -> tuple[Floats, Floats]:
    """The gradients of the kernel and of the gain."""
    for_kernel, for_gain = result_gradient.astype(np.float64), []
    filters = _filters(channel_map, per_input, kernel.astype(np.float64))
    gradients = _filters(channel_map, per_input, for_kernel)
    for weights, gradient, length in zip(filters, gradients, _gains(gain, len(filters)), strict=True):
        squares = np.sum(weights**2)
        norm = np.sqrt(max(squares, epsilon))
        along = np.sum(gradient * weights) / norm
        if squares >= epsilon:  # below that, the divisor is a constant
            gradient -= along * weights / norm
        gradient *= length / norm
        for_gain.append(along)
    return for_kernel, np.array(for_gain)


def rounded_like(result: Floats, like: ArrayLike) -> NDArray[Any]:
    """What a reference returns: float64 for a float64 argument, and float32 for any other."""
    return result.astype(np.float64 if np.asarray(like).dtype == np.float64 else np.float32)


def _filters(channel_map: ChannelMap, per_input: bool, kernel: Floats) -> list[Floats]:
    """A view of the weights of each output of each block, or of each input."""
    return [one for _, _, block in _blocks(channel_map, kernel) for one in np.moveaxis(block, int(per_input), 0)]


def _gains(gain: ArrayLike | None, count: int) -> Floats:
    gains = np.ones(count) if gain is None else np.asarray(gain, np.float64).ravel()
    if len(gains) != count:
        raise ValueError(f"gain must have {count} elements, got {len(gains)}")
    return gains


def _mix(matrix: NDArray[Any], images: NDArray[Any]) -> Floats:
    return np.moveaxis(np.tensordot(matrix.astype(np.float64), images.astype(np.float64), (1, 1)), 0, 1)


def _blocks(channel_map: ChannelMap, kernel: NDArray[Any]) -> Iterator[tuple[list[int], list[int], NDArray[Any]]]:
    """Each block's inputs, its outputs, and a view of its weights as `(outputs, inputs, taps)`."""
    by_pair = kernel.reshape(channel_map.pair_count, -1)
    for (inputs, outputs), (start, stop) in zip(channel_map.blocks, pairwise(channel_map.pair_offsets), strict=True):
        yield list(inputs), list(outputs), by_pair[start:stop].reshape(len(outputs), len(inputs), -1)


def _taps(geometry: Geometry) -> Iterator[tuple[int, Region, Region]]:
    """Each tap, the part of the input that it reads, and the part of the output that it adds to."""
    whole = (slice(None), slice(None))
    per_axis = [[_reach(axis, tap) for tap in range(axis.filter_size)] for axis in geometry.axes]
    for tap, reaches in enumerate(product(*per_axis)):
        read, written = zip(*reaches, strict=True)
        yield tap, whole + read, whole + written


def _reach(axis: Axis, tap: int) -> tuple[slice, slice]:
    positions = np.arange(axis.output_size) * axis.stride + tap * axis.dilation - axis.pad_before
    (inside,) = np.nonzero((positions >= 0) & (positions < axis.input_size))
    if not inside.size:
        return slice(0), slice(0)
    first, last = inside[0], inside[-1]
    return slice(positions[first], positions[last] + 1, axis.stride), slice(first, last + 1)
