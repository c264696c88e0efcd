"""An independent float64 answer, from the definition of a convolution. It shares no code with the product."""

import functools
import itertools
import math

import numpy as np


@functools.lru_cache(4)
def _pairs(channel_map):
    """The output and the input of each filter in the flat order."""
    return tuple(np.array([(k, c) for inputs, outputs in channel_map.blocks for k in outputs for c in inputs]).T)


def _taps(geometry):
    """For each tap: its number, and the outputs and the inputs that it joins."""
    axes = geometry.axes[-geometry.rank :]
    for number, taps in enumerate(itertools.product(*(range(axis.filter_size) for axis in axes))):
        outputs, inputs = [], []
        for axis, tap in zip(axes, taps, strict=True):
            read = np.arange(axis.output_size) * axis.stride + tap * axis.dilation - axis.pad_before
            outputs.append(np.flatnonzero((read >= 0) & (read < axis.input_size)))
            inputs.append(read[outputs[-1]])
        yield number, (slice(None), *np.ix_(*outputs)), (slice(None), *np.ix_(*inputs))


def answer(plan, pass_name, source, operand):
    """A pass on channels-last arrays, with the arguments of `CorePlan.run`."""
    source, operand = source.astype(np.float64), operand.astype(np.float64)
    channel_map, geometry = plan.channel_map, plan.geometry
    dense = np.zeros((channel_map.out_channels, channel_map.in_channels, geometry.taps))
    if pass_name == "updat":
        summed = list(range(geometry.rank + 1))
        for tap, outputs, inputs in _taps(geometry):
            dense[..., tap] = np.tensordot(operand[outputs], source[inputs], (summed, summed))
        return dense[_pairs(channel_map)].ravel()
    np.add.at(dense, _pairs(channel_map), operand.reshape(-1, geometry.taps))
    if pass_name == "fprop":
        result = np.zeros((len(source), *geometry.output_size, channel_map.out_channels))
        for tap, outputs, inputs in _taps(geometry):
            result[outputs] += np.tensordot(source[inputs], dense[..., tap].T, 1)
    else:
        result = np.zeros((len(source), *geometry.input_size, channel_map.in_channels))
        for tap, outputs, inputs in _taps(geometry):
            result[inputs] += np.tensordot(source[outputs], dense[..., tap], 1)
    return result


_erfc = np.vectorize(math.erfc, otypes=[np.float64])

# Each activation as a function of the value and the slope below zero, and a bound on its derivative for |slope| <= 1.
ACTIVATIONS = {
    None: (lambda x, _: x, 1),
    "relu": (lambda x, _: np.maximum(x, 0), 1),
    "relu6": (lambda x, _: np.clip(x, 0, 6), 1),
    "leaky_relu": (lambda x, slope: np.where(x < 0, slope * x, x), 1),
    "silu": (lambda x, _: x * np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x))), 1.1),
    "hard_silu": (lambda x, _: x * (np.clip(x + 3, 0, 6) / 6), 1.5),
    "gelu": (lambda x, _: x * (_erfc(-x / math.sqrt(2)) / 2), 1.13),
}


def apply_epilogue(sums, magnitude, scale=1, bias=0, residual=0, activation=None, negative_slope=0):
    """The results of channels-last sums, and the magnitude that bounds their error as `magnitude` does the sums'."""
    scale, bias, residual = (np.asarray(part).astype(np.float64) for part in (scale, bias, residual))
    function, steepest = ACTIVATIONS[activation]
    magnitude = np.abs(scale) * magnitude + np.abs(bias) + np.abs(residual)
    return function(scale * sums + bias + residual, negative_slope), max(steepest, abs(negative_slope)) * magnitude


# The relative error of one rounding of a result, and of one addition in its sum.
_ROUNDING = {"float16": (2**-11, 2**-24), "bfloat16": (2**-8, 2**-24), "float32": (0, 2**-24), "float64": (0, 2**-53)}


def assert_close(got, want, magnitude, term_error=0.0):
    """Each element within one rounding of `want`, plus the error of summing terms whose sizes add up to `magnitude`."""
    final, addition = _ROUNDING[got.dtype.name]
    assert got.shape == want.shape
    subnormal = 2**-25 if got.dtype.name == "float16" else 0
    allowed = final * np.abs(want) + (16 * addition + term_error) * magnitude + subnormal
    wrong = np.argwhere(~(np.abs(got.astype(np.float64) - want) <= allowed))
    assert not len(wrong), (
        f"{len(wrong)} of {got.size} wrong, first at {wrong[0]}: {got[tuple(wrong[0])]} for {want[tuple(wrong[0])]}"
    )
