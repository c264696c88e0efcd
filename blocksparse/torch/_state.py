"""Runs a user's model without leaving a trace in it."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from ..pruning._state import keeping_attributes, keeping_random_state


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
