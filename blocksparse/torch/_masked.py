"""Stock modules whose weights are held to the blocks of the int8 kernels.

They run at dense speed. The gain comes once the model is exported to ONNX, quantised and compiled.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ._twins import current_weight, empty_stock, fix_weight

MASK = "int8_mask"  # a buffer of the weight's shape, which is true inside the blocks


class Masked(nn.Module):
    _version = 1  # which a state_dict records

    def _masked_weight(self) -> Tensor:
        return self.weight * getattr(self, MASK)


class _MaskedConv(Masked):
    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self._masked_weight(), self.bias)


class MaskedConv1d(_MaskedConv, nn.Conv1d):
    pass


class MaskedConv2d(_MaskedConv, nn.Conv2d):
    pass


class MaskedConv3d(_MaskedConv, nn.Conv3d):
    pass


class MaskedLinear(Masked, nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.linear(input, self._masked_weight(), self.bias)


_MASKED = {nn.Conv1d: MaskedConv1d, nn.Conv2d: MaskedConv2d, nn.Conv3d: MaskedConv3d, nn.Linear: MaskedLinear}
_STOCK = {masked: stock for stock, masked in _MASKED.items()}


def masked_twin(module: nn.Module, mask: Any) -> nn.Module:
    """Gives a stock module its mask and its zeros. The twin is still without that state, which `with_twins` adds."""
    weight = current_weight(module)
    module.register_buffer(MASK, torch.as_tensor(mask, dtype=torch.bool, device=weight.device).reshape(weight.shape))
    if "weight" in module._parameters:
        weight.data = weight.data * getattr(module, MASK)
    return empty_stock(_MASKED[parametrize.type_before_parametrizations(module)], module)


def is_masked(module: nn.Module) -> bool:
    return parametrize.type_before_parametrizations(module) in _STOCK


def unmasked_twin(module: nn.Module) -> nn.Module:
    """The reverse. The zeros stay in the weight, until it is trained."""
    weight = current_weight(module).detach() * getattr(module, MASK)
    twin = empty_stock(_STOCK[parametrize.type_before_parametrizations(module)], module)
    delattr(module, MASK)
    if "weight" in module._parameters:
        module.weight.data = weight
    else:
        fix_weight(module, weight)
    return twin
