"""Records a module's `forward` with `torch.fx`, and refuses wherever the record would leave something out."""

import inspect
import operator
import pickle
import random
import threading
from collections.abc import Iterable
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from ..pruning._state import keeping_random_state
from ._copies import copy_with
from ._twins import SPARSE, has_own_hooks

_POSITIONAL = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
_DROPOUTS = functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d
_SEEN_THROUGH = nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d
_lock = threading.RLock()


class Snapshot:
    """Tells whether any attribute, child or hook of some modules has been replaced since. Tensors may change."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._views: list[Iterable[Any]] = []
        for module in modules:
            self._views.append(vars(module).values())
            for value in vars(module).values():
                if isinstance(value, dict | list | set):
                    self._views.append(value.values() if isinstance(value, dict) else value)
        self._items = list(chain.from_iterable(self._views))

    def holds(self, lets_tensors_change: bool = True) -> bool:
        items = list(chain.from_iterable(self._views))
        if len(items) != len(self._items):
            return False
        if all(map(operator.is_, items, self._items)):
            return True
        pairs = zip(items, self._items, strict=True)
        return lets_tensors_change and all(
            a is b or (isinstance(a, Tensor) and isinstance(b, Tensor)) for a, b in pairs
        )


def argument_counts(module: nn.Module) -> tuple[int, int]:
    """Of the positional arguments that its `forward` needs, and of all that it takes."""
    parameters = inspect.signature(module.forward).parameters.values()
    return sum(own.kind in _POSITIONAL and own.default is own.empty for own in parameters), len(parameters)


def trace(module: nn.Module, training: bool | None = None) -> fx.Graph | None:
    """Of a call with the tensors that it needs and no other argument, in its present mode unless one is given.

    None if `forward` branches on a tensor, changes an attribute, draws a number, makes a tensor of its own, enters
    autocast or returns an object of its own, or if a module within it has hooks. The module is left as it is. Targets
    are paths within it.
    """
    if any(has_own_hooks(part) for child in module.children() for part in child.modules()):
        return None
    try:
        root = _Caller(copy_with(module, module, {}, lambda tensor: tensor))
        if training is not None:
            root.train(training)
        with keeping_random_state(), torch.random.fork_rng(devices=[]):
            before, generators, graph = Snapshot(root.modules()), _generators(), _Tracer().trace(root)
            if not before.holds(lets_tensors_change=False) or _generators() != generators:
                return None
    except Exception:  # a user's forward can raise anything on a symbolic tensor
        return None
    _tidy(graph, argument_counts(module)[0])
    return graph


class _Caller(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module, self.count = module, argument_counts(module)[0]

    def forward(self, inputs: Any) -> Any:
        return _require_plain(self.module.forward(*(inputs[place] for place in range(self.count))))


def _require_plain(value: Any) -> Any:
    """A graph would give a plain dict or list in place of any subclass."""
    if type(value) in (tuple, list, dict) or (isinstance(value, tuple) and hasattr(type(value), "_fields")):
        for part in value.values() if isinstance(value, dict) else value:
            _require_plain(part)
    elif value is not None and not isinstance(value, fx.Proxy):
        raise TypeError(f"a graph cannot return a {type(value).__name__}")
    return value


def _generators() -> Any:
    return random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().tolist()


def _modes() -> tuple[bool, ...]:
    return tuple(map(torch.is_autocast_enabled, ("cpu", "cuda")))


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True  # or what is computed from a buffer would be a constant

    def trace(self, root: Any, concrete_args: Any = None) -> fx.Graph:
        with _lock:
            self._modes, self._thread = _modes(), threading.get_ident()
            return super().trace(root, concrete_args)

    # While it traces, fx sends the calls and the attributes of every thread's modules through these two.

    def call_module(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        is_ours = threading.get_ident() == self._thread
        return super().call_module(module, forward, args, kwargs) if is_ours else forward(*args, **kwargs)

    def getattr(self, name: str, value: Any, cache: Any) -> Any:
        return super().getattr(name, value, cache) if threading.get_ident() == self._thread else value

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        if isinstance(module, SPARSE) or "forward" in vars(module):
            return True
        return type(module) not in _SEEN_THROUGH and bool(super().is_leaf_module(module, name))

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        if _modes() != self._modes:
            raise RuntimeError("a graph does not record autocast")
        return super().create_node(*args, **kwargs)


def _tidy(graph: fx.Graph, count: int) -> None:
    """Gives each argument a placeholder, and takes out what would only stand between the steps of a chain."""
    packed, *nodes = graph.nodes
    with graph.inserting_before(packed):
        for place, node in enumerate(nodes[:count]):
            node.replace_all_uses_with(graph.placeholder(f"input_{place}"))
            graph.erase_node(node)
    graph.erase_node(packed)
    for node in reversed(nodes[count:]):
        if node.op in ("call_module", "get_attr"):
            node.target = node.target.removeprefix("module.")
        elif node.target in _DROPOUTS and node.kwargs.get("training") is False and node.args:
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
        elif node.target in (torch._assert, getattr, operator.eq) and not node.users:
            graph.erase_node(node)
