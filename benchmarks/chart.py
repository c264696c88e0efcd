"""Results as a picture, one panel for each pass."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from .contest import Outcome


def save(outcomes: Sequence[Outcome], path: Path, title: str, against_density: bool) -> None:
    passes = list(dict.fromkeys(outcome.pass_name for outcome in outcomes))
    figure = Figure(figsize=(1 + 5 * len(passes), 4.8), layout="constrained")
    figure.suptitle(title, fontsize="medium")
    draw = _density if against_density else _bars
    for pass_name, axes in zip(passes, figure.subplots(1, len(passes), squeeze=False)[0], strict=True):
        draw(axes, [outcome for outcome in outcomes if outcome.pass_name == pass_name])
        axes.set_title(pass_name)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)


def _bars(axes: Any, outcomes: list[Outcome]) -> None:
    names = [outcome.problem.layer.name for outcome in outcomes]
    ratios = [outcome.ratio for outcome in outcomes if outcome.ratio]
    if len(ratios) == len(outcomes):
        bars = axes.barh(names, ratios, color=["tab:blue" if ratio >= 1 else "tab:red" for ratio in ratios])
        axes.bar_label(bars, fmt="%.2f×", padding=3)
        axes.axvline(1, color="black", linewidth=1)
        axes.set_xlabel("speed against the best peer")
    else:
        axes.bar_label(axes.barh(names, [outcome.gflops for outcome in outcomes]), fmt="%.0f", padding=3)
        axes.set_xlabel("useful GFLOP/s")
    axes.invert_yaxis()


def _density(axes: Any, outcomes: list[Outcome]) -> None:
    lines: dict[int, list[tuple[float, float]]] = {}
    for outcome in outcomes:
        channel_map = outcome.problem.layer.channel_map
        point = 100 * channel_map.density, 1e3 * outcome.ours.seconds
        lines.setdefault(int(channel_map.input_counts[0]), []).append(point)
    for block, points in lines.items():
        axes.plot(*zip(*sorted(points), strict=True), marker="o", label=f"blocks of {block}×{block}")
    # The dense peers do the same work at every point.
    if dense := [outcome.best_peer.seconds for outcome in outcomes if outcome.best_peer]:
        axes.axhline(1e3 * statistics.median(dense), color="black", linestyle="--", label="best dense convolution")
    axes.set(xlabel="density, %", ylabel="time, ms", xlim=(0, 102), ylim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend()
