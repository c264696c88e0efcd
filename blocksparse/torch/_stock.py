"""The functions of `_functional` in PyTorch's own operations, which its ONNX exporters turn into standard nodes."""

import sys
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn import functional
from torch.utils._python_dispatch import _disable_current_modes

from ..core._standard import fixed_padding
from ..lut import Window
from ._runner import runner_at


def is_for_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def is_traced_for_onnx() -> bool:
    return (torch.jit.is_tracing() or torch.compiler.is_exporting()) and is_for_onnx()


def conv(
    images: Tensor, weight: Tensor, bias: Tensor | None, sides: Sequence[int], padding_mode: str, description: str
) -> Tensor:
    _, window, groups, *_ = runner_at(description).description
    if padding_mode != "zeros":
        images = functional.pad(images, sides, padding_mode)
    return convolve(images, zero_outside(weight, description), bias, window, groups or 1)


def conv_transpose(
    images: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    size: Sequence[Any] | None,
    stride: Sequence[int],
    growth: Sequence[int],
    description: str,
) -> Tensor:
    _, window, groups, *_ = runner_at(description).description
    weight, pairs = zero_outside(weight, description), window.padding_on(window.dilated_size)
    if size is None:
        axes = zip(pairs, window.dilated_size, stride, growth, strict=True)
        cuts = [(before, span - step - extra - before) for (before, _), span, step, extra in axes]
        return convolve_transposed(images, weight, bias, window, cuts, groups or 1)
    # A size may be known only at run time, so the largest result that the stride allows is cut down to it.
    cuts = [(before, after - step + 1) for (before, after), step in zip(pairs, stride, strict=True)]
    largest = convolve_transposed(images, weight, bias, window, cuts, groups or 1)
    return largest[(..., *(slice(length) for length in size[-window.rank :]))]


def linear(features: Tensor, weight: Tensor, bias: Tensor | None, description: str) -> Tensor:
    return functional.linear(features, zero_outside(weight, description), bias)


def zero_outside(weight: Tensor, description: str) -> Tensor:
    """The exporter folds only small constants, so a weight that is seen to hold its zeros is not masked again."""
    layout = runner_at(description).stock_layout()
    if not layout.has_outside:
        return weight
    outside, values = layout._outside, stored_values(weight)
    if values is not None and not values[outside].any():
        return weight
    if torch.jit.is_tracing():
        mask = constant(outside, weight)
    else:  # a program that is being decomposed cannot gain a tensor
        flags = {"value_ints": outside.ravel().astype(int).tolist()}
        mask = torch.onnx.ops.symbolic("Constant", (), flags, dtype=torch.int64, shape=[outside.size])
    mask = mask.to(weight.device, torch.bool).reshape(*outside.shape, *[1] * (weight.dim() - 2))
    return weight.masked_fill(mask, 0)


def convolve(images: Tensor, weight: Tensor, bias: Tensor | None, window: Window, groups: int) -> Tensor:
    pairs = fixed_padding(window) or _same_padding(window, images.shape[-window.rank :])
    padding = [0] * window.rank
    if all(isinstance(after, int) and before == after >= 0 for before, after in pairs):
        padding = [before for before, _ in pairs]
    else:
        images = _padded(images, pairs)
    stock = getattr(functional, f"conv{window.rank}d")
    return stock(images, weight, bias, window.strides, padding, window.dilations, groups)


def convolve_transposed(
    images: Tensor, weight: Tensor, bias: Tensor | None, window: Window, cuts: Sequence[tuple[int, int]], groups: int
) -> Tensor:
    """`cuts` are taken off each end of the positions that the taps reach. A negative one adds positions."""
    stock = getattr(functional, f"conv_transpose{window.rank}d")
    if all(before >= 0 and before - after < step for (before, after), step in zip(cuts, window.strides, strict=True)):
        padding, extras = [before for before, _ in cuts], [max(before - after, 0) for before, after in cuts]
        result = stock(images, weight, bias, window.strides, padding, extras, groups, window.dilations)
        return _padded(result, [(0, min(before - after, 0)) for before, after in cuts])
    sums = stock(images, weight, None, window.strides, 0, 0, groups, window.dilations)
    sums = _padded(sums, [(-before, -after) for before, after in cuts])
    return sums if bias is None else sums + bias.reshape(-1, *[1] * window.rank)


def stored_values(tensor: Tensor) -> NDArray[Any] | None:
    """Those of the parameter that a traced tensor stands for. None if it is computed, or if they cannot be found."""
    if isinstance(tensor, FunctionalTensor):
        tensor = torch._from_functional_tensor(tensor.elem)
    # PyTorch has no public way from a fake tensor to the real one. Without it, an export is still right.
    with suppress(AttributeError):
        converter = tensor.fake_mode.fake_tensor_converter
        known = converter.meta_converter.describer.lookup_tensor.items()
        tensor = next((real for real, key in known if converter.tensor_memo.get(key) is tensor), tensor)
    if type(tensor) is not nn.Parameter or tensor.is_meta:
        return None
    with _disable_current_modes(), _quietly():
        wide = torch.float64 if tensor.dtype == torch.float64 else torch.float32
        values: NDArray[Any] = tensor.detach().to("cpu", wide).numpy()
    return values


def constant(values: NDArray[Any], like: Tensor) -> Tensor:
    with _quietly():
        return torch.tensor(values, dtype=like.dtype, device=like.device)


def _quietly() -> AbstractContextManager[Any]:
    """TorchScript's tracer warns that values become constants, which is the aim."""
    return warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning)


def _same_padding(window: Window, size: Sequence[Any]) -> list[tuple[Any, Any]]:
    """As `Window.padding_on`, but with no comparison, which a trace would fix for the size that it sees."""
    axes = zip(size, window.dilated_size, window.strides, strict=True)
    totals = [span - 1 - (length - 1) % step for length, span, step in axes]
    totals = [total.clamp(min=0) if isinstance(total, Tensor) else torch.sym_max(total, 0) for total in totals]
    return [(total // 2, total - total // 2) for total in totals]


def _padded(images: Tensor, pairs: Sequence[tuple[Any, Any]]) -> Tensor:
    """With zeros. Negative padding crops."""
    sides = [side for pair in reversed(pairs) for side in pair]
    if not all(isinstance(side, int) for side in sides):
        return functional.pad(images, sides)
    if max(sides) > 0:
        images = functional.pad(images, [max(side, 0) for side in sides])
    if min(sides) < 0:
        images = images[(..., *(slice(max(-before, 0), min(after, 0) or None) for before, after in pairs))]
    return images
