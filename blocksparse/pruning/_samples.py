"""Unlabelled samples, from whatever holds a user's data."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
LEAST_SAMPLES = 8
BATCH = 8


def without_labels(data: Any) -> Any:
    """Of `(samples, labels)`, as against a tuple of batches, which are alike."""
    shapes = [getattr(own, "shape", None) for own in data] if isinstance(data, tuple) else []
    return (
        data[0]
        if shapes and shapes[0] is not None and any(own is None or own[1:] != shapes[0][1:] for own in shapes)
        else data
    )


def batches_in(name: str, data: Any, shape: Sequence[int | None] | None, batch: int = BATCH) -> Iterator[Array]:
    """Checked batches, without their labels. `shape` is one sample's, if the model says."""
    data = without_labels(data)
    if isinstance(data, str | bytes | dict) or not isinstance(data, Iterable):
        raise TypeError(f"{name} must be an array of samples or an iterable of batches, got {type(data).__name__}")
    seen = 0
    for given in in_batches(data, batch) if hasattr(data, "shape") else data:
        inputs: Any = given[0] if isinstance(given, tuple | list) and given else given
        samples = np.asarray(inputs.detach().cpu() if hasattr(inputs, "detach") else inputs)
        if samples.dtype.kind in "OSU" or samples.ndim < 2:
            raise ValueError(
                f"{name} must give batches of numbers, got {type(inputs).__name__} of shape {samples.shape}"
            )
        wanted = samples.shape[1:] if shape is None else tuple(shape)
        if samples.ndim != len(wanted) + 1 or any(
            a not in (None, b) for a, b in zip(wanted, samples.shape[1:], strict=True)
        ):
            raise ValueError(f"{name} must give batches of shape {(None, *wanted)}, got {samples.shape}")
        is_finite = np.isfinite(samples).all(axis=tuple(range(1, samples.ndim)))
        if not is_finite.all():
            raise ValueError(f"sample {seen + is_finite.argmin()} of {name} holds a NaN or an infinity")
        seen += len(samples)
        yield samples


def read_samples(name: str, data: Any, shape: Sequence[int | None] | None, most: int) -> Array:
    """The first `most`, so an endless source will do."""
    batches, count = [], 0
    for batch in batches_in(name, data, shape):
        batches.append(batch[: most - count])
        if batch.shape[1:] != batches[0].shape[1:]:
            raise ValueError(
                f"the samples of {name} must have one shape, got {batches[0].shape[1:]} and {batch.shape[1:]}"
            )
        if (count := count + len(batch)) >= most:
            break
    if count < LEAST_SAMPLES:
        raise ValueError(f"{name} must hold at least {LEAST_SAMPLES} samples, and better a few hundred, got {count}")
    return np.concatenate(batches)


def in_batches(samples: Any, batch: int = BATCH) -> list[Any]:
    return [samples[first : first + batch] for first in range(0, len(samples), batch)]
