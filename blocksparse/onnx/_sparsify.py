"""`sparsify` for ONNX models."""

import tempfile
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from .. import _sparsify
from .._settings import Settings
from ..graph import Convolution, Graph, Kernel
from ..pruning import LayerReport, Measurements, Report
from ..pruning._channels import Channels, moved_kernel
from ..pruning._measurements import hold_out, measure
from ..pruning._network import Network
from ..pruning._outputs import Outputs
from ..pruning._rounding import RoundedKernel, place_roundings, round_to_nearest
from ..pruning._samples import Array
from ..pruning._structures import floats_in
from ..pruning._tiles import held_pairs
from ._comparison import _session
from ._compile import Names, _with_interface_of, _working_copy, compile
from ._feeds import Inputs
from ._files import Model, is_compiled, load, save
from ._folding import read_folded
from ._layers import name_of
from ._network import OnnxNetwork
from ._reader import Reader, layers_of
from ._standard import write_standard

_INT8_OPSET = 13  # the first with a scale for each output
_LEAST_GAIN = 1.1  # over dense int8, for pruning to be worth its loss
_RUINOUS_CHANGE = 1.0  # as large as the outputs themselves
_INT8_GAIN = 1.8  # about what dense int8 gains over float32


def sparsify(
    model: Model,
    density: float | Mapping[str, float] | None = None,
    *,
    calibration: Any = None,
    int8: bool = False,
    max_change: float | None = None,
    block: Any = None,
    scope: str | None = None,
    exclude: Names = None,
    regroup: bool = True,
    verbose: bool = True,
    return_report: bool = False,
) -> Any:
    """A new model of standard operators, with blocks of zeros in its weights. `compile` then makes it fast.

    The other arguments are those of `blocksparse.sparsify`, and layers go by the names that the report gives them.

    Args:
        model: The path of an ONNX file, or a `ModelProto`, which is left as it is.
        density: The share of the layers' operations to keep, or a dict of shares by layer name.
        calibration: A few hundred unlabelled inputs in the model's own layout: an array or an iterable of batches, or
            dicts of them by input name.
        int8: Also rounds the layers' weights and inputs to 8 bits. It needs `calibration`, but no density.
        max_change: In place of `density`: gives the sparsest model whose `output_change`, on held-out samples, is no
            more than this. It takes several fits.
        exclude: The names of layers to leave as they are.
    """
    settings = Settings(
        density, block, scope, regroup, False, calibration, "auto", verbose, return_report, int8, max_change
    )
    names = [exclude] if isinstance(exclude, str) else list(exclude or ())
    return _sparsify.sparsify(_OnnxModel(model, names, settings))


