"""Puts a block-sparse module in a stock one's place, or the reverse.

A twin takes over all that its module has: parameters, hooks, parametrizations, children and users' own attributes.
"""

from collections import Counter
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from ..lut import ChannelMap
from ._copies import copy_with
from ._linear import BlocksparseLinear
from ._modules import BY_RANK, BlocksparseConv, BlocksparseConvTranspose

# By rank, from 1.
_PLAIN = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
CONVOLUTIONS = (*_PLAIN, *_TRANSPOSED)
STOCK = (*CONVOLUTIONS, nn.Linear)
SPARSE = (BlocksparseConv, BlocksparseConvTranspose, BlocksparseLinear)

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_WEIGHT_HOOKS = (BasePruningMethod, SpectralNorm, WeightNorm)
# What only a block-sparse module has among its own attributes.
_SPARSE_STATE = {
    *("algorithm", "_channel_map", "_description", "_growth", "_runner", "_strides", "_weight_shape"),
    *("_has_outside", "_hooked_id", "_own_address", "_own_weight", "_program"),
}
_NOT_OF_LINEAR = ("in_channels", "out_channels", "groups", "transposed")


def as_convolution(module: nn.Module) -> Any:
    """A convolution itself, and for a `Linear` module the attributes of one without image axes."""
    if not isinstance(module, nn.Linear):
        return module
    channels = {"in_channels": module.in_features, "out_channels": module.out_features}
    return SimpleNamespace(**channels, groups=1, transposed=False, kernel_size=(), padding_mode="zeros")


def is_our_class(module: nn.Module) -> bool:
    """As against a user's subclass of it, or one with a replaced method."""
    kinds = *SPARSE, *BY_RANK[BlocksparseConv], *BY_RANK[BlocksparseConvTranspose]
    return parametrize.type_before_parametrizations(module) in kinds and not _replaced_method(module)


def has_own_hooks(module: nn.Module) -> bool:
    """Forward ones, other than those that compute a weight."""
    count = len(module._forward_hooks) + len(module._forward_pre_hooks) - len(_weight_hooks(module))
    return count > 0 and not isinstance(module, parametrize.ParametrizationList)


def tensors_of(module: nn.Module) -> list[Tensor]:
    """Those that the module itself holds."""
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]


def is_plain(module: nn.Module) -> bool:
    """Whether its parameters are all that decides its results. PyTorch has no public way to ask for hooks."""
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return not any(hooks) and not parametrize.is_parametrized(module) and "weight" in module._parameters


def current_weight(module: nn.Module) -> Any:
    """The weight that the next call in evaluation would use. What a hook left there may be older than its sources."""
    modes = {own: own.training for own in module.modules()}
    try:
        with torch.no_grad():
            module.eval()  # or a spectral norm would take a step
            for hook in _weight_hooks(module):
                hook(module, ())
            return module.weight
    finally:
        for own, mode in modes.items():
            own.training = mode


def difference(module: nn.Module) -> str | None:
    """How a stock module may compute something else than its twin would."""
    kind = parametrize.type_before_parametrizations(module)
    if kind not in STOCK:
        return f"a subclass, {kind.__name__}"
    if replaced := _replaced_method(module):
        return f"its {replaced} was replaced"
    if taken := (_SPARSE_STATE | {"channel_map", "dense_weight"}).intersection(dir(module)):
        return f"has an attribute {min(taken)} of its own"
    if "weight" in vars(module) and not _weight_hooks(module):
        return "its weight is set from outside"
    return None


