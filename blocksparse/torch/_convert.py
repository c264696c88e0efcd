"""From a model of stock convolutions to one of block-sparse modules, and back."""

import copy
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from ..core._algorithms import read_algorithm
from ..lut import ChannelMap
from ..pruning import Kernel, LayerReport, Pruning, Report
from ..pruning._calibration import MOST_SAMPLES
from ..pruning._measurements import hold_out
from ..pruning._samples import read_samples
from ..pruning._settings import read_settings
from ._calibration import Calibration, calibrate_modules, evaluating, measure_modules
from ._modules import BlocksparseConv, BlocksparseConvTranspose

# By rank, from 1.
_PLAIN = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_SPARSE = (BlocksparseConv, BlocksparseConvTranspose)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def sparsify(
    model: nn.Module,
    density: float | None = None,
    calibration: Any = None,
    *,
    block: Any = None,
    scope: str | None = None,
    exclude: Any = None,
    regroup: bool = True,
    algorithm: str = "auto",
    verbose: bool = True,
    return_report: bool = False,
) -> Any:
    """A copy of the model with block-sparse modules in place of convolutions, wherever that pays.

    The arguments are those of `blocksparse.sparsify`. `exclude` holds modules, or their names in `named_modules`.

    >>> sparsify(nn.Conv2d(64, 64, 3), density=0.25, verbose=False).channel_map
    ChannelMap(4 blocks, 64 -> 64 channels, density 0.25)
    """
    calibrates, original = calibration is not None, model
    if isinstance(density, Mapping):
        raise ValueError("density must be one number; `exclude` leaves modules alone")
    settings, algorithm = read_settings(density, block, scope, regroup, calibrates), read_algorithm(algorithm)
    pruning = settings.pruning
    _names_in(model)
    excluded = _read_exclusions(model, exclude)
    if calibrates:
        samples, held_out = hold_out(read_samples("calibration", calibration, None, MOST_SAMPLES))
        model, excluded = copy.deepcopy((model, excluded))  # whose weights may change
    names = _names_in(model)
    holders = Counter(id(weight) for module in names for weight in module.parameters(recurse=False))
    found = [module for module in names if isinstance(module, (*_PLAIN, *_TRANSPOSED, *_SPARSE))]
    reasons = {module: "excluded" if module in excluded else _obstacle(module, holders) for module in found}
    kernels = {module: _read_kernel(module, names[module]) for module in found if reasons[module] is None}
    calibrated = Calibration()
    if calibrates:
        with evaluating(model):
            calibrated = calibrate_modules(model, kernels, samples, settings, verbose)
        kernels = {module: _read_kernel(module, names[module]) for module in kernels}
        pruning = Pruning(None, pruning.block)
    others = [module for module in kernels if module not in calibrated.choices]
    choices = calibrated.choices | dict(zip(others, pruning.choose([kernels[own] for own in others]), strict=True))

    twins, rows = {}, []
    for module in found:
        share = module.channel_map.density if isinstance(module, _SPARSE) else 1 / module.groups
        flops, choice = calibrated.flops.get(module), choices.get(module)
        row = LayerReport(names[module], share, 1.0, flops, flops, **calibrated.figures.get(module, {}))
        if choice and choice.why_dense is None:
            twins[id(module)] = _sparse_twin(module, kernels[module], choice.channel_map, algorithm)
            kept = choice.channel_map.density
            after = flops and round(flops * kept / share)
            row = replace(row, density=kept, norm_kept=choice.norm_kept, flops_after=after, regrouped=choice.regrouped)
        else:
            row = replace(row, skipped=calibrated.reasons.get(module, choice.why_dense) if choice else reasons[module])
        rows.append(row)
    sparse = copy.deepcopy(model, twins)  # the copy takes what its memo holds
    report = Report(tuple(rows), measure_modules(original, sparse, held_out) if calibrates else None)
    if verbose:
        print(report)
    return (sparse, report) if return_report else sparse


