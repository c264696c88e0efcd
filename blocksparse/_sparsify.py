"""`sparsify` for every framework: read the model, choose blocks, run the passes, write a copy, and report."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from rich.console import Console
from rich.progress import Progress

from ._settings import Settings
from .core import _layer_times
from .graph import Graph, find_zeros, match_chains, order_channels
from .pruning import Measurements, Report
from .pruning._blocks import calibrate_blocks, choose_blocks
from .pruning._measurements import hold_out
from .pruning._network import Network
from .pruning._samples import Array


class FrontEnd(ABC):
    """One model that has been read. The user's own is left as it is.

    Attributes:
        settings: With the layers' names as the graph has them.
        layers: The origins of the graph's convolutions, in the order in which the report lists them.
        samples: Those of `settings.calibration`, as the model takes them.
    """

    settings: Settings
    graph: Graph
    layers: Sequence[Any]
    samples: Array

    @abstractmethod
    def network(self) -> AbstractContextManager[Network]:
        """Runs the graph's nodes, for calibration."""

    @abstractmethod
    def write(self, graph: Graph) -> Any:
        """The model, with block-sparse layers for the convolutions that are replaced."""

    @abstractmethod
    def measure(self, sparse: Any, samples: Array) -> Measurements:
        """Of what `write` gave, against the user's model."""

    @abstractmethod
    def notes(self, graph: Graph) -> list[str]:
        """What the report should say besides its rows."""


def sparsify(model: FrontEnd) -> Any:
    settings, graph = model.settings, model.graph
    with Progress(console=Console(stderr=True), disable=not settings.verbose, redirect_stdout=False) as progress:
        task = progress.add_task("Sparsifying", total=(1 + settings.calibrates) * len(graph.convolutions) + 1)
        graph = _prune(model, partial(progress.advance, task))
        graph = match_chains(find_zeros(graph, settings.pruning(None).block), converts=settings.fuse)
        sparse = model.write(graph := order_channels(graph) if settings.fuse else graph)
        measured = model.measure(sparse, hold_out(model.samples)[1]) if settings.calibrates else None
        progress.update(task, total=1, completed=1)
    report = Report.of(model.graph, graph, model.layers, settings.fuse, measured, model.notes(graph))
    if settings.verbose:
        print(report)
    return (sparse, report) if settings.return_report else sparse


def _prune(model: FrontEnd, advance: Callable[[], Any]) -> Graph:
    settings, graph = model.settings, model.graph
    layers = sorted((own for own in graph.convolutions if own.kernel), key=lambda own: model.layers.index(own.origin))
    if isinstance(settings.density, Mapping) and (unknown := settings.density.keys() - {own.name for own in layers}):
        raise ValueError(f"density must name convolutions that can be pruned, got {sorted(unknown, key=str)}")
    shared = None if isinstance(settings.density, Mapping) or settings.scope == "layer" else settings.density
    if settings.calibrates:
        density = shared or {own: settings.density_of(own.name) or 1 for own in layers}
        block = None if settings.block is None else settings.pruning(None).block
        samples, running = hold_out(model.samples)[0], model.network()
        return calibrate_blocks(
            graph, running, layers, samples, density, block, settings.regroup, _layer_times, advance
        )
    for pool in [layers] if shared else [[own] for own in layers]:
        if pool and (share := settings.density_of(pool[0].name)):
            graph = choose_blocks(graph, pool, settings.pruning(share), advance, merges=settings.fuse)
    return graph
