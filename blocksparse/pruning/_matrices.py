"""Factors and inverses of positive definite matrices, by products in float32.

NumPy's own work in float64 whatever they are given, and take several times as long.
"""

import numpy as np

from ._samples import Array

_PANEL = 256


def cholesky(matrix: Array, shift: float = 0) -> Array:
    """The lower triangle `L` for which `L @ L.T` is the matrix, with `shift` added to its diagonal."""
    factor = np.zeros_like(matrix)
    for start in range(0, len(matrix), _PANEL):
        end = start + _PANEL
        columns = matrix[start:, start:end] - factor[start:, :start] @ factor[start:end, :start].T
        corner = np.linalg.cholesky(columns[:_PANEL] + shift * np.eye(columns.shape[1]))
        factor[start:end, start:end] = corner
        factor[end:, start:end] = columns[_PANEL:] @ np.linalg.inv(corner).T.astype(matrix.dtype)
    return factor


def inverted(matrix: Array, shift: float) -> Array:
    """With `shift` added to its diagonal first."""
    factor = cholesky(matrix, shift)
    for start in range(0, len(factor), _PANEL):  # each panel of rows becomes that of the factor's inverse
        rows = factor[start : start + _PANEL]
        corner = np.linalg.inv(rows[:, start : start + _PANEL])
        for left in range(0, start, _PANEL):
            here = slice(left, left + _PANEL)
            rows[:, here] = -corner @ (rows[:, left:start] @ factor[left:start, here])
        rows[:, start : start + _PANEL] = corner
    inverse = np.empty_like(factor)
    for start in range(0, len(factor), _PANEL):
        end = start + _PANEL
        inverse[start:end, :end] = factor[start:, start:end].T @ factor[start:, :end]
        inverse[:start, start:end] = inverse[start:end, :start].T
    return inverse
