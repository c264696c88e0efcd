"""The data of `recover`: samples to train on, and others that tell whether the training helped."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ._samples import LEAST_SAMPLES, Array, Input, batches_in, check_variety, fingerprint, in_batches, without_labels
from ._structures import is_tensor

_MOST_HELD_OUT = 512
_HELD_EVERY = 16  # of the first different samples
# A source that has no length is taken to be endless past this many batches, or this many repeats in a row.
_MOST_BATCHES, _MOST_REPEATS = 100_000, 20_000


class TrainingData:
    """Goes through the data once, which checks all of it before any work.

    Attributes:
        is_array: Whether all the samples are at hand, so that they can be shuffled.
        steps: The number of batches that the source gives.
        held_out: Batches of the samples that `batches` never gives, in whatever order the source has them next time.
    """

    def __init__(self, data: Any, wanted: Input, batch_size: int) -> None:
        if isinstance(data, Iterator):
            raise TypeError(
                "data is gone through more than once, so it cannot be an iterator; give a list or a dataset"
            )
        self._data, self._wanted, self._batch_size = without_labels("data", data, wanted), wanted, batch_size
        self.is_array, self.steps = is_tensor(self._data), 0
        self._held: dict[bytes, Array] = {}
        self._held_places: set[int] = set()  # a source that augments its samples gives other values there each time
        seen, first, count, repeats = set[bytes](), list[Array](), 0, 0
        may_be_endless = not _has_length(self._data)
        for batch in self._source():
            for place, sample in enumerate(batch, count):
                if (key := fingerprint(sample)) in seen:
                    repeats += 1
                    continue
                if len(seen) % _HELD_EVERY == 0 and len(self._held) < _MOST_HELD_OUT:
                    self._held[key] = sample.copy()
                    self._held_places.add(place)
                if len(first) < _HELD_EVERY * LEAST_SAMPLES:
                    first.append(sample)
                seen.add(key)
                repeats = 0
            self.steps += any(place not in self._held_places for place in range(count, count + len(batch)))
            count += len(batch)
            if may_be_endless and (self.steps > _MOST_BATCHES or repeats > _MOST_REPEATS):
                raise _endless()
        check_variety("data", count, first, "thousands")
        by_shape = itertools.groupby(sorted(self._held.values(), key=np.shape), np.shape)
        self.held_out = [batch for _, alike in by_shape for batch in in_batches(np.stack(list(alike)), batch_size)]

    def batches(self) -> Iterator[Array]:
        """One pass over the samples to train on."""
        count = 0
        for batch in self._source():
            places = enumerate(batch, count)
            is_trained = [at not in self._held_places and fingerprint(own) not in self._held for at, own in places]
            count += len(batch)
            if any(is_trained):
                yield batch[is_trained]
        if count < LEAST_SAMPLES:
            raise ValueError(f"data gave {count} samples when it was gone through again; give a list or a dataset")

    def _source(self) -> Iterator[Array]:
        return batches_in("data", self._data, self._wanted, self._batch_size)


def _has_length(data: Any) -> bool:
    if hasattr(data, "cardinality") and data.cardinality() == -1:  # tf.data's INFINITE_CARDINALITY
        raise _endless()
    try:
        return len(data) >= 0
    except (TypeError, NotImplementedError):
        return False


def _endless() -> ValueError:
    return ValueError("data does not seem to end. Give one epoch of it, as with `take`, or a source that has a length")
