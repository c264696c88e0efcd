"""The part of `sparsify` that turns samples into a choice of blocks and new weights."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from rich.console import Console
from rich.progress import Progress
from torch import nn
from torch.utils._pytree import tree_leaves

from .._layer_times import cycles_with, times_of
from ..pruning import Choice, Kernel, Measurements
from ..pruning._calibration import calibrate, share_of
from ..pruning._cost import is_wide
from ..pruning._measurements import measure
from ..pruning._samples import BATCH, Array
from ..pruning._settings import Settings
from ._modules import BlocksparseConv, BlocksparseConvTranspose
from ._network import TorchNetwork, as_array, as_tensor


@dataclass
class Calibration:
    """Each goes by module. `figures` are fields of its LayerReport."""

    choices: dict[nn.Module, Choice] = field(default_factory=dict)
    reasons: dict[nn.Module, str] = field(default_factory=dict)
    flops: dict[nn.Module, int] = field(default_factory=dict)
    figures: dict[nn.Module, dict[str, Any]] = field(default_factory=dict)


@contextmanager
def evaluating(*models: nn.Module) -> Iterator[None]:
    modes = {module: module.training for model in models for module in model.modules()}
    try:
        with torch.no_grad():
            for model in models:
                model.eval()
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def calibrate_modules(
    model: nn.Module, kernels: Mapping[nn.Module, Kernel], samples: Array, settings: Settings, verbose: bool
) -> Calibration:
    """Changes the model's weights."""
    done = Calibration(flops=_count_operations(model, samples[:1]))
    for module, kernel in kernels.items():
        if module.transposed or module.groups > 1 or module.padding_mode != "zeros":
            done.reasons[module] = "calibration takes only plain convolutions without groups, padded with zeros"
        elif not is_wide(kernel):
            done.reasons[module] = f"only {kernel.channels[0]} input channels"
    network = TorchNetwork(model, {own: kernels[own] for own in kernels if own not in done.reasons}, samples[:1])
    taken, refused = network.survey(list(network.modules), samples[:1])
    done.reasons |= {network.modules[own]: reason for own, reason in refused.items()}
    density = settings.pruning.density
    share = share_of(density, sum(done.flops[network.modules[own]] for own in taken), sum(done.flops.values()))
    wanted = dict.fromkeys(taken, density) if settings.scope == "layer" else share
    with Progress(console=Console(stderr=True), disable=not verbose, redirect_stdout=False) as progress:
        advance = partial(progress.advance, progress.add_task("Calibrating", total=2 * len(taken)))
        results = calibrate(network, taken, samples, wanted, settings.block, settings.regroups, cycles_with, advance)
    for own, result in results.items():
        network.assign(own, result.weights, result.offsets)
        done.choices[module := network.modules[own]] = result.choice
        before, after = times_of(own, result.choice.channel_map, BATCH)
        done.figures[module] = {"error": result.error, "seconds_before": before, "seconds_after": after}
    return done


def _count_operations(model: nn.Module, sample: Array) -> dict[nn.Module, int]:
    """Of each convolution. This is also the first time that the samples meet the model."""
    kinds = (nn.modules.conv._ConvNd, BlocksparseConv, BlocksparseConvTranspose)
    flops = Counter({module: 0 for module in model.modules() if isinstance(module, kinds)})

    def count(module: nn.Module, inputs: Any, outputs: torch.Tensor) -> None:
        is_transposed = getattr(module, "transposed", isinstance(module, BlocksparseConvTranspose))
        shape = (inputs[0] if is_transposed else outputs).shape
        flops[module] += 2 * module.weight.numel() * math.prod(shape) // shape[1]

    with ExitStack() as stack:
        for module in flops:
            stack.enter_context(module.register_forward_hook(count))
        try:
            _rows(model, sample)
        except RuntimeError as problem:
            raise ValueError(f"the model refuses samples of shape {sample.shape[1:]}: {problem}") from problem
    return dict(flops)


def measure_modules(before: nn.Module, after: nn.Module, samples: Array) -> Measurements:
    with evaluating(before, after):
        return measure(partial(_rows, before), partial(_rows, after), samples)


def _rows(model: nn.Module, batch: Array) -> Array:
    outputs = tree_leaves(model(as_tensor(batch, next(model.parameters()))))
    return np.hstack([as_array(own).reshape(len(batch), -1) for own in outputs])
