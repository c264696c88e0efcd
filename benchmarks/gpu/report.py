"""A run's results as text and as JSON. Needs no framework."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from .faults import Fault, faults_in
from .results import Entry, Outcome, Trial, fastest, kernel_of, summaries

FORMAT_VERSION = 3

_ROW = "{:<11} {:<8} {:<7} {:>8} {:>5} {:>6}  {:<8} {:>8} {:>6}  {}"
HEADER = _ROW.format("layer", "dtype", "pass", "ours, us", "bytes", "matrix", "peer", "us", "ratio", "kernels")


def row(outcome: Outcome) -> str:
    seconds, peer = outcome.best_peer or (None, "-")
    ours = (
        _microseconds(outcome.ours.seconds),
        _show(outcome.bandwidth_share, ".0%"),
        _show(outcome.matrix_share, ".0%"),
    )
    theirs = peer, _microseconds(seconds), _show(outcome.ratio, ".2f")
    return _ROW.format(
        outcome.layer, outcome.dtype, outcome.pass_name, *ours, *theirs, " ".join(map(kernel_of, outcome.choices))
    )


def trial_row(trial: Trial) -> str:
    best = fastest(trial.kernels)
    times = ", ".join(f"{name} {_microseconds(entry.seconds)}" for name, entry in trial.kernels.items())
    return f"  {trial.result}: chose {trial.chosen}, fastest {best[1] if best else '-'}; us: {times}"


@dataclass
class Report:
    setting: dict[str, Any]
    layer_count: int
    outcomes: list[Outcome] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)
    cases: dict[str, Entry] = field(default_factory=dict)  # those that did not run

    def faults(self) -> list[Fault]:
        """Ours alone, with the candidates that the tuner dropped. A peer that fails is listed as skipped."""
        dropped = [fault for own in self.outcomes for fault in faults_in(f"{own.layer} {own.dtype}", own.trials)]
        return dropped + [Fault(name, ran, entry.failure) for name, ran, entry in self._own_entries() if entry.failure]

    def failures(self) -> list[str]:
        return [f"{own.layer}: {_brief(own.fault)}" for own in self.faults()]

    def skipped(self) -> list[str]:
        peers = [
            (f"{outcome.layer} {outcome.dtype} {outcome.pass_name}, peer {name}", entry.skipped or entry.failure)
            for outcome in self.outcomes
            for name, entry in outcome.peers.items()
        ]
        names_by_reason: dict[str, list[str]] = {}
        for name, reason in [*((name, entry.skipped) for name, _, entry in self._own_entries()), *peers]:
            if reason:
                names_by_reason.setdefault(_brief(reason), []).append(name)
        return [f"{reason}: {_some(names)}" for reason, names in names_by_reason.items()]

    def summary_lines(self) -> list[str]:
        return [
            f"{own.dtype} {own.pass_name}: geometric mean of the ratios {_show(own.mean_ratio, '.2f')}, "
            f"lowest {_show(own.lowest_ratio, '.2f')} ({own.worst_layer or '-'}); "
            f"lowest bandwidth share with blocks up to 8x8 {_show(own.lowest_narrow_bandwidth_share, '.0%')}"
            + ("" if own.is_complete else "; not everything was timed")
            for own in summaries(self.outcomes, self.layer_count)
        ]

    def document(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "setting": self.setting,
            "results": [asdict(outcome) | {"ratio": outcome.ratio} for outcome in self.outcomes],
            "forced_kernels": [asdict(trial) for trial in self.trials],
            "summaries": [asdict(summary) for summary in summaries(self.outcomes, self.layer_count)],
            "skipped": self.skipped(),
            "faults": [fault._asdict() for fault in self.faults()],
        }

    def _own_entries(self) -> Iterator[tuple[str, str, Entry]]:
        """With the name of each, and what ran it."""
        yield from ((name, "", entry) for name, entry in self.cases.items())
        for outcome in self.outcomes:
            yield f"{outcome.layer} {outcome.dtype} {outcome.pass_name}", " | ".join(outcome.choices), outcome.ours
        for trial in self.trials:
            for kernel, entry in trial.kernels.items():
                yield f"{trial.layer} {trial.dtype} {trial.result} on {kernel}", kernel, entry


def _show(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _microseconds(seconds: float | None) -> str:
    return _show(seconds and seconds * 1e6, ".1f")


def _brief(text: str) -> str:
    return " ".join(text.split())[:200]


def _some(names: list[str]) -> str:
    return "; ".join(names[:6]) + (f"; and {len(names) - 6} more" if len(names) > 6 else "")
