"""Checks of users' whole numbers, and the array helpers that the tables are built with."""

import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .limits import MAX_INDEX

Ints = NDArray[np.int64]


def integer(name: str, value: Any, low: int = 1, high: int = MAX_INDEX) -> int:
    """`value` as an int, or a ValueError that names it."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not low <= value <= high:
        raise ValueError(f"{name} must be an integer from {low} to {high}, got {reprlib.repr(value)}")
    return int(value)


def is_sequence(value: Any) -> bool:
    if isinstance(value, str | bytes | dict | set | frozenset):
        return False
    return value.ndim > 0 if isinstance(value, np.ndarray) else hasattr(value, "__len__")


def integers(name: str, value: Any, count: int | None = None, low: int = 1) -> tuple[int, ...]:
    """One number for each of `count` axes, from a number or a sequence. Without `count`, 1 to 3 are allowed."""
    if not is_sequence(value):
        return (integer(name, value, low),) * (count or 1)
    if len(value) not in ((1, 2, 3) if count is None else (count,)):
        raise ValueError(f"{name} must hold {count or '1 to 3'} numbers, got {reprlib.repr(value)}")
    return tuple(integer(f"{name}[{axis}]", number, low) for axis, number in enumerate(value))


def offsets(counts: Ints | Sequence[int]) -> Ints:
    """Where each of several runs starts when they lie end to end, and then where the last one ends."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def expand(counts: Ints) -> tuple[Ints, Ints]:
    """For runs of the given lengths lying end to end: each element's run, and its place within the run."""
    run = np.repeat(np.arange(len(counts)), counts)
    return run, np.arange(len(run)) - offsets(counts)[run]


def cut(counts: Ints, size: int) -> tuple[Ints, Ints, Ints]:
    """Cuts runs into pieces of at most `size`: each piece's run, its start within the run, and its length."""
    run, piece = expand(-(-counts // size))
    return run, piece * size, np.minimum(size, counts[run] - piece * size)
