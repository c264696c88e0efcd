"""Checks and times all contenders on one layer."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from . import answer
from .arrangements import arrange
from .problem import PASS_COUNTS, Array, Problem
from .worker import OURS, Worker, WorkerError, settle

_TURN_SECONDS = 0.1
# For one request on a batch of up to 8. It leaves time to trace a graph of many convolutions.
_LIMIT_SECONDS = 30
# A peer is timed no further once its fastest call is this many times the best peer's median: at first, and later.
_HOPELESS = (4, 1.6)
# A step has three times the arithmetic of a forward pass, so it takes at least this many times as long.
_LEAST_STEP_TO_FORWARD = 2


@dataclass
class Entry:
    """One contender in one pass. `note` says why it was not timed, or not in every round."""

    framework: str
    arrangement: str
    error: float | None = None
    samples: list[float] = field(default_factory=list)
    note: str = ""

    @property
    def name(self) -> str:
        return f"{self.framework} {self.arrangement}"

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples) if self.samples else math.inf


@dataclass
class Outcome:
    """One pass of one layer."""

    problem: Problem
    pass_name: str
    ours: Entry
    peers: list[Entry]

    @property
    def best_peer(self) -> Entry | None:
        return min((peer for peer in self.peers if peer.samples), key=lambda peer: peer.seconds, default=None)

    @property
    def ratio(self) -> float | None:
        return self.best_peer.seconds / self.ours.seconds if self.best_peer else None

    @property
    def gflops(self) -> float:
        return self.problem.layer.flops * self.problem.batch * PASS_COUNTS[self.pass_name] / self.ours.seconds / 1e9


def hold(
    problem: Problem,
    workers: Sequence[Worker],
    passes: Sequence[str],
    rounds: int,
    dense_only: bool = False,
    xla: bool = False,
) -> list[Outcome]:
    """Times each pass. A peer that fails is noted and left out; if our layer fails, that is raised."""
    expected = answer.solve(problem)
    settle()
    for worker in workers:
        worker.load(problem)
    names = [name for name in arrange(problem) if name.startswith("dense") or not dense_only]
    peers = [Entry(worker.framework, name) for worker in workers if worker.framework != OURS for name in names]
    if xla:
        peers.append(Entry(OURS, "xla"))
    outcomes = []
    for pass_name in passes:
        # The likely winners go first, so that the others can be ruled out without a call.
        earlier = sorted(peers, key=lambda peer: peer.seconds)
        peers = [Entry(peer.framework, peer.arrangement) for peer in earlier]
        outcomes.append(Outcome(problem, pass_name, Entry(OURS, "layer"), peers))
        _Race(outcomes[-1], workers, expected).run(earlier, rounds)
    return outcomes


class _Race:
    def __init__(self, outcome: Outcome, workers: Sequence[Worker], expected: list[Array]) -> None:
        self.outcome, self.workers = outcome, {worker.framework: worker for worker in workers}
        self.expected = expected if outcome.pass_name == "step" else expected[:1]

    def run(self, forward: list[Entry], rounds: int) -> None:
        """`forward` holds each peer's forward pass, if that has been run."""
        ours, peers = self.outcome.ours, self.outcome.peers
        for peer, known in zip(peers, forward, strict=True):
            if known.note and not known.samples:
                peer.note = known.note
            elif known.note and _LEAST_STEP_TO_FORWARD * min(known.samples) > self._best():
                peer.note = "skipped: too slow in the forward pass"
            else:
                self._turn(peer)
        self._turn(ours)

        # Short turns in rotation spread the machine's slow spells over everyone.
        for finished in range(1, rounds):
            for peer in peers:
                if not peer.note and min(peer.samples) > _HOPELESS[finished > 1] * self._best():
                    peer.note = f"too slow after {finished} of {rounds} rounds"
            for entry in (*peers, ours):
                if not entry.note:
                    self._turn(entry)

    def _best(self) -> float:
        return min(peer.seconds for peer in self.outcome.peers)

    def _turn(self, entry: Entry) -> None:
        worker, problem, is_ours = self.workers[entry.framework], self.outcome.problem, entry is self.outcome.ours
        request = (entry.arrangement, self.outcome.pass_name)
        limit = None if is_ours else _LIMIT_SECONDS * max(1, problem.batch / 8)
        try:
            if entry.error is None:
                entry.error = answer.check(worker.ask("result", *request, limit=limit), self.expected, problem.dtype)
            entry.samples += worker.ask("sample", *request, _TURN_SECONDS, limit=limit)
        except (WorkerError, answer.WrongResultError) as error:
            if is_ours:
                raise
            entry.note = f"failed: {error}"