class _OnnxModel(_sparsify.FrontEnd):
    def __init__(self, model: Model, exclude: list[str], settings: Settings) -> None:
        self.settings, self._original, proto = settings, model, load(model)
        if is_compiled(proto):
            raise ValueError("the model is compiled already: give the one that it was compiled from")
        self._interface = onnx.ModelProto(graph=onnx.GraphProto(input=proto.graph.input, output=proto.graph.output))
        self._model = _working_copy(_with_int8_opset(proto) if settings.int8 else proto)
        self._inputs = Inputs(self._model.graph)
        if unknown := set(exclude) - {name_of(node) for node, _ in layers_of(self._model)}:
            raise ValueError(f"exclude must name layers as the report does, got {sorted(unknown, key=str)}")
        if settings.calibrates:
            self.samples = self._inputs.read(settings.calibration)
            try:
                self._predictor(model)(self.samples[:1])
            except Exception as problem:  # ONNX Runtime's errors have no other base in common
                raise ValueError(
                    f"ONNX Runtime cannot run the model on a sample of calibration: {problem}"
                ) from problem
        self._reader = Reader(self._model)
        self.graph = read_folded(self._reader, exclude)
        self.layers = [own.origin for own in self.graph.convolutions]
        for own in self.graph.convolutions:
            if own.kernel and not np.isfinite(own.kernel.matrix()).all():
                raise ValueError(f"layer {own.name!r} has a NaN or an infinity among its weights: name it in exclude")

    def prepare(self) -> None:
        """Counts the operations on the samples' size, and moves and scales channels to suit int8."""
        settings = self.settings
        if not settings.calibrates:
            return
        channels = Channels(OnnxNetwork(self._model, self.graph, self._inputs), hold_out(self.samples)[0])
        prunes = settings.max_change is not None or settings.density not in (None, 1)
        moves = channels.moves(prunes and settings.regroup and settings.pruning(None).is_for_int8, settings.int8)
        changes = {}
        for own in self.graph.convolutions:
            changes[own] = replace(own, positions=channels.positions(own))
            if any(key in moves for key in own.inputs + own.outputs):
                changes[own] = replace(changes[own], kernel=moved_kernel(own, moves))
            if after := moves.get(own.outputs[0]):
                own.origin.bias = after.of(own.origin.bias)
        self.graph = self.graph.replacing(changes)
        self.graph = place_roundings(self.graph) if settings.int8 else self.graph

    def network(self) -> AbstractContextManager[Network]:
        return nullcontext(OnnxNetwork(self._model, self.graph, self._inputs))

    def finish(self, graph: Graph) -> Graph:
        """The standard operators have no channel map, so the kernels get its zeros."""
        self._finished = graph.replacing({own: _with_zeros(own) for own in graph.convolutions if own.is_replaced})
        return self._finished

    def write(self, graph: Graph) -> onnx.ModelProto:
        for own in (own for own in graph.convolutions if "error" not in own.figures):
            own.origin.offsets = 0  # those of an earlier fit
        return _with_interface_of(self._interface, ir.to_proto(write_standard(self._model, graph)))

    def measure(self, sparse: onnx.ModelProto, samples: Array) -> Measurements:
        """Of the compiled model, which is what will run."""
        after, dense_int8 = self._predictor(compile(sparse, verbose=False)), None
        dense = {own.origin: own.kernel for own in self.graph.convolutions if own.kernel}
        pruned = [
            own for own in self._finished.convolutions if own.is_replaced and isinstance(own.kernel, RoundedKernel)
        ]
        if pruned:
            whole = {own: replace(own, kernel=round_to_nearest(dense[own.origin])) for own in pruned}
            dense_int8 = self._predictor(compile(self.write(self._finished.replacing(whole)), verbose=False))
        return measure(self._predictor(self._original), after, samples, batch_size=1, dense_int8=dense_int8)

    def report(self, graph: Graph, measured: Measurements | None) -> Report:
        report = super().report(graph, measured)
        rows = {own.node: row for own, row in zip(self.layers, report.layers, strict=True)}
        rows |= {node: LayerReport(name_of(node), 1, 1, None, None, why) for node, why in self._reader.reasons.items()}
        notes = _verdicts(report, self.settings)
        return replace(report, layers=tuple(map(rows.__getitem__, self._reader.layers)), notes=tuple(notes))

    def notes(self, graph: Graph) -> list[str]:
        return []

    def _predictor(self, model: Model) -> Callable[[Array], Outputs]:
        with tempfile.TemporaryDirectory() as folder:  # past 2 GB, a model reaches the runtime only as files
            if isinstance(model, onnx.ModelProto):
                save(model, model := Path(folder, "model.onnx"))
            session = _session(model, None)
        return lambda batch: floats_in(session.run(None, self._inputs.feeds(batch)))


def _with_int8_opset(proto: onnx.ModelProto) -> onnx.ModelProto:
    opset = next((own.version for own in proto.opset_import if own.domain in ("", "ai.onnx")), _INT8_OPSET)
    try:
        return onnx.version_converter.convert_version(proto, _INT8_OPSET) if opset < _INT8_OPSET else proto
    except (RuntimeError, ValueError, onnx.version_converter.ConvertError) as problem:
        remedy = f"export it with opset {_INT8_OPSET} or later"
        raise ValueError(
            f"int8 needs a newer opset than {opset}, and the model cannot be converted: {remedy}"
        ) from problem


def _with_zeros(own: Convolution) -> Convolution:
    kernel = own.kernel
    if kernel is None or "error" in own.figures or own.channel_map.pair_count == kernel.own_map().pair_count:
        return own
    weights = kernel.matrix().reshape(kernel.taps, -1, kernel.channels[1])
    is_kept = kernel.within_groups(held_pairs(own.channel_map))
    return replace(own, kernel=Kernel(weights * is_kept, kernel.groups, kernel.name))


def _verdicts(report: Report, settings: Settings) -> list[str]:
    """What a user should know before relying on the model."""
    notes, measured = [], report.measured
    if isinstance(settings.density, float) and report.flops_before and settings.scope == "model":
        share = (report.flops_after or 0) / report.flops_before
        if share > settings.density + 0.02:
            notes.append(f"{share:.0%} of the operations remain, more than was asked for: see the layers' notes.")
    if measured is None:
        return notes
    if measured.output_change > _RUINOUS_CHANGE:
        notes.append("The outputs changed so much that the model is probably ruined. Prune less, or give more samples.")
    speedup = measured.seconds_before / measured.seconds_after
    if not any(own.int8 or (own.density < 1 and not own.skipped) for own in report.layers):
        notes.append("No layer was pruned or rounded: see the layers' notes.")
    elif speedup < 1:
        notes.append("On this machine the model is no faster than the original.")
    if measured.seconds_dense_int8 and measured.seconds_dense_int8 < _LEAST_GAIN * measured.seconds_after:
        notes.append("Dense int8 would serve as well: it is about as fast, and loses less. Leave the density out.")
    elif not settings.int8 and speedup < _INT8_GAIN:
        notes.append("Dense int8 would probably be as fast, and lose less. Try int8 with no density.")
    return notes
