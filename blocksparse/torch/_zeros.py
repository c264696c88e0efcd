"""Keeps a module's `weight` zero outside its blocks, for whoever reads it.

The op reads only the blocks, but anyone may write the rest: an initializer, an optimizer, a loaded state. A write
through `.data` leaves no trace, so the zeros are restored at each reading rather than after each write.

| `weight` is | Its zeros come from |
|---|---|
| The module's own parameter | A fill in place, as it is read, saved, exported or trained |
| A tensor that `functional_call` lends | A copy, as it is read |
| What a hook assigns, as in `torch.nn.utils.prune` | A copy, as it is assigned |
| The result of parametrizations | A copy, as it is computed |
"""

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.hooks import unserializable_hook

from . import _functional, _ops
from ._runner import Runner


class ZerosOutside(nn.Module):
    """A subclass calls `_use` with its runner."""

    _has_outside: bool = False
    _own_weight = None
    _own_address = 0  # where its values lay when they were last filled
    _hooked_id = 0  # of the parameter whose gradient is masked; a copy of it has no hook, and another id

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        return self._with_zeros(value) if name == "weight" and self._has_outside and value is not None else value

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "parametrizations" and type(value) is nn.ModuleDict:
            value = _Parametrizations(self, value)
        elif name == "weight" and self._has_outside and self._fits(value) and not isinstance(value, nn.Parameter):
            value = _functional.zero_outside(value, self._description)
        super().__setattr__(name, value)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """A parameter with values outside the blocks is copied, since a dense module may still need them."""
        if name == "weight" and param is not None:
            if self._has_outside and param is not self._own_weight and self._fits(param) and self._is_dirty(param):
                param = nn.Parameter(_functional.zero_outside(param.detach(), self._description), param.requires_grad)
            self._own(param)
        super().register_parameter(name, param)

    def _use(self, runner: Runner) -> None:
        self._runner, self._description, self._has_outside = runner, runner.text, runner.stock_layout().has_outside
        if self._own_weight is not None:
            self._own(self._own_weight)

    def _take_over_weight(self) -> None:
        """After the attributes of a stock module have been put in place of this one's."""
        self._own(self._parameters.get("weight"))
        self._restore_zeros()
        if "weight" in vars(self):
            self.weight = vars(self)["weight"]

    def _weight_for_op(self) -> Any:
        """Inference need not pay for zeros that it does not read."""
        if "weight" not in self._parameters:
            if self._has_outside and self._own_weight is not None and not _is_traced():
                self._mask_gradient(self._own_weight)  # it is now what the weight is computed from
            return self.weight
        if self.training and torch.is_grad_enabled() and not _is_traced():
            self._restore_zeros()
        elif self._has_outside and _is_exported() and self._fits(self._own_weight):
            self._fill(self._own_weight)  # the program takes it, though it is traced on a stand-in
        return super().__getattr__("weight")

    def _with_zeros(self, weight: Any) -> Tensor:
        is_lent = weight is not self._own_weight
        if is_lent or torch.compiler.is_exporting():
            return _functional.zero_outside(weight, self._description)
        if torch.compiler.is_compiling():
            weight.data.masked_fill_(_functional.outside(weight.device, self._description), 0)
        elif _is_traced():
            return _functional.zero_outside(weight, self._description)
        else:
            self._restore_zeros()
        return weight

    def _restore_zeros(self) -> None:
        weight = self._own_weight
        if not self._has_outside or weight is not self._parameters.get("weight") or not self._fits(weight):
            return
        self._mask_gradient(weight)
        self._fill(weight)

    def _fill(self, weight: Tensor) -> None:
        if not _holds_values(weight):
            return
        with _disable_current_modes(), torch.inference_mode(weight.is_inference()):
            if weight.data_ptr() != self._own_address and self._is_dirty(weight):
                weight.data = weight.data.clone()  # after `weight.data = ...` the memory may be another module's
            self._own_address = weight.data_ptr()
            # Through `.data`, since a backward pass that has saved the weight would refuse a new version.
            weight.data.masked_fill_(self._runner.stock_layout().indices_on(weight.device).outside, 0)

    def _mask_gradient(self, weight: Tensor) -> None:
        """The op's own gradient is zero outside the blocks, but not that of other code that reads the weight."""
        is_trained = torch.is_grad_enabled() and weight.requires_grad and not weight.is_inference()
        if is_trained and self._hooked_id != id(weight):
            self._hooked_id = id(weight)
            weight.register_hook(unserializable_hook(partial(_masked_gradient, weakref.ref(self))))

    def _own(self, weight: Tensor | None) -> None:
        if weight is not self._own_weight:
            self.__dict__.update(_own_weight=weight, _hooked_id=0, _own_address=0)
        if weight is not None and weight.is_cuda and _holds_values(weight):
            if not self._runner.stock_layout().is_flat_filter:
                self._runner.stock_layout().indices_on(weight.device)  # a capture of the first call could not copy them
            self._own_address = self._own_address or weight.data_ptr()

    def _fits(self, weight: Any) -> bool:
        """The op refuses any other weight."""
        return isinstance(weight, Tensor) and weight.shape == self._weight_shape

    def _is_dirty(self, weight: Tensor) -> bool:
        if not _holds_values(weight) or (weight.is_cuda and torch.cuda.is_current_stream_capturing()):
            return False
        return bool((weight.detach().ne(0) & _functional.outside(weight.device, self._description)).any())

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        """`to` and its kin may put another parameter in the weight's place."""
        super()._apply(*arguments, **options)
        kept = next((own for own in self.parameters() if own is self._own_weight), None)
        self._own(self._parameters.get("weight", kept))
        return self

    def _save_to_state_dict(self, *arguments: Any) -> None:
        self._restore_zeros()
        super()._save_to_state_dict(*arguments)


class _Parametrizations(nn.ModuleDict):
    """Takes the place of the dictionary in which `torch.nn.utils.parametrize` keeps a module's parametrizations."""

    def __init__(self, owner: ZerosOutside, lists: nn.ModuleDict) -> None:
        super().__init__()
        self.__dict__["_owner"] = owner  # no child, or the tree of modules would have a cycle
        self.update(lists)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        super().add_module(name, module)
        if name == "weight" and module is not None:
            self.mask_hook = module.register_forward_hook(self._mask)

    def _mask(self, module: nn.Module, inputs: Any, weight: Tensor) -> Tensor:
        return _functional.zero_outside(weight, self._owner._description) if self._owner._has_outside else weight


def _masked_gradient(owner: "weakref.ref[ZerosOutside]", gradient: Tensor | None) -> Tensor | None:
    module = owner()
    if module is None or gradient is None or not module._fits(gradient):
        return gradient
    return _functional.zero_outside(gradient, module._description)


def _is_traced() -> bool:
    """By something that must see how a value is computed, or that forbids a write to a parameter."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or _ops.is_transformed()


def _is_exported() -> bool:
    return torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()


def _holds_values(weight: Tensor) -> bool:
    return type(weight) in (Tensor, nn.Parameter) and not weight.is_meta
