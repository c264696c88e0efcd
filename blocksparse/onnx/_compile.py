"""`compile`: read the model, run the graph's passes, write our operators, and report."""

from collections.abc import Iterable
from typing import Any, Literal, overload

import onnx
import onnx_ir as ir

from ..graph import choose_regions, find_any_zeros, match_chains, merge_affines, order_channels
from ..pruning import LayerReport
from . import int8
from ._files import Model, fill_sparse_initializers, is_compiled, load
from ._layers import name_of
from ._layouts import join_across_transposes
from ._operators import DOMAIN
from ._reader import Reader, layers_of
from ._report import CompileReport, report_of, report_of_compiled, rows_of
from ._values import fold_constants
from ._writer import write

Names = str | Iterable[str] | None


@overload
def compile(
    model: Model, *, exclude: Names = ..., force: bool = ..., verbose: bool = ..., return_report: Literal[False] = ...
) -> onnx.ModelProto: ...
@overload
def compile(
    model: Model, *, exclude: Names = ..., force: bool = ..., verbose: bool = ..., return_report: Literal[True]
) -> tuple[onnx.ModelProto, CompileReport]: ...
def compile(
    model: Model, *, exclude: Names = None, force: bool = False, verbose: bool = True, return_report: bool = False
) -> Any:
    """A new model with the same results, in which layers run on our kernels wherever that saves time.

    Args:
        model: The path of an ONNX file, or a `ModelProto`, which is left as it is.
        exclude: The names of layers to leave to the runtime, as the report gives them.
        force: Converts every layer that can be, whatever the estimate of time says.
        verbose: Prints the report.
        return_report: Returns `(model, report)`.
    """
    proto = load(model)
    if is_compiled(proto):
        report = report_of_compiled(ir.from_proto(proto))
    else:
        working = _working_copy(proto)
        report = _convert(working, [exclude] if isinstance(exclude, str) else list(exclude or ()), force)
        if any(node.domain == DOMAIN for node in working.graph):
            proto = _with_interface_of(proto, ir.to_proto(working))
        else:
            proto = load(model)
    if verbose:
        print(report)
    return (proto, report) if return_report else proto


def _working_copy(proto: onnx.ModelProto) -> ir.Model:
    """With its nodes in order and its constants folded. It shares the weights of `proto`, and may rename them."""
    fill_sparse_initializers(proto)
    try:
        model = ir.from_proto(proto)
        model.graph.sort()
    except (ValueError, RuntimeError) as problem:
        raise ValueError(f"the model is not valid ONNX: {problem.__cause__ or problem}") from problem
    fold_constants(model)
    return model


def _convert(model: ir.Model, exclude: list[str], force: bool) -> CompileReport:
    if unknown := set(exclude) - {name_of(node) for node, _ in layers_of(model)}:
        raise ValueError(f"exclude must name layers as the report does, got {sorted(unknown, key=str)}")
    join_across_transposes(model)
    reader = Reader(model, exclude)
    layers, rows = reader.layers, int8.convert(reader, force)
    if any(row.skipped is None for row in rows.values()):
        reader = Reader(model, exclude)
    rows = _convert_floats(reader, force) | rows
    return report_of(model, [rows[node] for node in layers])


def _convert_floats(reader: Reader, force: bool) -> dict[ir.Node, LayerReport]:
    graph = match_chains(find_any_zeros(merge_affines(reader.graph)))
    regions = choose_regions(graph, reader.shapes.typical_size, force)
    regions = regions._replace(graph=order_channels(regions.graph))
    rows = rows_of(reader, regions.graph)
    if any(row.skipped is None for row in rows.values()):
        write(reader, regions)
    return rows


def _with_interface_of(original: onnx.ModelProto, compiled: onnx.ModelProto) -> onnx.ModelProto:
    """Inference may have added to what the inputs and outputs declare."""
    for field in ("input", "output"):
        compiled.graph.ClearField(field)
        getattr(compiled.graph, field).extend(getattr(original.graph, field))
    return compiled
