"""Unlabelled samples, from whatever holds a user's data."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._structures import is_floating, is_tensor, parts_of, tensors_in

Array = NDArray[Any]
LEAST_SAMPLES = 8
BATCH = 8
_PHOTO_BYTES = 224 * 224 * 3 * 4
_MOST_EMPTY_BATCHES = 1000  # in a row
_MOST_PARTS = 3  # inputs, labels and weights
_LEAST_VARIATION = 1e-5  # of the samples' size: below it they differ by rounding alone


class Input(NamedTuple):
    """What is known of a model's one input."""

    shape: Sequence[int | None] | None = None  # of a sample
    name: str | None = None  # picks the entry of a batch that is a dict
    takes: Callable[[Array], bool] | None = None  # tries a batch, where the model does not say its shape

    def fits(self, batch: Array) -> bool:
        if batch.ndim < 2 or self.shape is None:
            return batch.ndim >= 2 and (self.takes is None or self.takes(batch))
        sizes = zip(self.shape, batch.shape[1:], strict=False)
        return batch.ndim == len(self.shape) + 1 and all(wanted in (None, size) for wanted, size in sizes)

    def as_batch(self, array: Array) -> Array:
        """A single sample gets a batch axis."""
        return array[None] if not self.fits(array) and self.fits(array[None]) else array


def without_labels(name: str, data: Any, wanted: Input) -> Any:
    """Of a dict of arrays, or of `(samples, labels)` as against a tuple of batches, which are alike."""
    if isinstance(data, Mapping):
        return _entry_of(name, data, wanted)
    if isinstance(data, tuple | list) and len(data) <= _MOST_PARTS and data and is_tensor(first := data[0]):
        is_alike = all(is_tensor(own) and own.shape[1:] == first.shape[1:] for own in data)
        is_pair = isinstance(data, tuple) or all(isinstance(own, Sized) and len(own) == len(first) for own in data)
        return first if is_pair and not is_alike else data
    return data


def batches_in(name: str, data: Any, wanted: Input, batch: int = BATCH) -> Iterator[Array]:
    """Checked batches, without their labels. None is empty, and each is a copy, since a loader may refill its own."""
    data, seen, empty = without_labels(name, data, wanted), 0, 0
    for given in _items_of(name, data, batch):
        if (samples := _samples_of(name, given, wanted, may_be_single=not is_tensor(data))) is None:
            if (empty := empty + 1) == _MOST_EMPTY_BATCHES:
                raise ValueError(f"{name} gave {empty} empty batches in a row: check the loader")
            continue
        is_finite = np.isfinite(samples).all(axis=tuple(range(1, samples.ndim)))
        if not is_finite.all():
            raise ValueError(f"sample {seen + is_finite.argmin()} of {name} holds a NaN or an infinity: leave it out")
        seen, empty = seen + len(samples), 0
        yield samples


def read_samples(name: str, data: Any, wanted: Input | None, most: int) -> Array:
    """The first `most`, so an endless source will do. Repeats go, or those held out would have been fitted too."""
    distinct: dict[bytes, Array] = {}
    count, shape = 0, None
    for batch in batches_in(name, data, wanted or Input()):
        if batch.shape[1:] != (shape := shape or batch.shape[1:]):
            raise ValueError(f"the samples of {name} must have one shape, got {shape} and {batch.shape[1:]}: crop them")
        for sample in batch[: most - count]:
            distinct.setdefault(fingerprint(sample), sample)
        if (count := min(count + len(batch), most)) == most:
            break
    check_variety(name, count, list(distinct.values()), "a few hundred")
    return np.stack(list(distinct.values()))


def fingerprint(sample: Array) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(sample + 0).data).digest()  # the sum turns -0 into 0


def check_variety(name: str, count: int, distinct: Sequence[Array], better: str) -> None:
    """`distinct` are the different ones among `count` samples, or the first of them."""
    if count < LEAST_SAMPLES:
        raise ValueError(f"{name} must hold at least {LEAST_SAMPLES} samples, and better {better}, got {count}")
    first = distinct[0].astype(np.float64)
    least = _LEAST_VARIATION * np.abs(first).max()
    remedy = "Check that the loader gives real inputs, and a new array for each batch that is kept in a list"
    if all(own.shape == first.shape and np.abs(own - first).max() <= least for own in distinct):
        raise ValueError(f"the {count} samples of {name} are all {'alike' if first.any() else 'zero'}. {remedy}")
    if len(distinct) < LEAST_SAMPLES:
        raise ValueError(
            f"{name} must hold at least {LEAST_SAMPLES} different samples, got {len(distinct)} among {count}. {remedy}"
        )


