"""Copies of a model, also of one that `copy.deepcopy` refuses."""

import copy
import operator
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

Memo = dict[int, Any]  # that of `copy.deepcopy`: by an object's id, what takes its place


class _Copying(TorchFunctionMode):
    """Reaches each plain tensor, however deep it lies. `deepcopy` refuses those that autograd has computed."""

    def __init__(self, convert: Callable[[Tensor], Tensor] | None) -> None:
        super().__init__()
        self._convert = convert

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            tensor = args[0]
            if self._convert:
                return self._convert(tensor)
            if isinstance(tensor, nn.UninitializedBuffer):
                return nn.UninitializedBuffer(tensor.requires_grad, tensor.device, tensor.dtype)
            if not tensor.is_leaf:
                return tensor.detach().clone()
        return func(*args, **(kwargs or {}))


def copy_of(model: nn.Module, modules: Iterable[nn.Module] = ()) -> tuple[nn.Module, set[nn.Module]]:
    """The copy, and what those modules are in it."""
    model, found = copy_with((model, set(modules)), model, {})
    return model, found


def copy_with(value: Any, model: nn.Module, memo: Memo, convert: Callable[[Tensor], Tensor] | None = None) -> Any:
    """Copies a value that holds the model or parts of it. `convert` gives what stands for a tensor, if not its copy.

    An attribute that cannot be copied, such as a lock or an open file, is shared.
    """
    if convert:
        memo = {id(own): convert(own) for own in model.parameters()} | memo
    try:
        return _deep_copy(value, dict(memo), convert)
    except Exception:  # an object's own copying may raise anything
        shared = _uncopyable(model)
    return _deep_copy(value, shared | memo, convert)


def _deep_copy(value: Any, memo: Memo, convert: Callable[[Tensor], Tensor] | None) -> Any:
    with torch.inference_mode(False), _Copying(convert):  # or the copy could never train
        result = copy.deepcopy(value, memo)
    for module in [own for own in memo.values() if isinstance(own, torch.jit.ScriptModule)]:
        for weight in (own for own in module.parameters() if not own.is_leaf):
            weight.detach_().requires_grad_()  # or the copy would pass its gradients on to the original
    tables = [vars(own) if isinstance(own, nn.Module) else own for own in memo.values()]
    for table in (own for own in tables if isinstance(own, dict)):
        for key, function in [item for item in table.items() if isinstance(item[1], FunctionType)]:
            table[key] = _rebound(function, memo)
    return result


def _rebound(function: FunctionType, memo: Memo) -> FunctionType:
    """A hook that is a closure over a part of the model would go on reading and writing the original."""

    def copied(cell: CellType) -> CellType:
        with suppress(ValueError):  # it is empty
            if id(value := cell.cell_contents) in memo:
                return CellType(memo[id(value)])
            if isinstance(value, MethodType) and type(owner := memo.get(id(value.__self__))) is type(value.__self__):
                return CellType(MethodType(value.__func__, owner))
        return cell

    cells = tuple(map(copied, function.__closure__ or ()))
    if all(map(operator.is_, cells, function.__closure__ or ())):
        return function
    twin = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    twin.__dict__.update(vars(function))
    return twin


def _uncopyable(model: nn.Module) -> Memo:
    parts, found, seen = {id(own): own for own in chain(model.modules(), model.parameters())}, {}, set()
    pending = [value for module in model.modules() for value in vars(module).values()]
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, dict | list | tuple | set):
            pending += value.values() if isinstance(value, dict) else value
            continue
        try:
            with _Copying(lambda tensor: tensor):
                copy.deepcopy(value, dict(parts))
        except Exception:
            found[id(value)] = value
    return found
