"""From a model of stock convolutions to one of block-sparse modules, and back."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..core._algorithms import read_algorithm
from ..pruning import Kernel, LayerReport, Pruning, Report
from ..pruning._measurements import hold_out
from ..pruning._settings import read_settings
from . import _saved_maps
from ._calibration import Calibration, calibrate_modules, measure_modules, samples_for
from ._copies import copy_of
from ._image_sizes import count_positions
from ._state import evaluating
from ._twins import (
    SPARSE,
    STOCK,
    current_weight,
    difference,
    is_plain,
    obstacle,
    sparse_twin,
    stock_twin,
    tensors_of,
    with_twins,
)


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
    _check_model(model)
    excluded = _read_exclusions(model, exclude)
    if calibrates:
        samples, held_out = hold_out(samples_for(model, calibration))
    model, excluded = copy_of(model, excluded)  # whose weights may change
    names = {module: name for name, module in model.named_modules()}
    holders = Counter(id(tensor) for module in names for tensor in tensors_of(module))
    found = [module for module in names if isinstance(module, (*STOCK, *SPARSE))]
    reasons = {module: "excluded" if module in excluded else obstacle(module, holders) for module in found}
    kernels = {module: _read_kernel(module, names[module]) for module in found if reasons[module] is None}
    calibrated = Calibration()
    if calibrates:
        plain = {module: kernel for module, kernel in kernels.items() if is_plain(module)}
        with evaluating(model):
            calibrated = calibrate_modules(model, plain, samples, settings, verbose)
        kernels = {module: _read_kernel(module, names[module]) for module in kernels}
        calibrated.reasons |= dict.fromkeys(kernels.keys() - plain, "calibration takes no hooks or computed weights")
        pruning = Pruning(None, pruning.block)
    others = [module for module in kernels if module not in calibrated.choices]
    # Without a density, every grouped layer is converted.
    may_gain = [own for own in others if pruning.density < 1 or (own.groups == 1 and not kernels[own].matrix().all())]
    positions = {kernels[module]: count for module, count in count_positions(model, may_gain).items()}
    chosen = pruning.choose([kernels[own] for own in others], positions=positions)
    choices = calibrated.choices | dict(zip(others, chosen, strict=True))

    twins, rows = {}, []
    for module in found:
        share = module.channel_map.density if isinstance(module, SPARSE) else 1 / module.groups
        flops, choice = calibrated.flops.get(module), choices.get(module)
        row = LayerReport(names[module], share, 1.0, flops, flops, **calibrated.figures.get(module, {}))
        if choice and choice.why_dense is None:
            twins[module] = sparse_twin(module, choice.channel_map, algorithm)
            kept = choice.channel_map.density
            after = flops and round(flops * kept / share)
            row = replace(row, density=kept, norm_kept=choice.norm_kept, flops_after=after, regrouped=choice.regrouped)
        else:
            row = replace(row, skipped=calibrated.reasons.get(module, choice.why_dense) if choice else reasons[module])
        rows.append(row)
    sparse = with_twins(model, twins)
    report = Report(tuple(rows), measure_modules(original, sparse, held_out) if calibrates else None)
    if verbose:
        print(report)
    return (sparse, report) if return_report else sparse


def densify(model: nn.Module) -> Any:
    """A copy of the model of stock modules alone, with the same results.

    >>> from blocksparse import ChannelMap
    >>> from blocksparse.torch import BlocksparseConv
    >>> densify(BlocksparseConv(ChannelMap.grouped(8, 4, groups=2), 3))
    Conv2d(8, 4, kernel_size=(3, 3), stride=(1, 1), groups=2)
    """
    _check_model(model)
    model, _ = copy_of(model)
    found = {module: name for name, module in model.named_modules() if isinstance(module, SPARSE)}
    return with_twins(model, {module: stock_twin(module, name) for module, name in found.items()})


def restore(model: nn.Module, state_dict: Mapping[str, Any], *, algorithm: str = "auto") -> Any:
    """A copy of a dense model, made into the sparse one whose `state_dict` this is: its modules, maps and weights.

    >>> sparse = sparsify(nn.Conv2d(64, 64, 3), density=0.25, verbose=False)
    >>> restore(nn.Conv2d(64, 64, 3), sparse.state_dict()).channel_map
    ChannelMap(4 blocks, 64 -> 64 channels, density 0.25)
    """
    _check_model(model)
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict must be what a model's state_dict() returns, got {type(state_dict).__name__}")
    (model, _), twins = copy_of(model), {}
    for name, module in model.named_modules():
        saved = state_dict.get(f"{name}._extra_state".removeprefix("."))
        if saved is None or not isinstance(module, STOCK) or isinstance(module, SPARSE):
            continue
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            continue  # a subclass with a state of its own
        channel_map = _saved_maps.read(saved).channel_map
        theirs, ours = ((own.in_channels, own.out_channels) for own in (channel_map, module))
        if reason := difference(module) or (theirs != ours and f"has the channels {ours}, not {theirs}"):
            raise ValueError(f"module {name!r} was saved block-sparse, and cannot be made so here: {reason}")
        twins[module] = sparse_twin(module, channel_map, read_algorithm(algorithm))
    sparse = with_twins(model, twins)
    sparse.load_state_dict(state_dict, assign=any(own.is_meta for own in sparse.parameters()))
    return sparse


def _check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def _read_exclusions(model: nn.Module, exclude: Any) -> set[nn.Module]:
    by_name, excluded = dict(model.named_modules(remove_duplicate=False)), set()
    is_one = isinstance(exclude, str | nn.Module) or not isinstance(exclude, Iterable)
    for entry in () if exclude is None else [exclude] if is_one else exclude:
        module = by_name.get(entry) if isinstance(entry, str) else entry
        if module is None or not any(module is own for own in by_name.values()):
            raise ValueError(f"exclude must hold modules of the model or their names, got {entry!r}")
        excluded |= set(module.modules())
    return excluded


def _read_kernel(module: nn.Module, name: str) -> Kernel:
    weight = current_weight(module).detach().cpu()
    weights = (weight.float() if weight.dtype == torch.bfloat16 else weight).flatten(2).numpy()
    if not module.transposed:
        return Kernel(weights.T, module.groups, name)
    by_group = weights.reshape(module.groups, -1, *weights.shape[1:])  # (group, input, output, tap)
    return Kernel(
        by_group.transpose(3, 1, 0, 2).reshape(weights.shape[2], -1, module.out_channels), module.groups, name
    )
