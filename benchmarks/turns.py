"""Times long jobs fairly on a machine whose speed drifts, by letting them take turns."""

import queue
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

Job = Callable[[Callable[[], None]], Any]  # it calls its argument wherever the next job may have a turn


def in_turns(jobs: Sequence[Job]) -> list[float]:
    """Each job's seconds. Each has a thread, but only one runs at a time."""
    seconds, signals = [0.0] * len(jobs), [queue.SimpleQueue[None]() for _ in jobs]
    has_ended = queue.SimpleQueue[bool]()

    def run(number: int) -> None:
        def give_way() -> None:
            has_ended.put(False)
            signals[number].get()

        signals[number].get()
        try:
            jobs[number](give_way)
        finally:
            has_ended.put(True)

    with ThreadPoolExecutor(len(jobs)) as pool:
        waiting, futures = list(range(len(jobs))), [pool.submit(run, number) for number in range(len(jobs))]
        while waiting:
            number, start = waiting.pop(0), time.perf_counter()
            signals[number].put(None)
            if not has_ended.get():
                waiting.append(number)
            seconds[number] += time.perf_counter() - start
    for future in futures:
        future.result()
    return seconds
