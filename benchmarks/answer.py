"""The float64 answer that every contender must match. It shares no code with the library's kernels or reference."""

from collections.abc import Sequence

import numpy as np

from .layers import Layer
from .problem import Array, Problem

# The worst element's error, as a share of the largest element.
TOLERANCES = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 3e-2}
_NAMES = ("output", "input gradient", "filter gradient")
_OUTPUTS_AT_ONCE = 64


class WrongResultError(Exception):
    pass


def solve(problem: Problem) -> list[Array]:
    """`[y, dx, dkernel inside the blocks]`."""
    if problem.layer.transposed:
        dx, y, dkernel = _passes(problem.layer, problem.dy, problem.kernel.swapaxes(-1, -2), problem.x)
        dkernel = dkernel.swapaxes(-1, -2)
    else:
        y, dx, dkernel = _passes(problem.layer, problem.x, problem.kernel, problem.dy)
    return [y, dx, problem.inside_blocks(dkernel)]


def check(results: Sequence[Array], expected: Sequence[Array], dtype: str) -> float:
    """Returns the worst relative error, or raises if it is too large."""
    errors = []
    for name, (result, wanted) in zip(_NAMES, zip(results, expected, strict=True), strict=False):
        if result.shape != wanted.shape:
            raise WrongResultError(f"the {name} has shape {result.shape}, not {wanted.shape}")
        errors.append(float(np.abs(result - wanted).max() / np.abs(wanted).max()))
        if not errors[-1] <= TOLERANCES[dtype]:  # also catches NaN
            raise WrongResultError(f"the {name} is off by {errors[-1]:.1e}, and the limit is {TOLERANCES[dtype]:.0e}")
    return max(errors)


def _passes(layer: Layer, x: Array, kernel: Array, dy: Array) -> tuple[Array, Array, Array]:
    """The three passes of a plain convolution, as one matrix product for each tap."""
    padded = np.pad(x, [(0, 0), *layer.padding, (0, 0)])
    y, dpadded, dkernel = np.zeros(dy.shape), np.zeros(padded.shape), np.zeros(kernel.shape)
    for first in range(0, dy.shape[-1], _OUTPUTS_AT_ONCE):
        outputs = slice(first, first + _OUTPUTS_AT_ONCE)
        # Leaving out the inputs that these outputs never read keeps wide, sparse layers quick.
        inputs = np.flatnonzero(kernel[..., outputs].any(axis=(*range(layer.rank), -1)))
        image, seed = padded.take(inputs, -1).astype(np.float64), dy[..., outputs].astype(np.float64)
        dimage, grid, seed = np.zeros(image.shape), seed.shape[:-1], seed.reshape(-1, seed.shape[-1])
        for tap in np.ndindex(layer.filter_size):
            window = [slice(None)] + [
                slice(index * layer.dilation, index * layer.dilation + (count - 1) * layer.stride + 1, layer.stride)
                for index, count in zip(tap, grid[1:], strict=True)
            ]
            pixels, weights = image[*window].reshape(len(seed), len(inputs)), kernel[tap][inputs, outputs]
            y[..., outputs] += (pixels @ weights).reshape(*grid, -1)
            dimage[*window] += (seed @ weights.T).reshape(*grid, len(inputs))
            dkernel[tap][inputs, outputs] = pixels.T @ seed
        dpadded[..., inputs] += dimage
    inside = [slice(before, before + size) for (before, _), size in zip(layer.padding, x.shape[1:-1], strict=True)]
    return y, dpadded[:, *inside], dkernel
