"""Reading a user's data, with no framework."""

import itertools
import types

import ml_dtypes
import numpy as np
import pytest

from blocksparse.pruning import _training_data
from blocksparse.pruning._samples import Input, read_samples
from blocksparse.pruning._training_data import TrainingData

X = np.random.default_rng(0).integers(-99, 99, (50, 3, 4)).astype("float32")
BATCHES, WANTED = np.array_split(X, 7), Input((3, 4), "image")


class Source:
    """It has no length, and starts anew each time."""

    def __init__(self, start):
        self.start = start

    def __iter__(self):
        return iter(self.start())


def refilling():
    buffer = np.empty_like(X[:5])
    for batch in np.split(X, 10):
        buffer[:] = batch
        yield buffer


SOURCES = {
    "refilling": Source(refilling),
    "labels": [(own, own[:, 0, 0], None) for own in BATCHES],
    "arrays with labels": [X, np.zeros(50)],
    "named": [{"target": -own, "image": own} for own in BATCHES],
    "unnamed": [({"id": ["a"], "mask": own.astype(int), "size": own[:, 0], "pixels": own}, 0) for own in BATCHES],
    "one dict": {"label": np.zeros(50), "pixels": X},
    "objects": [types.SimpleNamespace(path="a", pixels=own) for own in BATCHES],
    "single samples": list(zip(X, range(50), strict=True)),
    "single dicts": [{"pixels": own, "label": np.int64(1)} for own in X],
    "not stacked": [list(own) for own in BATCHES],
    "empty batches": [part for own in BATCHES for part in (own[:0], [], None, own)],
    "repeats": np.repeat(X, 2, axis=0),
    "bfloat16": X.astype(ml_dtypes.bfloat16),
}


@pytest.mark.parametrize("name", SOURCES)
def test_each_source_gives_the_samples(name):
    np.testing.assert_array_equal(read_samples("data", SOURCES[name], WANTED, 512), X, strict=True)
    data = TrainingData(SOURCES[name], WANTED, 8)
    np.testing.assert_array_equal(np.concatenate(data.held_out), X[::16])
    trained = np.unique(np.concatenate(list(data.batches())), axis=0)
    np.testing.assert_array_equal(trained, np.unique(np.delete(X, np.s_[::16], axis=0), axis=0))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (0 * X, "are all zero"),
        (X[0] + 1e-7 * X.astype(float), "are all alike"),
        ([X[:4]] * 9, "8 different samples, got 4 among 36"),
        (Source(lambda: itertools.repeat(X[:0])), "1000 empty batches"),
        (Source(lambda: itertools.chain([X], itertools.repeat(None))), "1000 empty batches"),
        ([{"a": X, "b": -X}], r"entries \['a', 'b'\], and 2 of them .* name the entry 'image'"),
        ([X, X + np.inf], "sample 50 of data holds a NaN or an infinity"),
        (X.astype(complex), "batches of numbers"),
    ],
)
def test_bad_sources(source, message):
    with pytest.raises(ValueError, match=message):
        read_samples("data", source, WANTED, 512)
    with pytest.raises(ValueError, match=message):
        TrainingData(source, WANTED, 8)


def test_calibration_takes_an_endless_source_and_training_does_not(monkeypatch):
    monkeypatch.setattr(_training_data, "_MOST_BATCHES", 50)
    cycle, fresh = Source(lambda: itertools.cycle([X] * 500)), Source(lambda: (X + step for step in itertools.count()))
    np.testing.assert_array_equal(read_samples("data", cycle, WANTED, 512), X)
    assert len(read_samples("data", fresh, WANTED, 512)) == 512
    for source in cycle, fresh:
        with pytest.raises(ValueError, match="does not seem to end"):
            TrainingData(source, WANTED, 8)


def test_a_source_that_shuffles_never_trains_on_what_is_held_out():
    rng = np.random.default_rng(0)
    data = TrainingData(Source(lambda: np.split(rng.permutation(X), 5)), WANTED, 8)
    trained = {own.tobytes() for _ in range(5) for batch in data.batches() for own in batch}
    held = {own.tobytes() for own in np.concatenate(data.held_out)}
    assert (len(trained), len(held), trained & held) == (46, 4, set())


def test_a_source_that_gives_its_batches_only_once():
    batches = iter(BATCHES)
    with pytest.raises(ValueError, match="gone through again"):
        list(TrainingData(Source(lambda: batches), WANTED, 8).batches())
