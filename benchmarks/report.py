"""Results as text and as JSON."""

import statistics
from collections.abc import Sequence
from typing import Any

from .contest import Entry, Outcome
from .plans import PlanCost
from .problem import PASS_COUNTS

FORMAT_VERSION = 2

_ROW = "{:<14} {:<8} {:>9} {:>8} {:>5}  {:<25} {:>9} {:>6}"
HEADER = _ROW.format("layer", "pass", "ours, ms", "GFLOP/s", "peak", "best peer", "ms", "ratio")


def row(outcome: Outcome, peak: float) -> str:
    ours = f"{outcome.ours.seconds * 1e3:.2f}", f"{outcome.gflops:.1f}", f"{outcome.gflops / peak:.0%}"
    peer = outcome.best_peer
    theirs = (peer.name, f"{peer.seconds * 1e3:.2f}", f"{outcome.ratio:.2f}x") if peer else ("-", "-", "-")
    return _ROW.format(outcome.problem.layer.name, outcome.pass_name, *ours, *theirs)


def peer_row(peer: Entry) -> str:
    milliseconds = f"{peer.seconds * 1e3:.2f}" if peer.samples else "-"
    return _ROW.format(*[""] * 5, peer.name, milliseconds, "") + _brief(peer.note)


def failures(outcomes: Sequence[Outcome]) -> list[str]:
    """The peers that could not be timed, which the ratios therefore leave out."""
    reasons = {
        f"{outcome.problem.layer.name}: {peer.name} {_brief(peer.note)}": None
        for outcome in outcomes
        for peer in outcome.peers
        if peer.note.startswith("failed")
    }
    return list(reasons)


def means(outcomes: Sequence[Outcome]) -> dict[str, dict[str, float]]:
    """For each pass, geometric means over the layers. There is a ratio only if every layer has a peer."""
    summary = {}
    for pass_name in PASS_COUNTS:
        if own := [outcome for outcome in outcomes if outcome.pass_name == pass_name]:
            summary[pass_name] = {"gflops": statistics.geometric_mean(outcome.gflops for outcome in own)}
            ratios = [outcome.ratio for outcome in own if outcome.ratio]
            if len(ratios) == len(own):
                summary[pass_name] |= {"ratio": statistics.geometric_mean(ratios), "lowest_ratio": min(ratios)}
    return summary


def mean_line(pass_name: str, mean: dict[str, float], peak: float) -> str:
    line = f"Geometric mean, {pass_name}: {mean['gflops']:.1f} GFLOP/s, {mean['gflops'] / peak:.0%} of the peak"
    if "ratio" in mean:
        line += f", {mean['ratio']:.2f}x the best peer (lowest {mean['lowest_ratio']:.2f}x)"
    return line


def plan_line(cost: PlanCost) -> str:
    return f"Plan of {cost.name}: {cost.seconds * 1e3:.1f} ms, {cost.size_bytes / 1e6:.3f} MB"


def document(setting: dict[str, Any], outcomes: Sequence[Outcome], plans: Sequence[PlanCost]) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "setting": setting,
        "results": [
            {
                "layer": outcome.problem.layer.name,
                "pass": outcome.pass_name,
                "density": outcome.problem.layer.channel_map.density,
                "gflops": outcome.gflops,
                "ratio": outcome.ratio,
                "best_peer": outcome.best_peer.name if outcome.best_peer else None,
                "ours": _entry(outcome.ours),
                "peers": {peer.name: _entry(peer) for peer in outcome.peers},
            }
            for outcome in outcomes
        ],
        "geometric_means": means(outcomes),
        "plans": [cost._asdict() for cost in plans],
    }


def _brief(note: str) -> str:
    """One line. TensorFlow puts a stack trace between an error's name and its cause."""
    line = " ".join(note.split())
    return line if len(line) < 300 else f"{line[:40]} ... {line[-250:]}"


def _entry(entry: Entry) -> dict[str, Any]:
    return {
        "median_seconds": entry.seconds if entry.samples else None,
        "fastest_seconds": min(entry.samples, default=None),
        "calls": len(entry.samples),
        "relative_error": entry.error,
        "note": entry.note,
    }
