"""Modules whose inference runs as a program of fused calls.

A fused module is of a subclass of its own class, and keeps all its children. So its state, its training and whatever
reads it are as before. The program is only a cache: it is made at the first call, and again once the module changes.
"""

import threading
import warnings
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from . import _ops
from ._program import make_program
from ._running import difference_of
from ._state import keeping_state
from ._tracing import Snapshot, argument_counts

_VERSION = 1  # of a pickle
_MOST_CHANGES = 4  # before so many calls in a row, after which the module is taken to change at every call
_lock = threading.RLock()


class Fused(nn.Module):
    _plain_class: Any

    def __reduce_ex__(self, protocol: Any) -> Any:
        state: Any = self.__getstate__()
        return _unpickle, (_VERSION, self._plain_class), {key: state[key] for key in state if key != "_program"}

    def __prepare_scriptable__(self) -> nn.Module:
        plain = object.__new__(self._plain_class)
        vars(plain).update(self.__reduce_ex__(2)[2])
        return plain


def can_be_fused(module: nn.Module) -> bool:
    kind = getattr(module, "_plain_class", type(module))
    return (
        not hasattr(kind, "__deepcopy__")
        and kind.__reduce__ is object.__reduce__
        and "forward" not in vars(module)
        and not parametrize.is_parametrized(module)
    )


def fused_twin(module: nn.Module) -> Any:
    """Still without the module's state."""
    return _unpickle(_VERSION, getattr(module, "_plain_class", type(module)))


def _unpickle(version: int, kind: type) -> Any:
    if version != _VERSION:
        raise ValueError(f"this fused module has format {version}, but this release reads {_VERSION}; upgrade")
    return object.__new__(_fused_class(kind))


@cache
def _fused_class(kind: Any) -> type:
    @wraps(kind.forward)
    def forward(self: Any, *arguments: Any, **options: Any) -> Any:
        if not (torch.compiler.is_compiling() or self.training or options) and _is_inference(self, arguments):
            program = vars(self).get("_program") or vars(self).setdefault("_program", _Program())
            if run := program.checked_for(self, arguments):
                return run(self, *arguments)
        return kind.forward(self, *arguments, **options)

    members = {"forward": forward, "_plain_class": kind, "__module__": kind.__module__, "__doc__": kind.__doc__}
    fused: type = type(kind)(kind.__name__, (Fused, kind), members)
    return fused


def _is_inference(module: nn.Module, arguments: tuple[Any, ...]) -> bool:
    """On plain tensors, with no derivative, and nothing that records the modules' calls."""
    if not all(type(own) is Tensor for own in arguments) or torch.jit.is_tracing() or hasattr(module, "_is_replica"):
        return False
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        return False
    return not _ops.needs_derivatives(*arguments, *(module.parameters() if torch.is_grad_enabled() else ()))


class _Program:
    def __init__(self) -> None:
        self._snapshot: Snapshot | None = None
        self._run: Callable[..., Any] | None = None
        self._verdicts: dict[Any, bool] = {}
        self._changes = 0

    def checked_for(self, module: Any, arguments: tuple[Tensor, ...]) -> Callable[..., Any] | None:
        """The program, if it has given the results of the module's own `forward` for this kind of input."""
        kinds = ((own.ndim, own.dtype, own.device, own.is_contiguous()) for own in arguments)
        key = *kinds, torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
        with _lock:
            if self._snapshot and self._snapshot.holds():
                self._changes = 0
            elif self._changes == _MOST_CHANGES:
                return None
            else:
                self._changes, self._run, self._verdicts = self._changes + 1, make_program(module), {}
                self._snapshot = Snapshot(module.modules())
            if self._run and key not in self._verdicts and len(arguments) == argument_counts(module)[0]:
                if any(own.is_cuda for own in arguments) and torch.cuda.is_current_stream_capturing():
                    return None
                self._verdicts[key] = _agrees(self._run, module, arguments)
            return self._run if self._verdicts.get(key) else None


def _agrees(program: Callable[..., Any], module: Any, arguments: tuple[Tensor, ...]) -> bool:
    """A trace can miss a branch on a tensor's type, or a change in place. Neither run leaves a trace."""

    def outcome(forward: Callable[..., Any]) -> Any:
        with keeping_state(module):
            return forward(module, *(given := [own.clone() for own in arguments])), given

    want = outcome(module._plain_class.forward)
    try:
        problem = difference_of(outcome(program), want)
    except Exception as failure:  # the program runs a user's code, on values that it may not expect
        problem = f"it fails on {failure}"
    if problem:
        warnings.warn(f"blocksparse: {type(module).__name__} runs unfused, since in its trace {problem}", stacklevel=4)
    return not problem
