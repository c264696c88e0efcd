"""An int8 convolution from its definition, with sums in 64 bits. It shares no code with the product."""

import itertools

import numpy as np

from tests.oracle import ACTIVATIONS


def sums_of(images, weights, groups, strides, dilations, padding, zero_point=0):
    """Channels first. `padding` is (before, after) for each axis."""
    padded = np.pad(images.astype(np.int64) - zero_point, [(0, 0), (0, 0), *np.maximum(padding, 0)])
    padded = padded[:, :, *(slice(-min(before, 0), min(after, 0) or None) for before, after in padding)]
    spans = (np.array(weights.shape[2:]) - 1) * dilations + 1
    size = (np.array(padded.shape[2:]) - spans) // strides + 1
    sums = np.zeros((len(images), groups, len(weights) // groups, *size), np.int64)
    for tap in itertools.product(*map(range, weights.shape[2:])):
        axes = zip(tap, dilations, strides, size, strict=True)
        read = padded[
            :, :, *(slice(at * gap, at * gap + (count - 1) * step + 1, step) for at, gap, step, count in axes)
        ]
        filters = weights[:, :, *tap].reshape(groups, -1, weights.shape[1]).astype(np.int64)
        sums += np.einsum("ngc...,gkc->ngk...", read.reshape(len(images), groups, weights.shape[1], *size), filters)
    return sums.reshape(len(images), len(weights), *size)


def quantize(values, quantized):
    return np.clip(np.rint(values / quantized[0]) + quantized[1], 0, 255)


def dequantize(values, quantized):
    return (values.astype(np.float64) - quantized[1]) * quantized[0]


def activate(values, name, slope):
    return ACTIVATIONS[name][0](values, slope)
