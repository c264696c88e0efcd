"""`sparsify` for PyTorch's modules."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor, fx, nn

from .. import _sparsify
from .._settings import Settings
from ..graph import Convolution, Graph
from ..pruning import Measurements
from ..pruning._network import Network
from ..pruning._quads import held_quads
from ..pruning._samples import Array
from ..pruning._structures import tensors_in
from ._calls import Calls, guess_calls, recording
from ._convert import check_model, fusable_parts
from ._copies import copy_of
from ._fused import fused_twin
from ._masked import is_masked, masked_twin, unmasked_twin
from ._network import TorchNetwork
from ._reader import read_convolution, read_graph
from ._running import OneInput, difference_of, measure_modules, samples_for
from ._state import evaluating, keeping_state
from ._tracing import argument_counts, trace
from ._twins import CONVOLUTIONS, SPARSE, is_our_class, obstacle, sparse_twin, stock_twin, tensors_of, with_twins


def sparsify(
    model: nn.Module,
    density: float | Mapping[str, float] | None = None,
    calibration: Any = None,
    *,
    block: Any = None,
    scope: str | None = None,
    exclude: Any = None,
    regroup: bool = True,
    fuse: bool | None = None,
    algorithm: str = "auto",
    example_inputs: tuple[Any, ...] | None = None,
    verbose: bool = True,
    return_report: bool = False,
) -> Any:
    """A copy of the model with block-sparse modules in place of convolutions, wherever that pays.

    The arguments are those of `blocksparse.sparsify`, and modules go by their names in `named_modules`. With `fuse`,
    the modules that a convolution takes in stay in the model, and only inference skips them.

    Args:
        block: May also be "int8", for the blocks of the int8 kernels. The modules then keep dense weights and a mask.
        example_inputs: The positional arguments of one call. They give the report its operations, show which `Linear`
            modules run on images or sequences, and let a conversion that prunes nothing check its result.

    >>> sparsify(nn.Conv2d(64, 64, 3), density=0.25, verbose=False).channel_map
    ChannelMap(4 blocks, 64 -> 64 channels, density 0.25)
    """
    settings = Settings(density, block, scope, regroup, fuse, calibration, algorithm, verbose, return_report)
    if not isinstance(
        example := (example_inputs,) if isinstance(example_inputs, Tensor) else example_inputs, tuple | None
    ):
        raise TypeError(f"example_inputs must be a tuple of the model's arguments, got {type(example).__name__}")
    return _sparsify.sparsify(_TorchModel(check_model(model), _read_exclusions(model, exclude), settings, example))


class _TorchModel(_sparsify.FrontEnd):
    def __init__(self, original: nn.Module, excluded: set[nn.Module], settings: Settings, example: Any) -> None:
        self.settings, self._original, self._example = settings, original, example
        model, excluded = copy_of(original, excluded)
        if settings.calibrates:
            self.samples = samples_for(original, settings.calibration)
        if twins := _stock_twins(model, excluded, settings):
            paths = [name for name, own in model.named_modules() if own in excluded]
            model = with_twins(model, twins)
            excluded = set(map(model.get_submodule, paths))
        self._model, self._parts = model, fusable_parts(model) if settings.fuse or settings.calibrates else []
        self._is_whole = [root for root, _ in self._parts] == [model]
        layers = self._read_layers(excluded)
        self.layers, graph = list(layers), read_graph(self._parts, layers)
        steps = [node for node in graph.nodes if node.role and (node.origin.module in excluded or not settings.fuse)]
        self.graph = graph.replacing({node: replace(node, stays=True) for node in steps})

    def _read_layers(self, excluded: set[nn.Module]) -> dict[nn.Module, Convolution]:
        settings, names = self.settings, {module: name for name, module in self._model.named_modules()}
        found = [
            own
            for own, name in names.items()
            if isinstance(own, (*CONVOLUTIONS, *SPARSE))
            or (isinstance(own, nn.Linear) and own not in excluded and settings.density_of(name))
        ]
        (calls, batch), guesses = self._real_calls(found), guess_calls(self._model, found)
        holders = Counter(id(tensor) for module in names for tensor in tensors_of(module))
        keeps_order, layers = not (self._is_whole and _has_one_wiring(*self._parts[0])), {}
        for module in found:
            ranks = {call.rank - 2 for call in calls.get(module) or guesses[module]}
            if not isinstance(module, (*CONVOLUTIONS, *SPARSE)) and not (len(ranks) == 1 and ranks <= {1, 2, 3}):
                continue
            reason = "excluded" if module in excluded else obstacle(module, holders)
            is_open = reason is None and not (isinstance(module, SPARSE) and settings.density is None)
            may_lose = settings.density_of(names[module]) or getattr(module, "groups", 1) == 1
            layers[module] = read_convolution(
                module,
                names[module],
                reads_kernel=is_open,
                rank=min(ranks, default=1),
                positions=sum(call.positions for call in calls[module]) // batch if calls else None,
                # Without a density, every grouped layer is converted.
                usual_positions=max((call.positions for call in guesses[module]), default=None) if may_lose else None,
                keeps_order=keeps_order,
                skipped=reason or ("already block-sparse" if isinstance(module, SPARSE) else ""),
                **({"room": ()} if reason else {}),
            )
        return layers

    def _real_calls(self, modules: list[nn.Module]) -> tuple[Calls, int]:
        """With the size of their batch. This is also the first time that the user's inputs meet the model."""
        if self._example is None and not self.settings.calibrates:
            return {}, 1
        with evaluating(self._model), keeping_state(self._model), recording(modules) as calls:
            if self._example is None:
                OneInput(self._model).try_on(self.samples[:1])
                return calls, 1
            self._outputs_of(self._model)
        return calls, max(next((len(own) for own in tensors_in(self._example).values() if own.ndim), 1), 1)

    def _outputs_of(self, model: nn.Module) -> Any:
        with evaluating(model), keeping_state(model):
            return model(*(own.clone() if isinstance(own, Tensor) else own for own in self._example))

    @contextmanager
    def network(self) -> Iterator[Network]:
        with evaluating(self._model), keeping_state(self._model):
            yield TorchNetwork(self._model, self.graph, self._parts[0][1] if self._is_whole else None, self.samples[:1])

    def write(self, graph: Graph) -> nn.Module:
        layers, twins = [own for own in graph.convolutions if own.is_replaced], {}
        if self.settings.pruning(None).is_for_int8:
            return with_twins(self._model, {own.origin: masked_twin(own.origin, _mask_of(own)) for own in layers})
        for own in layers:
            _move_channels(own)
            algorithm = own.origin.algorithm if own.is_ours else self.settings.algorithm
            twins[own.origin] = sparse_twin(own.origin, own.ordered_map(), algorithm)
        for root, _ in self._parts if self.settings.fuse else ():
            if any(part in twins or isinstance(part, SPARSE) for part in root.modules()):
                twins[root] = fused_twin(root)
        sparse: nn.Module = with_twins(self._model, twins)
        if self._example is not None and self.settings.density is None:
            got, want = (self._outputs_of(copy_of(own)[0]) for own in (sparse, self._original))
            if problem := difference_of(got, want):
                raise RuntimeError(
                    f"on example_inputs, after the conversion {problem}; exclude the modules that cause it"
                )
        return sparse

    def measure(self, sparse: nn.Module, samples: Array) -> Measurements:
        return measure_modules(self._original, sparse, samples)

    def notes(self, graph: Graph) -> list[str]:
        if not self.settings.fuse or self._is_whole or not any(self._model.children()):
            return []
        traced = {module for root, _ in self._parts for module in root.modules()}
        count = sum(module not in traced for module in self.layers)
        return [
            f"torch.fx cannot trace {type(self._model).__name__} whole, so it was not fused as a whole: {count} of "
            f"{len(self.layers)} layers lie outside the parts that it can trace, and were converted one by one."
        ]


