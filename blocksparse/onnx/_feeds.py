"""Calibration samples for an ONNX model. A sample is what one call takes: a batch of one, or of a fixed size.

Those of a model with one input and a batch of one are a plain array. Any others are records, with a field for each
input.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from ..pruning._calibration import MOST_SAMPLES
from ..pruning._samples import LEAST_SAMPLES, Array, Input, check_variety, fingerprint, read_samples
from ..pruning._structures import is_tensor

_NAME = "calibration"


class Inputs:
    """Those that a call must give."""

    def __init__(self, graph: ir.Graph) -> None:
        self.values = [own for own in graph.inputs if not own.is_initializer()]

    def feeds(self, batch: Array) -> dict[str, Array]:
        """Of a batch of one sample."""
        if batch.dtype.names is None:
            return {self.values[0].name: batch}
        return {own.name: np.array(batch[own.name][0]) for own in self.values}

    def read(self, data: Any) -> Array:
        if not self.values:
            raise ValueError(f"the model has no inputs, so it takes no {_NAME}")
        for own in self.values:
            if not isinstance(own.type, ir.TensorType) or own.dtype == ir.DataType.STRING:
                raise ValueError(f"input {own.name!r} is no tensor of numbers, as {_NAME} needs")
        first, sizes = self.values[0], sizes_of(self.values[0])
        if len(self.values) == 1 and (sizes is None or (len(sizes) > 1 and sizes[0] in (None, 1))):
            if isinstance(data, Mapping) and first.name in data:
                data = data[first.name]
            return _cast(first, read_samples(_NAME, data, Input(sizes and sizes[1:], first.name), MOST_SAMPLES))
        return self._records(data)

    def _records(self, data: Any) -> Array:
        distinct, count = dict[tuple[bytes, ...], tuple[Array, ...]](), 0
        for count, sample in zip(range(1, MOST_SAMPLES + 1), self._samples(data), strict=False):
            sample = tuple(_cast(value, np.array(own)) for value, own in zip(self.values, sample, strict=True))
            for value, own, first in zip(self.values, sample, next(iter(distinct.values()), sample), strict=True):
                if not np.isfinite(own).all():
                    raise ValueError(f"sample {count - 1} of {_NAME} holds a NaN or an infinity: leave it out")
                if own.shape != first.shape:
                    shapes = f"{first.shape} and {own.shape} for {value.name!r}"
                    raise ValueError(f"the samples of {_NAME} must have one shape, got {shapes}: crop or pad them")
            distinct.setdefault(tuple(map(fingerprint, sample)), sample)
        samples = list(distinct.values())
        joined = [np.concatenate([own.ravel() for own in sample]) for sample in samples[:LEAST_SAMPLES]]
        check_variety(f"{_NAME}, where a sample is one call's inputs,", count, joined, "a few hundred")
        fields = [(value.name, own.dtype, own.shape) for value, own in zip(self.values, samples[0], strict=True)]
        return np.array(samples, fields)

    def _samples(self, data: Any) -> Iterator[tuple[Array, ...]]:
        names = [own.name for own in self.values]
        if is_tensor(data) or (isinstance(data, Mapping) and any(is_tensor(data.get(name)) for name in names)):
            data = [data]
        elif isinstance(data, Mapping):
            data = (dict(zip(data, own, strict=True)) for own in zip(*data.values(), strict=False))
        if not isinstance(data, Iterable) or isinstance(data, str | bytes):
            raise TypeError(f"{_NAME} must be arrays by input name, or an iterable of them, got {type(data).__name__}")
        unused: list[Array] = []  # of a fixed batch that is not full yet
        for batch in data:
            if not isinstance(batch, Mapping) and len(names) == 1:
                batch = {names[0]: batch[0] if isinstance(batch, tuple) else batch}
            if not isinstance(batch, Mapping) or not batch.keys() >= set(names):
                got = list(batch) if isinstance(batch, Mapping) else type(batch).__name__
                raise ValueError(f"the model has the inputs {names}, so {_NAME} must give dicts of those, got {got}")
            arrays = [np.asarray(batch[name]) for name in names]
            if len(names) == 1 and (sizes := sizes_of(self.values[0])) and sizes[0] and arrays[0].ndim == len(sizes):
                joined = np.concatenate([*unused, *arrays]) if unused else arrays[0]
                full, rest = np.split(joined, [len(joined) - len(joined) % sizes[0]])
                arrays, unused = [full], [rest.copy()] * bool(len(rest))
            columns = list(map(_calls, self.values, arrays))
            if len((counts := set(map(len, columns))) - {1}) > 1:
                found = dict(zip(names, map(len, columns), strict=True))
                raise ValueError(f"{_NAME} must give as many samples of each input, or one for all, got {found}")
            for place in range(max(counts) if min(counts) else 0):
                yield tuple(own[place % len(own)] for own in columns)


def sizes_of(value: ir.Value) -> list[int | None] | None:
    """None for a dynamic size, and if even the rank is unknown."""
    return None if value.shape is None else [own if isinstance(own, int) and own > 0 else None for own in value.shape]


def _calls(value: ir.Value, array: Array) -> Array:
    """The input of each call. The array has them along a new first axis, or joined along the batch's."""
    if (sizes := sizes_of(value)) is None:
        return array[:, None]
    calls = array
    if array.ndim == len(sizes) - 1:
        calls = array[None, None]
    elif array.ndim == len(sizes) == 0:
        calls = array[None]
    elif array.ndim == len(sizes) and len(array) % (batch := sizes[0] or 1) == 0:
        calls = array.reshape(len(array) // batch, batch, *array.shape[1:])
    if calls.ndim != len(sizes) + 1 or any(
        own not in (None, size) for own, size in zip(sizes, calls.shape[1:], strict=True)
    ):
        raise ValueError(f"{_NAME} must give {value.name!r} in batches of shape {tuple(sizes)}, got {array.shape}")
    return calls


def _cast(value: ir.Value, array: Array) -> Array:
    """To the input's own type."""
    wanted = value.dtype.numpy()
    takes_floats = value.dtype.is_floating_point()
    if array.dtype.kind not in ("f" if takes_floats else "biu"):
        remedy = "scale and normalise them as in training" if takes_floats else f"give {wanted}"
        raise ValueError(f"input {value.name!r} takes {wanted}, but {_NAME} has {array.dtype} for it: {remedy}")
    if array.dtype == wanted:
        return array
    with np.errstate(over="ignore"):
        cast = array.astype(wanted)
    if not (np.isfinite(cast) == np.isfinite(array) if takes_floats else cast == array).all():
        raise ValueError(f"input {value.name!r} takes {wanted}, but {_NAME} has values for it that do not fit that")
    return cast
