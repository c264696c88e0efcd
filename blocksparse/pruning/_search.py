"""Finds the lowest density at which the outputs change by no more than a limit.

A fit takes minutes, so there are only a few. The trials say how the squared change grows as the density falls, and
each fit corrects that.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from ._report import Report

_DENSITIES = np.linspace(0.05, 1, 96).round(2).tolist()
_MOST_FITS = 5  # and one more of the dense model, if none of them passes
_AIM, _CLOSE = 0.96, 0.9  # shares of the limit


def sparsest_within(
    limit: float, error_at: Callable[[float], float], fitted: Callable[[float], tuple[Any, Report]]
) -> tuple[Any, Report] | None:
    """None if even the dense fit changes the outputs too much."""
    expected, best = cache(error_at), None
    open_densities, points = _DENSITIES, [(0.0, 0.0)]  # the expected and the measured squared change
    for number in range(_MOST_FITS + 1):
        if not open_densities or (number == _MOST_FITS and best):
            break
        (first, before), (second, after) = points[-2:] if number else ((0, 0), (1, 1))
        if (after - before) * (second - first) <= 0:  # noise has hidden the slope
            first = before = 0
        wanted = first + ((_AIM * limit) ** 2 - before) * (second - first) / (after - before or 1e-30)
        place = bisect_left(open_densities, True, key=lambda own: expected(own) <= wanted)
        density = 1 if number == _MOST_FITS else open_densities[min(place, len(open_densities) - 1)]
        model, report = fitted(density)
        assert report.measured is not None
        points.append((expected(density), (change := report.measured.output_change) ** 2))
        if change <= limit:
            best = model, report
            open_densities = [own for own in open_densities if own < density and change < _CLOSE * limit]
        else:
            open_densities = [own for own in open_densities if own > density and expected(density)]
    return best
