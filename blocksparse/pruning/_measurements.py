"""What pruning did to a model's outputs and to its time, measured on samples that played no part in it."""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from ._outputs import Outputs, change_of, comparable, counted, paired
from ._samples import Array, in_batches
from ._structures import Path

_TIMED_ROUNDS = 5


@dataclass(frozen=True)
class Measurements:
    """`output_change` is the root mean square of the change, over the standard deviation of the outputs.

    `agreement` is the share of the samples whose largest output stays the same one. Times are for one batch.
    """

    samples: int
    output_change: float
    agreement: float
    batch: int
    seconds_before: float
    seconds_after: float

    def __str__(self) -> str:
        return (
            f"On {self.samples} held-out samples the outputs moved by {self.output_change:.1%} of their spread, and "
            f"{self.agreement:.0%} kept their largest.\nA batch of {self.batch} took "
            f"{self.seconds_before * 1e3:.1f} ms before, and {self.seconds_after * 1e3:.1f} ms after."
        )


def hold_out(samples: Array) -> tuple[Array, Array]:
    """Every eighth, since samples often come sorted."""
    is_held = np.arange(len(samples)) % 8 == 7
    return samples[~is_held], samples[is_held]


def compared_outputs(predict: Callable[[Array], Outputs], batch: Array) -> list[Path]:
    batch = batch if len(batch) > 1 else np.concatenate([batch, batch])
    return comparable(predict(batch[:1]), predict(batch), len(batch))


def measure(
    before: Callable[[Array], Outputs],
    after: Callable[[Array], Outputs],
    samples: Array,
    around: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> Measurements:
    """Each function gives a model's outputs for a batch. `around` encloses each call, and is not timed."""

    def run(predict: Callable[[Array], Outputs], batch: Array) -> tuple[Outputs, float]:
        with around():
            start = time.perf_counter()
            return predict(batch), time.perf_counter() - start

    batches, changes, values, agreeing = in_batches(samples), list[Array](), list[Array](), 0
    paths = compared_outputs(lambda batch: run(before, batch)[0], batches[0])
    for batch in batches:
        pairs = list(paired(run(after, batch)[0], run(before, batch)[0], paths))
        for new, old in pairs:
            change, counts = change_of(new.astype(np.float64), old.astype(np.float64))
            changes.append(change[counts])
            values.append(old[counts])
        if pairs := [pair for pair in pairs if pair[0].size and pair[0].size % len(batch) == 0]:
            new, old = (_largest_of(outputs, len(batch)) for outputs in zip(*pairs, strict=True))
            agreeing += int((new == old).sum())
    rounds = [[run(predict, batches[0])[1] for predict in (before, after)] for _ in range(_TIMED_ROUNDS)]
    moved = np.sqrt(np.square(np.concatenate(changes)).mean()) / (np.concatenate(values).std(dtype=np.float64) or 1)
    seconds = map(statistics.median, zip(*rounds, strict=True))
    return Measurements(len(samples), float(moved), agreeing / len(samples), len(batches[0]), *seconds)


def _largest_of(outputs: Sequence[Array], batch: int) -> Array:
    """For each sample, the place of its largest value."""
    rows = []
    for own in outputs:
        by_sample = own if len(own) % batch == 0 or batch not in own.shape else own.swapaxes(0, own.shape.index(batch))
        rows.append(np.where(counted(by_sample), by_sample, -np.inf).reshape(batch, -1))
    return np.asarray(np.hstack(rows).argmax(axis=1))
