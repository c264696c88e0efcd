"""Copies and runs a user's model without leaving a trace in it."""

import copy
import operator
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..pruning._state import keeping_attributes, keeping_random_state


class _CopyingResults(TorchFunctionMode):
    """PyTorch refuses to copy a tensor that has a gradient function, such as one that `forward` left on `self`."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **kwargs or {})


def copy_of(value: Any, memo: dict[int, Any] | None = None) -> Any:
    """As `copy.deepcopy`. Cached results come detached, and the copy can train even if made in inference mode."""
    memo = {} if memo is None else memo
    with torch.inference_mode(False), _CopyingResults():
        result = copy.deepcopy(value, memo)
    for module in [own for own in memo.values() if isinstance(own, nn.Module)]:
        for weight in module.parameters(recurse=False):
            if not weight.is_leaf:  # a scripted module's copy would pass its gradients on to the original
                weight.detach_().requires_grad_()
        for table in [vars(module), *(own for own in vars(module).values() if isinstance(own, dict))]:
            table.update({key: _rebound(own, memo) for key, own in table.items() if isinstance(own, FunctionType)})
    return result


def _rebound(function: FunctionType, memo: dict[int, Any]) -> FunctionType:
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
    vars(twin).update(vars(function))
    return twin


@contextmanager
def evaluating(*models: nn.Module) -> Iterator[None]:
    """In evaluation mode, without gradients, and without `torch.compile`."""
    modes = {module: module.training for model in models for module in model.modules()}
    is_trained = [(weight, weight.requires_grad) for model in models for weight in model.parameters()]
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        if "torch._dynamo" in sys.modules:  # or nothing is compiled, and the import takes seconds
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        try:
            for model in models:
                model.eval()
            for weight, _ in is_trained:
                weight.requires_grad = False
            yield
        finally:
            for model in models:
                model.train(modes[model])  # which a module may override, to undo what its `eval` did
            for module, mode in modes.items():
                module.training = mode
            for weight, flag in is_trained:
                weight.requires_grad = flag


@contextmanager
def keeping_state(*models: nn.Module) -> Iterator[None]:
    """Puts back attributes, the values of all tensors but parameters, and the global random generators."""
    modules = [module for model in models for module in model.modules()]
    with keeping_attributes(modules) as values, keeping_random_state():
        tensors = [own for own in values if isinstance(own, Tensor) and not own.is_meta]
        kept = [own for own in tensors if own.layout == torch.strided and not nn.parameter.is_lazy(own)]
        saved = [(own, own.detach().clone(), own.is_leaf) for own in kept if not isinstance(own, nn.Parameter)]
        try:
            with torch.random.fork_rng({own.device for own in tensors if own.is_cuda}, device_type="cuda"):
                yield
        finally:
            for tensor, before, was_leaf in saved:
                if was_leaf and not tensor.is_leaf:  # a result was added to it in place
                    tensor.detach_()
                if not torch.equal(tensor, before):
                    tensor.data = before
