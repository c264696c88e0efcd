"""Which of a model's outputs, and which of their values, tell a pruned model from its original."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from ._samples import Array
from ._structures import Path

Outputs = Mapping[Path, Array]  # those in floating point
# A mask is written as an infinity, as a huge number, or as one constant of about -1e4 or less, far below all else.
_HUGE, _LEAST_FILL, _LEAST_GAP, _MOST_FILL_SPREAD = 1e30, 9e3, 10, 0.02
_LEAST_SCALE_GAP = 30  # between the parts of one output


def comparable(of_one: Outputs, of_batch: Outputs, batch: int) -> list[Path]:
    """The outputs that have values for each sample, given those of one sample and of `batch`, which is at least 2.

    That leaves out a loss, a constant, and a list of detections.
    """
    paths = [
        path
        for path, own in of_batch.items()
        if path in of_one and own.size == batch * of_one[path].size and counted(own).any()
    ]
    if not paths:
        raise ValueError(
            "the model has no output that can be compared: it must return a floating-point tensor with finite values "
            "for each sample, such as its logits. Integers, as of an argmax, and totals, such as a loss, do not count"
        )
    return paths


def counted(output: Array) -> Array:
    """False where a value is masked."""
    is_real = np.abs(output) < _HUGE
    is_fill = is_real & (output < -_LEAST_FILL)
    if is_fill.any() and (is_rest := is_real & ~is_fill).any():
        fills, largest = -output[is_fill], np.abs(output[is_rest]).max()
        if np.ptp(fills) <= _MOST_FILL_SPREAD * fills.min() and _LEAST_GAP * largest < fills.min():
            return np.asarray(is_rest)
    return np.asarray(is_real)


def change_of(new: Array, old: Array) -> tuple[Array, Array]:
    """The difference, which is finite, and where it counts.

    A value that is newly masked, as by a top-k, falls to the least of all. Any other that is lost moves by their range.
    """
    counts = counted(old)
    is_kept = counts & (np.isfinite(new) if counts.all() else counted(new))
    change = np.subtract(new, old, out=np.zeros_like(old), where=is_kept)
    if (is_lost := counts & ~is_kept).any():
        is_masked = ~np.isnan(new[is_lost]) & ~counts.all()
        change[is_lost] = np.where(is_masked, old[counts].min() - old[is_lost], np.ptp(old[counts]) or 1)
    return change, counts


def is_probability(output: Array) -> bool:
    is_positive = output.ndim > 0 and output.size > 0 and output.shape[-1] > 1 and output.min() >= 0
    return bool(is_positive and np.allclose(output.sum(axis=-1), 1, atol=1e-2))


def as_compared(output: Array, dense: Array) -> Array:
    """Probabilities become logarithms, or only the few samples that are in doubt would count."""
    return np.log(np.maximum(output, 1e-12)) if is_probability(dense) else output


def parts_of(batches: Sequence[Array]) -> list[Array]:
    """Masks that broadcast to one output: two if it joins values of far different scales, as boxes and scores."""
    widest, parts = float(_LEAST_SCALE_GAP), [np.array(True)]
    if len({own.shape[1:] for own in batches}) > 1 or batches[0].ndim < 2 or is_probability(batches[0]):
        return parts
    squares = sum(np.square(np.where(counted(own), own, 0), dtype=float).sum(axis=0) for own in batches)
    for axis in range(np.ndim(squares)):
        sizes = np.sqrt(np.sum(squares, axis=tuple(set(range(np.ndim(squares))) - {axis}), keepdims=True))
        ranked = np.sort(sizes[sizes > 0])
        if len(gaps := ranked[1:] / ranked[:-1]) and gaps.max() > widest:
            widest, is_large = gaps.max(), sizes > ranked[gaps.argmax()]
            parts = [is_large, ~is_large]
    return parts


def weights_of(batches: Sequence[Array]) -> Array:
    """Factors for the changes of one output, with which each part's squares add up to its share of its variance."""
    weights = np.array(0.0)
    for part in parts_of(batches):
        values = np.concatenate([as_compared(own, own)[counted(own) & part] for own in map(np.atleast_1d, batches)])
        if values.size:
            weights = weights + part / ((values.std(dtype=float) or 1) * np.sqrt(values.size / len(batches)))
    return weights.astype(np.float32)


def paired(new: Outputs, old: Outputs, paths: Iterable[Path]) -> Iterator[tuple[Path, Array, Array]]:
    """A model that branches on values may not give each output each time. One that only `new` lacks is lost."""
    for path in (path for path in paths if path in old):
        is_there = path in new and new[path].shape == old[path].shape
        yield path, *np.atleast_1d(new[path] if is_there else np.full_like(old[path], np.nan), old[path])
