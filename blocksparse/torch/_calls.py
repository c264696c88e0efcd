"""The shapes that reach each layer: on inputs that the user gave, or on a guess.

A model does not say what it takes. So a copy without values runs on one input of a usual size, which shows where the
model shrinks its images, as a global pool does. Parts that this run does not reach are tried on their own.
"""

import math
import warnings
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..pruning._state import keeping_random_state
from ..pruning._structures import floats_in
from ._copies import copy_with
from ._twins import CONVOLUTIONS, as_convolution

# By rank, from 1. They err on the large side, where pruning pays.
_USUAL_SIZES = ((65536,), (224, 224), (32, 64, 64))


class Call(NamedTuple):
    rank: int  # of the input
    positions: int  # at which the layer applies its kernel, over the whole batch


Calls = dict[nn.Module, list[Call]]


@contextmanager
def recording(modules: Collection[nn.Module]) -> Iterator[Calls]:
    calls: Calls = {module: [] for module in modules}

    def note(module: nn.Module, arguments: Any, options: Any, result: Any) -> None:
        own = as_convolution(module)
        source, made = (next(iter(floats_in(part).values()), torch.empty(0)) for part in ((arguments, options), result))
        count = (
            math.prod(source.shape) // own.in_channels if own.transposed else math.prod(made.shape) // own.out_channels
        )
        calls[module].append(Call(source.ndim, count))

    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_hook(note, with_kwargs=True))
        yield calls


@keeping_random_state()
def guess_calls(model: nn.Module, modules: Collection[nn.Module]) -> Calls:
    blank, stand_ins = copy_with((model, list(modules)), model, {}, _without_values)
    for part in blank.eval().modules():  # users' hooks must not see this run
        part._forward_hooks.clear()
        part._forward_pre_hooks.clear()
        vars(part).pop("forward", None)  # it may be bound to the original
    found: Calls = {}
    with torch.no_grad(), torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        for part in blank.modules():
            if waiting := set(stand_ins).intersection(part.modules()) - found.keys():
                with recording(waiting) as calls:
                    _try_to_run(part)
                found |= {module: own for module, own in calls.items() if own}
    return {module: found.get(own, []) for module, own in zip(modules, stand_ins, strict=True)}


def _without_values(tensor: Tensor) -> Tensor:
    if nn.parameter.is_lazy(tensor):
        return type(tensor)(device="meta")
    blank = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(blank, False) if isinstance(tensor, nn.Parameter) else blank


def _try_to_run(part: nn.Module) -> None:
    with suppress(Exception):  # a user's forward can raise anything on a guessed input; what it reached still counts
        first = next(own for own in part.modules() if isinstance(own, CONVOLUTIONS))
        shape = 1, first.in_channels, *_USUAL_SIZES[len(first.kernel_size) - 1]
        part(torch.empty(shape, dtype=first.weight.dtype, device="meta"))
