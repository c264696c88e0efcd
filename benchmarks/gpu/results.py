"""What was measured, and its summary over the layers. Needs no framework."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from blocksparse.core import CudaTrial


@dataclass
class Entry:
    """One contender's time for a call, or why there is none."""

    seconds: float | None = None
    relative_error: float | None = None
    failure: str = ""
    skipped: str = ""


@dataclass
class Outcome:
    """One pass of one layer. The shares are of the measured ceilings, for the least bytes and the useful operations."""

    layer: str
    dtype: str
    pass_name: str
    ours: Entry
    peers: dict[str, Entry] = field(default_factory=dict)
    choices: list[str] = field(default_factory=list)
    is_narrow: bool = False
    bandwidth_share: float | None = None
    matrix_share: float | None = None
    trials: list[CudaTrial] = field(default_factory=list)

    @property
    def best_peer(self) -> tuple[float, str] | None:
        return fastest(self.peers)

    @property
    def ratio(self) -> float | None:
        return self.best_peer[0] / self.ours.seconds if self.best_peer and self.ours.seconds else None


@dataclass
class Trial:
    """One result of one layer, on each forced kernel."""

    layer: str
    dtype: str
    result: str
    chosen: str
    kernels: dict[str, Entry] = field(default_factory=dict)


@dataclass
class Summary:
    """One pass over all layers. A ratio is the best peer's time over ours, and a figure is None if nothing gave one."""

    dtype: str
    pass_name: str
    mean_ratio: float | None  # geometric
    lowest_ratio: float | None
    worst_layer: str | None
    lowest_narrow_bandwidth_share: float | None  # among the layers with blocks of up to 8x8
    is_complete: bool  # whether every layer and every peer was timed


def kernel_of(choice: str) -> str:
    """A choice starts as in "fprop on mma8: "."""
    return choice.split()[2].rstrip(":")


def fastest(entries: dict[str, Entry]) -> tuple[float, str] | None:
    return min(((entry.seconds, name) for name, entry in entries.items() if entry.seconds), default=None)


def summaries(outcomes: Sequence[Outcome], layer_count: int) -> Iterator[Summary]:
    for dtype, pass_name in dict.fromkeys((outcome.dtype, outcome.pass_name) for outcome in outcomes):
        own = [outcome for outcome in outcomes if (outcome.dtype, outcome.pass_name) == (dtype, pass_name)]
        ratios = [(outcome.ratio, outcome.layer) for outcome in own if outcome.ratio]
        shares = [outcome.bandwidth_share for outcome in own if outcome.is_narrow and outcome.bandwidth_share]
        entries = [entry for outcome in own for entry in (outcome.ours, *outcome.peers.values())]
        is_complete = len(own) == layer_count and all(entry.seconds for entry in entries)
        mean = statistics.geometric_mean(ratio for ratio, _ in ratios) if ratios else None
        lowest, worst_layer = min(ratios) if ratios else (None, None)
        yield Summary(dtype, pass_name, mean, lowest, worst_layer, min(shares, default=None), is_complete)
