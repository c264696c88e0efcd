"""What pruning did to a model's outputs and to its time, measured on samples that played no part in it."""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from ._outputs import Outputs, change_of, comparable, counted, paired, parts_of
from ._samples import BATCH, Array, in_batches
from ._structures import Path

_TIMED_ROUNDS = 5


@dataclass(frozen=True)
class Measurements:
    """`output_change` is the root mean square of the change, over the standard deviation of the outputs.

    Of several outputs, or parts of one that have far different scales, it is the largest. `agreement` is the share of
    the samples whose largest output stays the same one. Times are for one batch.
    """

    samples: int
    output_change: float
    agreement: float
    batch: int
    seconds_before: float
    seconds_after: float
    seconds_dense_int8: float | None = None  # of a model that was both pruned and rounded, had it only been rounded

    def __str__(self) -> str:
        return (
            f"On {self.samples} held-out samples the outputs moved by {self.output_change:.1%} of their spread, and "
            f"{self.agreement:.0%} kept their largest.\nA batch of {self.batch} took "
            f"{self.seconds_before * 1e3:.1f} ms before, and {self.seconds_after * 1e3:.1f} ms after."
            + (f" Dense int8 took {self.seconds_dense_int8 * 1e3:.1f} ms." if self.seconds_dense_int8 else "")
        )


def hold_out(samples: Array) -> tuple[Array, Array]:
    """Every eighth, since samples often come sorted."""
    is_held = np.arange(len(samples)) % 8 == 7
    return samples[~is_held], samples[is_held]


def compared_outputs(predict: Callable[[Array], Outputs], batch: Array, takes_batches: bool = True) -> list[Path]:
    batch = np.concatenate([batch, batch]) if len(batch) == 1 and takes_batches else batch
    return comparable(predict(batch[:1]), predict(batch), len(batch))


def measure(
    before: Callable[[Array], Outputs],
    after: Callable[[Array], Outputs],
    samples: Array,
    around: Callable[[], AbstractContextManager[Any]] = nullcontext,
    batch_size: int = BATCH,
    dense_int8: Callable[[Array], Outputs] | None = None,
) -> Measurements:
    """Each function gives a model's outputs for a batch. `around` encloses each call, and is not timed."""

    def run(predict: Callable[[Array], Outputs], batch: Array) -> tuple[Outputs, float]:
        with around():
            start = time.perf_counter()
            return predict(batch), time.perf_counter() - start

    batches, agreeing = in_batches(samples, batch_size), 0
    paths = compared_outputs(lambda batch: run(before, batch)[0], batches[0], batch_size > 1)
    found: dict[Path, list[tuple[Array, Array]]] = {}
    for batch in batches:
        pairs = []
        for path, new, old in paired(run(after, batch)[0], run(before, batch)[0], paths):
            found.setdefault(path, []).append((new, old))
            pairs += [(new, old)] if new.size and new.size % len(batch) == 0 else []
        if pairs:
            new, old = (_largest_of(outputs, len(batch)) for outputs in zip(*pairs, strict=True))
            agreeing += int((new == old).sum())
    timed = [before, after, *filter(None, [dense_int8])]
    rounds = [[run(own, batches[0])[1] for own in timed] for _ in range(_TIMED_ROUNDS * BATCH // batch_size)]
    moved = max(_change(own, part) for own in found.values() for part in parts_of([old for _, old in own]))
    seconds = map(statistics.median, zip(*rounds, strict=True))
    return Measurements(len(samples), moved, agreeing / len(samples), len(batches[0]), *seconds)


def _change(pairs: Sequence[tuple[Array, Array]], part: Array) -> float:
    squares, values = 0.0, []
    for new, old in pairs:
        change, counts = change_of(new.astype(np.float64), old.astype(np.float64))
        squares += np.square(change[counts & part]).sum()
        values.append(old[counts & part])
    joined = np.concatenate(values)
    return float(np.sqrt(squares / joined.size) / (joined.std(dtype=np.float64) or 1)) if joined.size else 0.0


def _largest_of(outputs: Sequence[Array], batch: int) -> Array:
    """For each sample, the place of its largest value."""
    rows = []
    for own in outputs:
        by_sample = own if len(own) % batch == 0 or batch not in own.shape else own.swapaxes(0, own.shape.index(batch))
        rows.append(np.where(counted(by_sample), by_sample, -np.inf).reshape(batch, -1))
    return np.asarray(np.hstack(rows).argmax(axis=1))
