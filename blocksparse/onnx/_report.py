"""What `compile` did to each layer."""

from dataclasses import dataclass, replace

import onnx_ir as ir

from ..graph import Convolution, Graph
from ..pruning import LayerReport, Report
from ._layers import name_of
from ._operators import DOMAIN, read_conv
from ._reader import Reader
from ._values import operator
from .int8._operators import CONVOLUTIONS, read_blocks


@dataclass(frozen=True)
class CompileReport(Report):
    """A layer whose `skipped` is None runs on our kernels. `print` shows a table."""

    @property
    def converted(self) -> int:
        """How many layers run on our kernels."""
        return sum(layer.skipped is None for layer in self.layers)


def rows_of(reader: Reader, graph: Graph) -> dict[ir.Node, LayerReport]:
    """`graph` is the reader's after the passes."""
    before, after = ({own.origin.node: own for own in one.convolutions} for one in (reader.graph, graph))
    return {
        node: _row(before[node], after[node]) if node in after else _bare_row(node, 1, reader.reasons[node])
        for node in reader.layers
    }


def report_of(model: ir.Model, rows: list[LayerReport]) -> CompileReport:
    notes = [f"{sum(row.skipped is None for row in rows)} of {len(rows)} layers run on blocksparse's kernels."]
    others = {f"{node.domain}.{node.op_type}" for node in model.graph if not operator(node)}
    if unknown := sorted(own for own in others if not own.startswith(f"{DOMAIN}.")):
        notes.append(f"Operators that are not standard are left alone: {', '.join(unknown)}.")
    return CompileReport(tuple(rows), notes=tuple(notes))


def report_of_compiled(model: ir.Model) -> CompileReport:
    layers = (node for node in model.graph if node.domain == DOMAIN and node.op_type in ("Conv", *CONVOLUTIONS))
    maps = {node: read_conv(node).channel_map if node.op_type == "Conv" else read_blocks(node) for node in layers}
    rows = tuple(_bare_row(node, own.density, None) for node, own in maps.items())
    return CompileReport(rows, notes=("The model is compiled already, and stays as it is.",))


def _bare_row(node: ir.Node, density: float, skipped: str | None) -> LayerReport:
    return LayerReport(name_of(node), density, 1.0, None, None, skipped)


def _row(before: Convolution, after: Convolution) -> LayerReport:
    row = LayerReport(after.name, after.channel_map.density, 1.0, before.operations, before.operations, after.skipped)
    if not after.is_replaced:
        return row
    folded = tuple(node.name for node in after.taken.values())
    is_regrouped = after.output_order is not None
    return replace(row, flops_after=after.operations, regrouped=is_regrouped, folded=folded, fused=tuple(after.taken))
