"""Wall-clock times of calls in this process. Needs no framework."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def medians(calls: Sequence[Callable[[], Any]], rounds: int, turn: int = 1) -> list[float]:
    """The calls take turns, of `turn` repeats each, so that the machine's slow spells spread over all."""
    turns = [[statistics.median(timed(call)[0] for _ in range(turn)) for call in calls] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*turns, strict=True)]
