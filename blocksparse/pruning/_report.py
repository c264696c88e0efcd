"""What `sparsify` did to each layer."""

import io
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text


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

    @property
    def has_batch_norm(self) -> bool:
        return "batch norm" in self.fused if self.fused else bool(self.folded)


@dataclass(frozen=True)
class Report:
    """`print` shows it as a table."""

    layers: tuple[LayerReport, ...]

    @property
    def flops_before(self) -> int | None:
        return _total([layer.flops_before for layer in self.layers])

    @property
    def flops_after(self) -> int | None:
        return _total([layer.flops_after for layer in self.layers])

    def __str__(self) -> str:
        numbers = (Column(header, justify="right") for header in ("Density", "Norm kept", "MFLOP before", "after"))
        table = Table("Layer", *numbers, "Notes", box=box.ASCII, show_edge=False, pad_edge=False)
        for layer in self.layers:
            flops = map(_millions, (layer.flops_before, layer.flops_after))
            table.add_row(Text(layer.name), f"{layer.density:.1%}", f"{layer.norm_kept:.1%}", *flops, _notes(layer))
        table.add_section()
        table.add_row("All convolutions", "", "", _millions(self.flops_before), _millions(self.flops_after))
        text = io.StringIO()
        Console(file=text, width=1000, color_system=None, force_jupyter=False).print(table)
        if any(layer.has_batch_norm for layer in self.layers):
            text.write("Folded batch norms are not in model.layers. To freeze them, call freeze_batch_norms(model).")
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _notes(layer: LayerReport) -> Text:
    notes = {
        f"skipped: {layer.skipped}": layer.skipped,
        "regrouped": layer.regrouped,
        "batch norm folded": layer.folded and not layer.fused,
        f"fused: {' + '.join(layer.fused)}": layer.fused,
    }
    return Text(", ".join(note for note, applies in notes.items() if applies))


def _total(counts: list[int | None]) -> int | None:
    return None if None in counts else sum(count or 0 for count in counts)


def _millions(count: int | None) -> str:
    return "?" if count is None else f"{count / 1e6:,.1f}"
