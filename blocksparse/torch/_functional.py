"""What the modules compute, on the ops of `_ops`.

Each function is also an op that consists of it. A tracer records that op, so its program still chooses for each call
what depends on shapes, autocast and gradients. For ONNX, the op consists of the function of the same name in `_stock`.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from . import _ops, _stock
from ._formats import in_format, is_channels_last
from ._runner import runner_at


def _op(schema: str) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    def register(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        name = _ops.library.define(function.__name__ + schema, tags=torch.Tag.pt2_compliant_tag)
        stock = getattr(_stock, function.__name__)

        def steps(*arguments: Any) -> Tensor:
            return (stock if _stock.is_for_onnx() else function)(*arguments)

        # The second key comes before the transforms of `torch.func`, which then meet the function's own steps.
        for key in "CompositeImplicitAutograd", "FuncTorchDynamicLayerFrontMode":
            _ops.library.impl(name, steps, key)
        op = getattr(torch.ops.blocksparse, name).default

        @wraps(function)
        def call(first: Tensor, *others: Any) -> Tensor:
            if torch.jit.is_tracing() and _stock.is_for_onnx():  # that exporter does not look into an op
                return stock(first, *others)
            is_traced = isinstance(first, Proxy) or torch.compiler.is_exporting() or torch.jit.is_tracing()
            return op(first, *others) if is_traced else function(first, *others)

        return call

    return register


@_op("(Tensor images, Tensor weight, Tensor? bias, int[] sides, str padding_mode, str description) -> Tensor")
def conv(
    images: Tensor, weight: Tensor, bias: Tensor | None, sides: Sequence[int], padding_mode: str, description: str
) -> Tensor:
    """`sides` is the padding as `torch.nn.functional.pad` lists it. Padding with zeros is in the description."""
    batch, weight = batch_and_weight(images, weight, len(sides) // 2)
    if padding_mode != "zeros":
        # PyTorch's padding moves the channels first: on a GPU always, which we undo, and on the CPU in some cases,
        # on which a model's `view` may rely.
        padded = torch.nn.functional.pad(batch, sides, padding_mode)
        keeps_format = batch.is_cuda or (images.dim() == batch.dim() == 4 and padding_mode != "circular")
        batch = in_format(padded, is_channels_last(batch)) if keeps_format else padded
    result = _ops.convolve(description, batch, weight, bias)
    return result if images.dim() == batch.dim() else result.squeeze(0)


@_op(
    "(Tensor images, Tensor weight, Tensor? bias, SymInt[]? size, int[] stride, int[] growth, "
    "str description) -> Tensor"
)
def conv_transpose(
    images: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    size: Sequence[int] | None,
    stride: Sequence[int],
    growth: Sequence[int],
    description: str,
) -> Tensor:
    """Unless `size` gives it, an axis of the result has `stride * length + growth` positions."""
    batch, weight = batch_and_weight(images, weight, len(stride))
    size = grown_size(batch, stride, growth) if size is None else list(size)[-len(stride) :]
    if any(length < 1 for length in size):
        raise ValueError(f"an input of shape {tuple(images.shape)} gives an output of size {size}, which is empty")
    result = _ops.convolve(description, batch, weight, bias, size)
    return result if images.dim() == batch.dim() else result.squeeze(0)


def grown_size(batch: Tensor, stride: Sequence[int], growth: Sequence[int]) -> list[int]:
    return [step * length + extra for step, length, extra in zip(stride, batch.shape[2:], growth, strict=True)]


@_op("(Tensor features, Tensor weight, Tensor? bias, str description) -> Tensor")
def linear(features: Tensor, weight: Tensor, bias: Tensor | None, description: str) -> Tensor:
    sequences, weight = batch_and_weight(as_sequences(features), weight, 1)
    return _ops.convolve(description, sequences, weight, bias).mT.reshape(*features.shape[:-1], len(weight))


def as_sequences(features: Tensor) -> Tensor:
    """(batch, features, positions), with the features last in memory."""
    return (features.flatten(1, -2) if features.dim() > 2 else features.reshape(-1, 1, features.shape[-1])).mT


@_op("(Tensor weight, str description) -> Tensor")
def zero_outside(weight: Tensor, description: str) -> Tensor:
    """A copy with zeros outside the blocks."""
    return torch.where(outside(weight.device, description), 0, weight)


def outside(device: torch.device, description: str) -> Tensor:
    """True outside the blocks. It broadcasts to the weight's shape."""
    return torch.ops.blocksparse.outside.default(torch.empty(0, device=device), description)


def batch_and_weight(images: Tensor, weight: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """The images with a batch axis, and both in the dtypes that autocast asks for."""
    if images.dim() not in (rank + 1, rank + 2):
        raise ValueError(
            f"input must have rank {rank + 2}, or {rank + 1} without a batch, for a kernel of {rank} axes, "
            f"got shape {tuple(images.shape)}"
        )
    kind = images.device.type
    if (
        kind != "meta"
        and torch.is_autocast_enabled(kind)
        and images.is_floating_point()
        and images.dtype != torch.float64
    ):
        images = images.to(torch.get_autocast_dtype(kind))
        weight = weight if weight.dtype == torch.float32 else weight.to(images.dtype)  # the op rounds float32
    return images.unsqueeze(0) if images.dim() == rank + 1 else images, weight


def _run_outside(like: Tensor, description: str) -> Tensor:
    return runner_at(description).stock_layout().indices_on(like.device).outside.clone()


def _fake_outside(like: Tensor, description: str) -> Tensor:
    outputs, inputs, *kernel_size = runner_at(description).stock_layout().shape
    return like.new_empty(outputs, inputs, *[1] * len(kernel_size), dtype=torch.bool)


_ops.library.define("outside(Tensor like, str description) -> Tensor", tags=torch.Tag.pt2_compliant_tag)
_ops.library.impl("outside", _run_outside, "CompositeExplicitAutograd")
torch.library.register_fake("blocksparse::outside", _fake_outside, lib=_ops.library)