def enough(samples: Array, count: int) -> int:
    """How many samples tell about as much as `count` photos of 224×224. Larger ones tell more, and take longer."""
    return max(min(count, round(count * _PHOTO_BYTES / samples[:1].nbytes)), count // 3, 2)


def in_batches(samples: Any, batch: int = BATCH) -> list[Any]:
    return [samples[first : first + batch] for first in range(0, len(samples), batch)]


def _items_of(name: str, data: Any, batch: int) -> Iterable[Any]:
    if is_tensor(data):
        if len(data.shape):
            return (data[first : first + batch] for first in range(0, data.shape[0], batch))
    elif isinstance(data, Iterable):
        if not isinstance(data, str | bytes):
            return data
    elif hasattr(data, "__getitem__") and hasattr(data, "__len__"):  # such as PyTorch's Dataset
        return (data[index] for index in range(len(data)))
    raise TypeError(f"{name} must be an array of samples or an iterable of batches, got {type(data).__name__}")


def _samples_of(name: str, given: Any, wanted: Input, may_be_single: bool) -> Array | None:
    """The batch in one item of a loader, or None if it is empty."""
    if given is None or (isinstance(given, tuple | list | Mapping) and not given):
        return None
    if isinstance(given, tuple | list):
        is_alike = all(is_tensor(own) and own.shape == given[0].shape for own in given)
        if len(given) > _MOST_PARTS and is_alike and not wanted.fits(_as_array(given[0])):  # samples, not yet stacked
            return _samples_of(name, np.stack(list(map(_as_array, given))), wanted, may_be_single=False)
        return _samples_of(name, given[0], wanted, may_be_single)
    if not hasattr(given, "__array__") and tensors_in(given):
        return _samples_of(name, _entry_of(name, given, wanted), wanted, may_be_single)
    samples = _as_array(given)
    if not samples.size:
        return None
    if samples.dtype.kind in "biuf" and may_be_single:
        samples = wanted.as_batch(samples)
    if samples.dtype.kind not in "biuf" or samples.ndim < 2:
        raise ValueError(f"{name} must give batches of numbers, got {type(given).__name__} of shape {samples.shape}")
    if wanted.shape is not None and not wanted.fits(samples):
        raise ValueError(f"{name} must give batches of shape {(None, *wanted.shape)}, got {samples.shape}")
    return samples


def _entry_of(name: str, batch: Any, wanted: Input) -> Any:
    """The one that has the input's name, or else the only one that can be the input."""
    if wanted.name in (parts := parts_of(batch)):
        return parts[wanted.name]
    found = tensors_in(batch)
    if len(found) > 1:
        heads = {path: _as_array(own if not len(own.shape) else own[:BATCH]) for path, own in found.items()}
        heads = {path: own for path, own in heads.items() if own.dtype.kind in "biuf"}
        if heads and not any(own.size for own in heads.values()):
            return None
        fitting = [path for path, own in heads.items() if wanted.fits(own) or wanted.fits(_as_array(found[path])[None])]
        floating = [path for path in fitting if is_floating(found[path])]
        found = {path: found[path] for path in floating or fitting}
    if len(found) != 1:
        remedy = f", or name the entry {wanted.name!r}" if wanted.name else ""
        raise ValueError(
            f"{name} has the entries {list(parts)}, and {len(found) or 'none'} of them can be the model's input. "
            f"Give the inputs alone{remedy}"
        )
    return next(iter(found.values()))


def _as_array(tensor: Any) -> Array:
    """A copy, in float32 if NumPy does not have its type."""
    is_foreign = is_floating(tensor) and any(kind in str(tensor.dtype) for kind in ("bfloat", "float8"))
    if hasattr(tensor, "detach"):  # PyTorch's
        tensor = tensor.detach().cpu()
        tensor = tensor.float() if is_foreign else tensor
    array = np.asarray(tensor)
    return array.astype(np.float32 if is_foreign else array.dtype)
