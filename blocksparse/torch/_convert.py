"""Back to stock modules, and from a saved state to the sparse model that it belongs to."""

from collections.abc import Mapping
from typing import Any

from torch import fx, nn

from ..core._algorithms import read_algorithm
from . import _saved_maps
from ._copies import copy_of
from ._fused import Fused, can_be_fused, fused_twin
from ._masked import MASK, is_masked, masked_twin, unmasked_twin
from ._tracing import trace
from ._twins import SPARSE, STOCK, as_convolution, current_weight, difference, sparse_twin, stock_twin, with_twins


def densify(model: nn.Module) -> Any:
    """A copy of the model of stock modules alone, with the same results.

    >>> from blocksparse import ChannelMap
    >>> from blocksparse.torch import BlocksparseConv
    >>> densify(BlocksparseConv(ChannelMap.grouped(8, 4, groups=2), 3))
    Conv2d(8, 4, kernel_size=(3, 3), stride=(1, 1), groups=2)
    """
    model, _ = copy_of(check_model(model))
    twins = {own: stock_twin(own, name) for name, own in model.named_modules() if isinstance(own, SPARSE)}
    twins |= {own: unmasked_twin(own) for own in list(model.modules()) if is_masked(own)}
    twins |= {own: object.__new__(own._plain_class) for own in model.modules() if isinstance(own, Fused)}
    return with_twins(model, twins)


def restore(model: nn.Module, state_dict: Mapping[str, Any], *, fuse: bool = False, algorithm: str = "auto") -> Any:
    """A copy of a dense model, made into the sparse one whose `state_dict` this is: its modules, maps and weights.

    A state does not say whether its model was fused, so give `fuse` and `algorithm` as they were.

    >>> from blocksparse.torch import sparsify
    >>> sparse = sparsify(nn.Conv2d(64, 64, 3), density=0.25, verbose=False)
    >>> restore(nn.Conv2d(64, 64, 3), sparse.state_dict()).channel_map
    ChannelMap(4 blocks, 64 -> 64 channels, density 0.25)
    """
    check_model(model)
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict must be what a model's state_dict() returns, got {type(state_dict).__name__}")
    (model, _), twins = copy_of(model), {}
    for name, module in model.named_modules():
        mask = state_dict.get(f"{name}.{MASK}".removeprefix("."))
        if mask is not None and not difference(module) and mask.shape == current_weight(module).shape:
            twins[module] = masked_twin(module, mask)
        saved = state_dict.get(f"{name}._extra_state".removeprefix("."))
        if saved is None or not isinstance(module, STOCK) or isinstance(module, SPARSE):
            continue
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            continue  # a subclass with a state of its own
        channel_map = _saved_maps.read(saved).channel_map
        theirs, ours = ((own.in_channels, own.out_channels) for own in (channel_map, as_convolution(module)))
        if reason := difference(module) or (theirs != ours and f"has the channels {ours}, not {theirs}"):
            raise ValueError(f"module {name!r} was saved block-sparse, and cannot be made so here: {reason}")
        twins[module] = sparse_twin(module, channel_map, read_algorithm(algorithm))
    twins |= {root: fused_twin(root) for root, _ in (fusable_parts(model) if fuse else ())}
    sparse = with_twins(model, twins)
    sparse.load_state_dict(state_dict, assign=any(own.is_meta for own in sparse.parameters()))
    return sparse


def fusable_parts(module: nn.Module) -> list[tuple[nn.Module, fx.Graph]]:
    """The largest parts with layers in them that can be traced, and their traces in evaluation mode."""
    if isinstance(module, STOCK) or not any(isinstance(own, STOCK) for own in module.modules()):
        return []
    if can_be_fused(module) and (traced := trace(module, training=False)):
        return [(module, traced)]
    return list(dict(part for child in module.children() for part in fusable_parts(child)).items())


def check_model(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    return model