def densify(model: nn.Module) -> Any:
    """A copy of the model of stock modules alone, with the same results. Equal groups become `groups` again.

    >>> densify(BlocksparseConv(ChannelMap.grouped(8, 4, groups=2), 3))
    Conv2d(8, 4, kernel_size=(3, 3), stride=(1, 1), groups=2)
    """
    twins = {}
    for module, name in _names_in(model).items():
        if isinstance(module, _SPARSE):
            if type(module) not in _SPARSE or _has_hooks(module):
                raise ValueError(f"module {name!r} is a subclass or has hooks; its dense_weight() suits a stock module")
            twins[id(module)] = _stock_twin(module)
    return copy.deepcopy(model, twins)


def _names_in(model: Any) -> dict[nn.Module, str]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    return {module: name for name, module in model.named_modules()}


def _read_exclusions(model: nn.Module, exclude: Any) -> set[nn.Module]:
    by_name, excluded = dict(model.named_modules(remove_duplicate=False)), set()
    is_one = isinstance(exclude, str | nn.Module) or not isinstance(exclude, Iterable)
    for entry in () if exclude is None else [exclude] if is_one else exclude:
        module = by_name.get(entry) if isinstance(entry, str) else entry
        if module is None or not any(module is own for own in by_name.values()):
            raise ValueError(f"exclude must hold modules of the model or their names, got {entry!r}")
        excluded |= set(module.modules())
    return excluded


def _has_hooks(module: nn.Module) -> bool:
    return any(getattr(module, name) for name in _HOOKS)  # PyTorch has no public way to ask


def _obstacle(module: nn.Module, holders: Counter[int]) -> str | None:
    if isinstance(module, _SPARSE):
        return "already block-sparse"
    if type(module) not in (*_PLAIN, *_TRANSPOSED):
        return f"a subclass, {type(module).__name__}"
    if _has_hooks(module):
        return "has hooks"
    if module.weight.is_meta or not module.weight.is_floating_point():
        return "has no real weights"
    return "shares a weight" if any(holders[id(weight)] > 1 for weight in module.parameters()) else None


def _read_kernel(module: nn.Module, name: str) -> Kernel:
    weight = module.weight.detach().cpu()
    weights = (weight.float() if weight.dtype == torch.bfloat16 else weight).flatten(2).numpy()
    if not module.transposed:
        return Kernel(weights.T, module.groups, name)
    by_group = weights.reshape(module.groups, -1, *weights.shape[1:])  # (group, input, output, tap)
    return Kernel(
        by_group.transpose(3, 1, 0, 2).reshape(weights.shape[2], -1, module.out_channels), module.groups, name
    )


def _geometry(module: nn.Module) -> dict[str, Any]:
    is_transposed = isinstance(module, (*_TRANSPOSED, BlocksparseConvTranspose))
    names = "kernel_size", "stride", "padding", "dilation", "padding_mode", *["output_padding"] * is_transposed
    return {name: getattr(module, name) for name in names} | {"bias": module.bias is not None, "device": "meta"}


def _filled(twin: nn.Module, weight: torch.Tensor, source: nn.Module) -> nn.Module:
    """The twin was made on the meta device, so that it drew no random numbers."""
    twin.weight = nn.Parameter(weight.detach().to(source.weight, copy=True), source.weight.requires_grad)
    twin.bias = copy.deepcopy(source.bias)
    return twin.train(source.training)


def _sparse_twin(module: nn.Module, kernel: Kernel, channel_map: ChannelMap, algorithm: str) -> nn.Module:
    kind = BlocksparseConvTranspose if module.transposed else BlocksparseConv
    pairs = channel_map.transposed().pair_channels()[::-1] if module.transposed else channel_map.pair_channels()
    weight = torch.from_numpy(np.ravel(kernel.filters_of(*pairs)))
    return _filled(kind(channel_map, **_geometry(module), algorithm=algorithm), weight, module)


def _stock_twin(module: Any) -> nn.Module:
    kinds, channel_map = _TRANSPOSED if isinstance(module, BlocksparseConvTranspose) else _PLAIN, module.channel_map
    channels, groups = (module.in_channels, module.out_channels), len(channel_map)
    is_grouped = not any(count % groups for count in channels) and channel_map == ChannelMap.grouped(*channels, groups)
    twin = kinds[len(module.kernel_size) - 1](*channels, groups=groups if is_grouped else 1, **_geometry(module))
    return _filled(twin, module.weight.view(twin.weight.shape) if is_grouped else module.dense_weight(), module)
