"""Puts outputs that want the same inputs into one tile, so that narrow blocks come nearer to single weights."""

import numpy as np

from ..lut.integers import Ints
from ._tiles import Matrix

# Outputs find their partners within spans of this many, which threads can share out. Wider spans would remove only 2%
# more of the error.
_SPAN = 512


def pair_outputs(strength: Matrix, size: int, density: float, span: int = _SPAN) -> Ints:
    """The tile of each output, given the strength of each tile of inputs for it. An odd `size` keeps neighbours.

    Outputs are paired, then the pairs, and so on. Two disagree on an input that only one of them would keep alone.
    """
    threshold = np.quantile(strength, 1 - density) or np.finfo(np.float32).tiny
    surplus = np.minimum(strength.T, 1e6 * threshold) / threshold - 1
    groups, left_over = np.arange(len(surplus))[:, None], list[int]()
    while size % (2 * groups.shape[1]) == 0 and len(groups) > 1:
        if len(groups) % 2:
            groups, left_over = groups[:-1], [*groups[-1], *left_over]
        parts = np.split(groups, range(most := max(span // groups.shape[1], 2), len(groups), most))
        groups = np.concatenate([own[_pairs(surplus[own].mean(axis=1))].reshape(len(own) // 2, -1) for own in parts])
    return np.argsort([*groups.ravel(), *left_over]) // size


def _pairs(surplus: Matrix) -> Ints:
    """Rows choose their partners in turn, those with the best match first."""
    disagreement = np.sqrt(surplus.clip(0, 1)) @ np.sqrt((-surplus).clip(0)).T
    disagreement += disagreement.T.copy()
    np.fill_diagonal(disagreement, np.inf)
    taken, pairs = np.zeros(len(surplus)), []
    for row in np.argsort(disagreement.min(axis=1), kind="stable"):
        if not taken[row]:
            pairs.append((row, partner := (disagreement[row] + taken).argmin()))
            taken[[row, partner]] = np.inf
    return np.array(pairs)
