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
from .pruning._blocks import CalibratedBlocks, choose_blocks
from .pruning._measurements import hold_out
from .pruning._network import Network
from .pruning._samples import Array
from .pruning._search import sparsest_within

_OVER_MAX_CHANGE = "even the least change was more than max_change"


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

    def prepare(self) -> None:
        """Any long work that `graph` needs before it is pruned."""
        return

    def finish(self, graph: Graph) -> Graph:
        """The passes between pruning and writing. They work on channel maps, which cannot hold int8 blocks."""
        if (pruning := self.settings.pruning(None)).is_for_int8:
            return graph
        graph = match_chains(find_zeros(graph, pruning.block), converts=self.settings.fuse)
        return order_channels(graph) if self.settings.fuse else graph

    def report(self, graph: Graph, measured: Measurements | None) -> Report:
        return Report.of(self.graph, graph, self.layers, self.settings.fuse, measured, self.notes(graph))


def sparsify(model: FrontEnd) -> Any:
    settings = model.settings
    with Progress(console=Console(stderr=True), disable=not settings.verbose, redirect_stdout=False) as progress:
        task = progress.add_task("Sparsifying", total=(1 + settings.calibrates) * len(model.graph.convolutions) + 1)
        sparse, report = _sparsified(model, partial(progress.advance, task))
        progress.update(task, total=1, completed=1)
    if settings.verbose:
        print(report)
    return (sparse, report) if settings.return_report else sparse


def _sparsified(model: FrontEnd, advance: Callable[[], Any]) -> tuple[Any, Report]:
    def written(graph: Graph) -> tuple[Any, Report]:
        sparse = model.write(graph := model.finish(graph))
        measured = model.measure(sparse, hold_out(model.samples)[1]) if settings.calibrates else None
        return sparse, model.report(graph, measured)

    settings, names = model.settings, {own.name for own in model.graph.convolutions if own.kernel}
    if isinstance(settings.density, Mapping) and (unknown := settings.density.keys() - names):
        raise ValueError(f"density must name convolutions that can be pruned, got {sorted(unknown, key=str)}")
    model.prepare()
    graph = model.graph
    layers = sorted((own for own in graph.convolutions if own.kernel), key=lambda own: model.layers.index(own.origin))
    shared = None if isinstance(settings.density, Mapping) or settings.scope == "layer" else settings.density
    if not settings.calibrates:
        for pool in [layers] if shared else [[own] for own in layers]:
            if pool and (share := settings.density_of(pool[0].name)):
                graph = choose_blocks(graph, pool, settings.pruning(share), advance, merges=settings.fuse)
        return written(graph)
    pruning = settings.pruning(None)
    block = settings.block if settings.block is None or pruning.is_for_int8 else pruning.block

    def calibrated(graph: Graph) -> tuple[Any, Report]:
        blocks.assign()
        return written(graph)

    with model.network() as network:
        samples = hold_out(model.samples)[0]
        blocks = CalibratedBlocks(graph, network, layers, samples, block, settings.regroup, _layer_times, advance)
        if settings.max_change:
            found = sparsest_within(settings.max_change, blocks.error_at, lambda own: calibrated(blocks.pruned(own)))
            return found or written(graph.replacing({own: own.left_alone(_OVER_MAX_CHANGE) for own in layers}))
        graph = blocks.pruned(shared or {own: settings.density_of(own.name) or 1 for own in layers})
    # Only now, since the model has just got back its batch norms' means along with the rest of its state.
    return calibrated(graph)