def _stock_twins(model: nn.Module, excluded: set[nn.Module], settings: Settings) -> dict[nn.Module, nn.Module]:
    """For the modules that start again from dense weights."""
    twins, is_for_int8 = {}, settings.pruning(None).is_for_int8
    for name, own in [(name, own) for name, own in model.named_modules() if own not in excluded]:
        if is_our_class(own) and (settings.calibrates or (is_for_int8 and settings.density_of(name))):
            twins[own] = stock_twin(own, name)
        elif is_masked(own) and settings.density_of(name):
            twins[own] = unmasked_twin(own)
    return twins


def _mask_of(own: Convolution) -> Array:
    """(outputs, inputs, taps)."""
    assert own.kernel is not None
    return held_quads(own.kernel.matrix(), own.kernel.channels[0]).reshape(-1, *own.kernel.channels).T.copy()


def _has_one_wiring(model: nn.Module, traced: fx.Graph) -> bool:
    """Whether the trace shows every reader of its tensors: no argument is optional, and training changes nothing."""

    def outline(graph: fx.Graph | None) -> Any:
        return graph and [(node.op, node.target, [own.name for own in node.all_input_nodes]) for node in graph.nodes]

    return len(set(argument_counts(model))) == 1 and bool(outline(trace(model, training=True)) == outline(traced))


def _move_channels(own: Convolution) -> None:
    weight, norm = own.origin.weight, own.taken.get("batch norm")
    if own.input_order is not None:
        weight.data.copy_(weight.data[:, own.input_order])
    if own.output_order is not None:
        for tensor in weight, own.origin.bias, *(norm.origin.norm_vectors().values() if norm else ()):
            if tensor is not None:
                tensor.data.copy_(tensor.data[own.output_order])


def _read_exclusions(model: nn.Module, exclude: Any) -> set[nn.Module]:
    by_name, excluded = dict(model.named_modules(remove_duplicate=False)), set()
    is_one = isinstance(exclude, str | nn.Module) or not isinstance(exclude, Iterable)
    for entry in () if exclude is None else [exclude] if is_one else exclude:
        module = by_name.get(entry) if isinstance(entry, str) else entry
        if module is None or not any(module is own for own in by_name.values()):
            raise ValueError(f"exclude must hold modules of the model or their names, got {entry!r}")
        excluded |= set(module.modules())
    return excluded
