"""The part of `sparsify` that turns samples into a choice of blocks and new weights."""

import math
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress
from torch import nn

from ..core._layer_times import cycles_with, times_of
from ..pruning import Choice, Kernel, Measurements
from ..pruning._calibration import MOST_SAMPLES, calibrate, share_of
from ..pruning._cost import is_wide
from ..pruning._measurements import measure
from ..pruning._samples import BATCH, Array, Input, read_samples
from ..pruning._settings import Settings
from ..pruning._structures import floats_in
from ._copies import copy_of
from ._modules import BlocksparseConv, BlocksparseConvTranspose
from ._network import OneInput, TorchNetwork
from ._state import evaluating, keeping_state

_SPARSE = (BlocksparseConv, BlocksparseConvTranspose)
_CONVOLUTIONS = (nn.modules.conv._ConvNd, *_SPARSE)


@dataclass
class Calibration:
    """Each goes by module. `figures` are fields of its LayerReport."""

    choices: dict[nn.Module, Choice] = field(default_factory=dict)
    reasons: dict[nn.Module, str] = field(default_factory=dict)
    flops: dict[nn.Module, int] = field(default_factory=dict)
    figures: dict[nn.Module, dict[str, Any]] = field(default_factory=dict)


def samples_for(model: nn.Module, data: Any) -> Array:
    """A model does not say what it takes, so a copy of it is tried on each shape that comes."""
    trial, answers = OneInput(copy_of(model)[0]), dict[Any, bool]()
    is_batched: list[bool] = []  # for each call of a convolution, which would also take a single sample

    def note(module: nn.Module, inputs: Any) -> None:
        is_batched.extend(own.ndim == len(module.kernel_size) + 2 for own in inputs[:1])

    def takes(batch: Array) -> bool:
        if (kind := (batch.shape[1:], batch.dtype)) not in answers:
            is_batched.clear()
            try:
                with keeping_state(trial):
                    trial(trial.tensor(batch[:1]))
                answers[kind] = any(is_batched) or not is_batched
            except Exception:  # a user's forward can raise anything
                answers[kind] = False
        return answers[kind]

    for module in trial.modules():
        if isinstance(module, _CONVOLUTIONS):
            module.register_forward_pre_hook(note)
    with keeping_state(model), evaluating(trial):  # a loader draws random numbers, even if it does not shuffle
        return read_samples("calibration", data, Input(name=trial.input_name, takes=takes), MOST_SAMPLES)


def calibrate_modules(
    model: nn.Module, kernels: Mapping[nn.Module, Kernel], samples: Array, settings: Settings, verbose: bool
) -> Calibration:
    """Changes the weights of the model, which is within `evaluating`, and nothing else of it."""
    done = Calibration(flops=_count_operations(model, samples[:1]))
    for module, kernel in kernels.items():
        if module.transposed or module.groups > 1 or module.padding_mode != "zeros":
            done.reasons[module] = "calibration takes only plain convolutions without groups, padded with zeros"
        elif not is_wide(kernel):
            done.reasons[module] = f"only {kernel.channels[0]} input channels"
    network = TorchNetwork(model, {own: kernels[own] for own in kernels if own not in done.reasons}, samples[:1])
    progress = Progress(console=Console(stderr=True), disable=not verbose, redirect_stdout=False)
    with keeping_state(model), progress:
        taken, refused = network.survey(list(network.modules), samples)
        done.reasons |= {network.modules[own]: reason for own, reason in refused.items()}
        for own in taken:  # the first sample may have taken another branch
            done.flops[network.modules[own]] = 2 * own.kernel.dense_size * own.positions
        density = settings.pruning.density
        share = share_of(density, sum(done.flops[network.modules[own]] for own in taken), sum(done.flops.values()))
        wanted = dict.fromkeys(taken, density) if settings.scope == "layer" else share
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
    flops = Counter({module: 0 for module in model.modules() if isinstance(module, _CONVOLUTIONS)})

    def count(module: nn.Module, args: Any, kwargs: Any, outputs: Any) -> None:
        is_transposed = getattr(module, "transposed", isinstance(module, BlocksparseConvTranspose))
        images = next(iter(floats_in((args, kwargs) if is_transposed else outputs).values()), torch.empty(0, 1))
        channels = module.in_channels if is_transposed else module.out_channels
        share = module.channel_map.density if isinstance(module, _SPARSE) else 1 / module.groups
        weights = round(share * module.in_channels * module.out_channels) * math.prod(module.kernel_size)
        flops[module] += 2 * weights * images.numel() // channels

    with keeping_state(model), ExitStack() as stack:
        for module in flops:
            stack.enter_context(module.register_forward_hook(count, with_kwargs=True))
        try:
            OneInput(model).outputs(sample)
        except Exception as problem:  # a user's forward can raise anything
            raise ValueError(
                f"the model refuses samples of shape {sample.shape[1:]}: {problem}\nCalibration calls it with one "
                "tensor. If it needs more, or a dict, wrap it in a module that supplies them."
            ) from problem
    return dict(flops)


def measure_modules(before: nn.Module, after: nn.Module, samples: Array) -> Measurements:
    """Runs copies, so that neither model keeps anything of it."""
    copies = [OneInput(copy_of(model)[0]) for model in (before, after)]
    with evaluating(*copies):
        return measure(copies[0].outputs, copies[1].outputs, samples, partial(keeping_state, *copies))
