"""Factors and inverses of positive definite matrices, by halves, so that nearly all the work is products in float32.

NumPy's own work in float64 whatever they are given, and take several times as long.
"""

import numpy as np

from ._samples import Array

_SMALL = 48


def factored(matrix: Array, shift: float = 0) -> tuple[Array, Array]:
    """The lower triangle `L` for which `L @ L.T` is the matrix with `shift` added to its diagonal, and its inverse."""
    factor, inverse = np.zeros_like(matrix), np.zeros_like(matrix)
    _factor_into(factor, inverse, matrix, shift)
    return factor, inverse


def inverted(matrix: Array, shift: float) -> Array:
    half = factored(matrix, shift)[1]
    return np.asarray(half.T @ half)


def _factor_into(factor: Array, inverse: Array, matrix: Array, shift: float) -> None:
    if len(matrix) <= _SMALL:
        factor[:] = exact = np.linalg.cholesky(matrix + shift * np.eye(len(matrix)))
        inverse[:] = np.linalg.inv(exact)
        return
    top, bottom = slice(len(matrix) // 2), slice(len(matrix) // 2, None)
    _factor_into(factor[top, top], inverse[top, top], matrix[top, top], shift)
    factor[bottom, top] = side = matrix[bottom, top] @ inverse[top, top].T
    _factor_into(factor[bottom, bottom], inverse[bottom, bottom], matrix[bottom, bottom] - side @ side.T, shift)
    inverse[bottom, top] = inverse[bottom, bottom] @ (-side @ inverse[top, top])
