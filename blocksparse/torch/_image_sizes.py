"""How large the images are that reach each convolution, which decides whether pruning it gains time.

A model does not say what it takes. So a copy without values runs on one input of a usual size, which shows where the
model shrinks its images, as a global pool does. Parts that this run does not reach are tried on their own.
"""

import math
import warnings
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ._copies import copy_with
from ._twins import SPARSE, STOCK

# By rank, from 1. They err on the large side, where pruning pays.
_USUAL_SIZES = ((65536,), (224, 224), (32, 64, 64))


def count_positions(model: nn.Module, modules: Collection[nn.Module]) -> dict[nn.Module, int]:
    """At how many positions each of these convolutions applies its kernel, in its largest call."""
    if not modules:
        return {}
    blank, stand_ins = copy_with((model, list(modules)), model, {}, _without_values)
    counts: dict[nn.Module, int] = {}

    def count(module: nn.Module, arguments: Any, options: Any, result: Tensor) -> None:
        images = (*arguments, *options.values())[0] if module.transposed else result
        channels = module.in_channels if module.transposed else module.out_channels
        counts[module] = max(counts.get(module, 0), math.prod(images.shape) // channels)

    for part in blank.eval().modules():  # users' hooks must not see this run
        part._forward_hooks.clear()
        part._forward_pre_hooks.clear()
        vars(part).pop("forward", None)  # it may be bound to the original
    for module in stand_ins:
        module.register_forward_hook(count, with_kwargs=True)
    wanted = set(stand_ins)
    with torch.no_grad(), torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        for part in blank.modules():
            if any(own in wanted and own not in counts for own in part.modules()):
                earlier = dict(counts)
                _try_to_run(part)
                counts |= earlier
    return {module: counts[own] for module, own in zip(modules, stand_ins, strict=True) if own in counts}


def _without_values(tensor: Tensor) -> Tensor:
    if nn.parameter.is_lazy(tensor):
        return type(tensor)(device="meta")
    blank = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(blank, False) if isinstance(tensor, nn.Parameter) else blank


def _try_to_run(part: nn.Module) -> None:
    first = next(own for own in part.modules() if isinstance(own, (*STOCK, *SPARSE)))
    with suppress(Exception):  # a user's forward can raise anything on a guessed input; what it reached still counts
        shape = 1, first.in_channels, *_USUAL_SIZES[len(first.kernel_size) - 1]
        part(torch.empty(shape, dtype=first.weight.dtype, device="meta"))