def obstacle(module: nn.Module, holders: Counter[int]) -> str | None:
    """Why a convolution must stay as it is. `holders` counts the modules that hold each tensor, by its id."""
    if isinstance(module, SPARSE):
        return None if is_our_class(module) and is_plain(module) else "already block-sparse"
    if reason := difference(module):
        return reason
    weight = current_weight(module)
    if (
        type(weight) not in (Tensor, nn.Parameter)
        or weight.dtype not in _DTYPES
        or weight.is_meta
        or not weight.numel()
    ):
        return "has no real weights"
    if weight.device.type not in ("cpu", "cuda") or weight.layout != torch.strided:
        return "its weight is no dense tensor on the CPU or on CUDA"
    if any(holders[id(own)] > 1 for part in module.modules() for own in tensors_of(part)):
        return "shares a weight"
    try:  # a small module of the same geometry shows whether ours take it
        rank = len(_empty_twin(module, ChannelMap.depthwise(1), 1, "auto").kernel_size)
    except ValueError as problem:
        return str(problem)
    own = as_convolution(module)
    rows, columns = (own.in_channels, own.out_channels)[:: 1 if own.transposed else -1]
    if rank != weight.dim() - 2 or weight.shape != (rows, columns // own.groups, *own.kernel_size):
        return "its attributes do not describe its weight"
    return None


def sparse_twin(module: nn.Module, channel_map: ChannelMap, algorithm: str) -> nn.Module:
    """Still without the module's state, which `with_twins` gives it."""
    return _empty_twin(module, channel_map, as_convolution(module).groups, algorithm)


def stock_twin(module: nn.Module, name: str) -> nn.Module:
    """Likewise. It settles the module's zeros first, since nothing will keep them afterwards."""
    if not is_our_class(module):
        raise ValueError(
            f"module {name!r} is a subclass or has a replaced method; its weight and attributes suit a stock module"
        )
    weight = current_weight(module)
    if module._has_outside and "weight" not in module._parameters:
        fix_weight(module, weight)
    elif module._has_outside:
        module._parameters["weight"].data = weight.data
    if isinstance(module, nn.Linear):
        return empty_stock(nn.Linear, module)
    return empty_stock((_TRANSPOSED if module.transposed else _PLAIN)[len(module.kernel_size) - 1], module)


def empty_stock(kind: Any, module: nn.Module) -> nn.Module:
    """Of a class that takes the stock arguments, with the module's own."""
    if isinstance(module, nn.Linear):
        return kind(module.in_features, module.out_features, device="meta")
    return kind(module.in_channels, module.out_channels, groups=module.groups, **_geometry(module))


def with_twins(model: nn.Module, twins: Mapping[nn.Module, nn.Module]) -> Any:
    """The model with each twin wherever its module was. It takes over the model's tensors, so pass a copy."""
    states = [
        {name: value for name, value in vars(module).items() if name not in (*_SPARSE_STATE, "_compiled_call_impl")}
        for module in twins
    ]
    memo = {id(module): twin for module, twin in twins.items()}
    model, states = copy_with((model, states), model, memo, lambda tensor: tensor)
    for twin, state in zip(twins.values(), states, strict=True):
        _fill(twin, state)
    return model


def _fill(twin: nn.Module, state: dict[str, Any]) -> None:
    lists = state["_modules"].get("parametrizations", {})
    for name in lists:  # this gives the twin the class and the properties of a parametrized module
        if getattr(twin, name, None) is None:
            setattr(twin, name, nn.Parameter(torch.empty(0)))
        parametrize.register_parametrization(twin, name, nn.Identity(), unsafe=True)
    vars(twin).update(
        {name: state[name] for name in state if type(twin) is not nn.Linear or name not in _NOT_OF_LINEAR}
    )
    if lists:
        if hook := vars(lists).get("mask_hook"):
            hook.remove()
        twin.parametrizations = nn.ModuleDict(lists)
        twin.parametrizations.training = lists.training
    if isinstance(twin, SPARSE):
        twin._take_over_weight()


def _empty_twin(module: nn.Module, channel_map: ChannelMap, groups: int, algorithm: str) -> nn.Module:
    if isinstance(module, nn.Linear):
        return BlocksparseLinear(channel_map, bias=False, device="meta", algorithm=algorithm)
    kind = BlocksparseConvTranspose if module.transposed else BlocksparseConv
    return kind(channel_map, **_geometry(module), groups=groups, algorithm=algorithm)


def _geometry(module: nn.Module) -> dict[str, Any]:
    """On the meta device a module draws no random numbers."""
    names = "kernel_size", "stride", "padding", "dilation", "padding_mode", *["output_padding"] * module.transposed
    return {name: getattr(module, name) for name in names} | {"bias": False, "device": "meta"}


def _weight_hooks(module: nn.Module) -> list[Any]:
    return [hook for hook in module._forward_pre_hooks.values() if isinstance(hook, _WEIGHT_HOOKS)]


def _replaced_method(module: nn.Module) -> str | None:
    methods = (name for name, value in vars(module).items() if callable(value) and hasattr(type(module), name))
    return next((name for name in methods if name != "_compiled_call_impl"), None)


def fix_weight(module: nn.Module, weight: Tensor) -> None:
    """Makes a computed weight a parameter, since its sources would fill the zeros again."""
    trains = any(own.requires_grad for name, own in module.named_parameters() if "weight" in name)
    if parametrize.is_parametrized(module, "weight"):
        del module.parametrizations["weight"]
        if not module.parametrizations:
            del module.parametrizations
    for key, hook in list(module._forward_pre_hooks.items()):
        if isinstance(hook, _WEIGHT_HOOKS) and "weight" in (vars(hook).get("name"), vars(hook).get("_tensor_name")):
            hook.remove(module)
            del module._forward_pre_hooks[key]
    vars(module).pop("weight", None)
    module._buffers.pop("weight", None)
    module._parameters["weight"] = nn.Parameter(weight, trains)
