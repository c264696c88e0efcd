"""What `sparsify` did to each layer."""

import io
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from .._extras import naming_extras
from ..graph import Graph
from ._measurements import Measurements
from ._rounding import RoundedKernel


@dataclass(frozen=True)
class LayerReport:
    """One convolution. Operations are for one sample's forward pass, and None where the image's size is unknown."""

    name: str
    density: float  # afterwards, as a share of the dense kernel
    norm_kept: float  # the kernel's Euclidean norm afterwards, over that before
    flops_before: int | None
    flops_after: int | None
    skipped: str | None = None  # why the layer was left alone
    regrouped: bool = False
    folded: tuple[str, ...] = ()  # the layers that it took in
    fused: tuple[str, ...] = ()  # with `fuse`, what those were: "padding", "batch norm", "add" or "activation"
    error: float | None = None  # with `calibration`, what pruning changes of its own outputs, over their size
    # With `calibration`, the layer alone on our CPU kernels, for a batch of 8.
    seconds_before: float | None = None
    seconds_after: float | None = None
    int8: bool = False


@dataclass(frozen=True)
class Report:
    """`print` shows it as a table."""

    layers: tuple[LayerReport, ...]
    measured: Measurements | None = None  # with `calibration`
    notes: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        before: Graph,
        after: Graph,
        origins: Sequence[Any],
        fuses: bool,
        measured: Measurements | None,
        notes: Sequence[str],
    ) -> "Report":
        """With a row for the convolution of each origin."""
        old, new = ({own.origin: own for own in graph.convolutions} for graph in (before, after))
        rows = [
            LayerReport(
                name=own.name,
                flops_before=old[own.origin].operations,
                flops_after=own.operations,
                skipped=own.skipped or None,
                regrouped=own.is_regrouped,
                int8=isinstance(own.kernel, RoundedKernel),
                folded=tuple(node.name for node in own.taken.values()),
                fused=tuple(own.taken) if fuses else (),
                **{"density": own.channel_map.density, "norm_kept": 1.0, **own.figures},
            )
            for own in map(new.__getitem__, origins)
        ]
        return cls(tuple(rows), measured, tuple(notes))

    @property
    def flops_before(self) -> int | None:
        return _total([layer.flops_before for layer in self.layers])

    @property
    def flops_after(self) -> int | None:
        return _total([layer.flops_after for layer in self.layers])

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Saves a picture of each layer's density, error and time, or without calibration its operations."""
        with naming_extras():
            from matplotlib.figure import Figure

        figure = Figure(figsize=(11, 1.2 + 0.18 * len(self.layers)), layout="constrained")
        density, error, costs = figure.subplots(1, 3, sharey=True)
        places = range(len(self.layers))
        density.barh(places, [layer.density for layer in self.layers])
        density.set(title="Density", xlim=(0, 1), ylim=(len(places) - 0.5, -0.5))
        density.set_yticks(places, [printable(layer.name) for layer in self.layers], fontsize=7, parse_math=False)
        lost = [math.sqrt(max(1 - layer.norm_kept**2, 0)) for layer in self.layers]
        error.barh(places, [layer.error or 0 for layer in self.layers] if self.measured else lost)
        error.set_title("Error of its outputs" if self.measured else "Norm of its weights that is lost")
        is_timed = any(layer.seconds_before for layer in self.layers)
        name, scale, title = ("seconds", 1e3, "Milliseconds") if is_timed else ("flops", 1e-6, "MFLOP")
        for when, color, height in (("before", "0.8", 0.8), ("after", "C0", 0.5)):
            costs.barh(
                places,
                [(getattr(own, f"{name}_{when}") or 0) * scale for own in self.layers],
                label=when,
                color=color,
                height=height,
            )
        costs.set_title(title)
        costs.legend()
        figure.savefig(path)

    def __str__(self) -> str:
        numbers = (Column(header, justify="right") for header in ("Density", "Norm kept", "MFLOP before", "after"))
        table = Table("Layer", *numbers, "Notes", box=box.ASCII, show_edge=False, pad_edge=False)
        for layer in self.layers:
            flops = map(_millions, (layer.flops_before, layer.flops_after))
            name = Text(printable(layer.name))
            table.add_row(name, f"{layer.density:.1%}", f"{layer.norm_kept:.1%}", *flops, _notes(layer))
        table.add_section()
        table.add_row("All convolutions", "", "", _millions(self.flops_before), _millions(self.flops_after))
        text = io.StringIO()
        Console(file=text, width=1000, color_system=None, force_jupyter=False).print(table)
        text.writelines(f"{printable(note)}\n" for note in self.notes)
        if self.measured:
            text.write(f"{self.measured}\n")
        elif any(layer.norm_kept < 1 - 1e-6 for layer in self.layers):
            text.write(
                "The model has lost weights, and its results are probably ruined. Give calibration, or train it."
            )
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def printable(text: str) -> str:
    """With escapes for control characters, which a terminal would obey."""
    return "".join(own if own.isprintable() else own.encode("unicode_escape").decode() for own in text)


def _notes(layer: LayerReport) -> Text:
    notes = {
        "int8": layer.int8,
        f"{'not pruned' if layer.int8 else 'skipped'}: {printable(layer.skipped or '')}": layer.skipped,
        "regrouped": layer.regrouped,
        f"error {layer.error or 0:.0%}": layer.error and layer.density < 1,
        "batch norm folded": layer.folded and not layer.fused,
        f"fused: {' + '.join(layer.fused)}": layer.fused,
    }
    return Text(", ".join(note for note, applies in notes.items() if applies))


def _total(counts: list[int | None]) -> int | None:
    return None if None in counts else sum(count or 0 for count in counts)


def _millions(count: int | None) -> str:
    return "?" if count is None else f"{count / 1e6:,.1f}"
