"""What was measured, and what that means for the targets. Needs no framework."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from blocksparse.core import CudaTrial

_MEAN_RATIO, _LEAST_RATIO, _NARROW_BANDWIDTH_SHARE = 2.0, 0.95, 0.7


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
class Verdict:
    dtype: str
    pass_name: str
    target: str
    goal: float
    measured: float | None
    verdict: str


def kernel_of(choice: str) -> str:
    """A choice starts as in "fprop on mma8: "."""
    return choice.split()[2].rstrip(":")


def fastest(entries: dict[str, Entry]) -> tuple[float, str] | None:
    return min(((entry.seconds, name) for name, entry in entries.items() if entry.seconds), default=None)


def verdicts(outcomes: Sequence[Outcome], layer_count: int) -> Iterator[Verdict]:
    """A target counts as met only if every layer and every peer that it depends on was timed."""
    for dtype, pass_name in dict.fromkeys((outcome.dtype, outcome.pass_name) for outcome in outcomes):
        own = [outcome for outcome in outcomes if (outcome.dtype, outcome.pass_name) == (dtype, pass_name)]
        ratios = [outcome.ratio for outcome in own if outcome.ratio]
        shares = [outcome.bandwidth_share for outcome in own if outcome.is_narrow and outcome.bandwidth_share]
        has_layers = sum(bool(outcome.ours.seconds) for outcome in own) == layer_count
        has_peers = has_layers and all(peer.seconds for outcome in own for peer in outcome.peers.values())
        mean = statistics.geometric_mean(ratios) if ratios else None
        for target, goal, measured, is_complete in [
            ("geometric mean of the ratios", _MEAN_RATIO, mean, has_peers),
            ("lowest ratio", _LEAST_RATIO, min(ratios, default=None), has_peers),
            ("lowest bandwidth share, blocks to 8x8", _NARROW_BANDWIDTH_SHARE, min(shares, default=None), has_layers),
        ]:
            if measured is None:
                word = "not measured"
            else:
                word = ("met" if measured >= goal else "MISSED") + ("" if is_complete else " on what was timed")
            yield Verdict(dtype, pass_name, target, goal, measured, word)
