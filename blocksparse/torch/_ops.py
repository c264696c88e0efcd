"""The custom ops. A pass is linear in both its tensors, so each derivative is one of the three passes again."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.flop_counter import register_flop_formula

from ..core._c_api import VECTORS
from ..core._derivatives import gradient_pass
from ..core._epilogue import ACTIVATION_NAMES, Epilogue
from ._formats import in_format, is_channels_last
from ._runner import runner_at

# `image_size` is that of the result of bprop, and otherwise empty. `description` is the text of a `Description`.
library = torch.library.Library("blocksparse", "DEF")
library.define(
    "convolve(Tensor source, Tensor operand, Tensor? bias, SymInt[] image_size, str pass_name, str description) "
    "-> Tensor",
    tags=torch.Tag.pt2_compliant_tag,
)
# The whole epilogue, on prepared weights. It has no derivative.
library.define(
    "infer(Tensor source, Tensor weight, Tensor? residual, Tensor?[] vectors, SymInt[] image_size, int activation, "
    "float slope, float epsilon, str description) -> Tensor",
    tags=torch.Tag.pt2_compliant_tag,
)
_PLAIN = (Tensor, torch.nn.Parameter)
_convolve, _infer = torch.ops.blocksparse.convolve.default, torch.ops.blocksparse.infer.default


def convolve(
    description: str, images: Tensor, weight: Tensor, bias: Tensor | None, image_size: Sequence[int] = ()
) -> Tensor:
    """The forward pass, or with `image_size` the transposed one."""
    if not needs_derivatives(images, weight, bias):
        return infer(description, images, weight, Epilogue({"bias": bias}), image_size)
    if weight.dtype == torch.float32 and images.dtype in (torch.float16, torch.bfloat16):
        weight = weight.to(images.dtype)
    return _pass(images, weight, bias, image_size, "bprop" if image_size else "fprop", description)


def infer(
    description: str, images: Tensor, weight: Tensor, epilogue: Epilogue, image_size: Sequence[int] = ()
) -> Tensor:
    numbers = ACTIVATION_NAMES.index(epilogue.activation), epilogue.negative_slope, epilogue.epsilon
    tensors = _named(images, weight, residual=epilogue.residual, **epilogue.vectors)
    if _is_unobserved(*tensors.values()):  # the dispatcher would cost a small layer as much as its kernel
        return runner_at(description).run("bprop" if image_size else "fprop", tensors, image_size, numbers, True)
    vectors = [epilogue.vectors.get(name) for name in VECTORS]
    return _infer(images, weight, epilogue.residual, vectors, image_size, *numbers, description)


def needs_derivatives(*tensors: Tensor | None) -> bool:
    is_recorded = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
    return is_recorded or is_transformed()


def is_transformed() -> bool:
    """By `torch.func` or forward-mode autograd. PyTorch has no public way to ask."""
    return bool(torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0)


def _is_unobserved(*tensors: Tensor | None) -> bool:
    """Plain tensors on the CPU, and no compiler, tracer, profiler or mode that must see the op."""
    return (
        not torch.compiler.is_compiling()
        and not (torch.jit.is_tracing() or torch.autograd._profiler_enabled() or torch._C._len_torch_dispatch_stack())
        and not torch.overrides.has_torch_function(tensors)
        and all(own is None or (type(own) in _PLAIN and own.is_cpu and not own.is_neg()) for own in tensors)
    )


def _pass(*arguments: Any) -> Tensor:
    return _transformable_pass(*arguments) if is_transformed() else _convolve(*arguments)


@torch._disable_dynamo  # `torch.compiler.disable` would import the whole compiler with this file
def _transformable_pass(*arguments: Any) -> Tensor:
    """The compiler would look past the function's own derivatives, and drop a tangent in silence."""
    return _Transformable.apply(*arguments)


def _refuse_tangents(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A graph that holds these ops themselves would drop them in silence."""
    if forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(own).tangent is not None for own in tensors.values()
    ):
        _no_derivative()
    return tensors


def _named(source: Tensor, operand: Tensor, **others: Tensor | None) -> dict[str, Tensor]:
    return {"source": source, "operand": operand} | {name: own for name, own in others.items() if own is not None}


def _run_convolve(
    source: Tensor, operand: Tensor, bias: Any, image_size: Any, pass_name: str, description: str
) -> Tensor:
    return runner_at(description).run(pass_name, _refuse_tangents(_named(source, operand, bias=bias)), image_size)


def _fake_convolve(
    source: Tensor, operand: Tensor, bias: Any, image_size: Any, pass_name: str, description: str
) -> Tensor:
    _, shape, strides = runner_at(description).describe(pass_name, _named(source, operand, bias=bias), image_size)
    return source.new_empty_strided(shape, strides)


def _run_infer(source: Tensor, weight: Tensor, residual: Any, vectors: Any, image_size: Any, *rest: Any) -> Tensor:
    tensors = _named(source, weight, residual=residual, **dict(zip(VECTORS, vectors, strict=True)))
    return runner_at(rest[3]).run(
        "bprop" if image_size else "fprop", _refuse_tangents(tensors), image_size, rest[:3], prepare=True
    )


def _fake_infer(source: Tensor, weight: Tensor, residual: Any, vectors: Any, image_size: Any, *rest: Any) -> Tensor:
    tensors = _named(source, weight, residual=residual, **dict(zip(VECTORS, vectors, strict=True)))
    _, shape, strides = runner_at(rest[3]).describe("bprop" if image_size else "fprop", tensors, image_size)
    return source.new_empty_strided(shape, strides)


def _keep_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    source, operand, bias, ctx.image_size, ctx.pass_name, description = inputs
    ctx.runner = runner_at(description)  # held, since the graph may outlive its module
    ctx.bias_dtype = None if bias is None else bias.dtype
    ctx.save_for_backward(source, operand)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    source, operand = ctx.saved_tensors
    if not is_transformed():
        gradient = in_format(gradient, is_channels_last(source))  # once for both passes

    def gradient_of(index: int) -> Tensor:
        name, first, second = gradient_pass(ctx.pass_name, index, source, operand, gradient)
        return _pass(first, second, None, source.shape[2:] if name == "bprop" else (), name, ctx.runner.text)

    of_tensors = [gradient_of(index) if ctx.needs_input_grad[index] else None for index in (0, 1)]
    of_bias = None
    if ctx.bias_dtype is not None and ctx.needs_input_grad[2]:
        wide = torch.promote_types(gradient.dtype, torch.float32)
        of_bias = gradient.sum([0, *range(2, gradient.dim())], dtype=wide).to(ctx.bias_dtype)
    return *of_tensors, of_bias, None, None, None


def _no_derivative(*_: Any) -> None:
    raise RuntimeError(
        "this block-sparse convolution was traced without the derivative that is asked of it; take that of the "
        "module, or trace it again with gradients enabled"
    )


def _map(info: Any, axes: Sequence[int | None], *arguments: Any) -> tuple[Tensor, int]:
    """The mapped axis of images folds into the batch. Mapped weights, and the filter gradient, need a loop."""
    tensors, rest = arguments[:3], arguments[3:]
    if axes[0] is not None and axes[1] is None and axes[2] is None and rest[1] != "updat":
        images = tensors[0].movedim(axes[0], 0)
        return _pass(images.flatten(0, 1), *arguments[1:]).unflatten(0, images.shape[:2]), 0
    slices = (
        [own] * info.batch_size if axis is None else own.unbind(axis) for own, axis in zip(tensors, axes, strict=False)
    )
    return torch.stack([_pass(*own, *rest) for own in zip(*slices, strict=True)]), 0


class _Transformable(torch.autograd.Function):
    """An op's own derivative serves only the reverse mode, and `torch.compile` takes no function with more."""

    forward, backward, vmap = (
        staticmethod(lambda *arguments: _convolve(*arguments)),
        staticmethod(_backward),
        staticmethod(_map),
    )

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _keep_for_backward(ctx, inputs, output)
        ctx.save_for_forward(*inputs[:2])

    @staticmethod
    def jvp(ctx: Any, of_source: Tensor, of_operand: Tensor, of_bias: Tensor | None, *_: Any) -> Tensor:
        (source, operand), rest = ctx.saved_tensors, (ctx.image_size, ctx.pass_name, ctx.runner.text)
        return _pass(of_source, operand, of_bias, *rest) + _pass(source, of_operand, None, *rest)


def _flops(output_shape: Sequence[int], description: str) -> int:
    """Each weight of a block serves once at each position of the forward pass's output."""
    return 2 * output_shape[0] * math.prod(output_shape[2:]) * runner_at(description).weight_count


@register_flop_formula(torch.ops.blocksparse.convolve)
def _flops_of_convolve(source: Any, operand: Any, bias: Any, size: Any, name: str, text: str, *, out_shape: Any) -> int:
    """A formula gets shapes in place of tensors."""
    return _flops({"fprop": out_shape, "bprop": source, "updat": operand}[name], text)


@register_flop_formula(torch.ops.blocksparse.infer)
def _flops_of_infer(
    source: Any, weight: Any, residual: Any, vectors: Any, size: Any, *rest: Any, out_shape: Any
) -> int:
    return _flops(source if size else out_shape, rest[3])


for _op, _run, _fake in (_convolve, _run_convolve, _fake_convolve), (_infer, _run_infer, _fake_infer):
    for _device in ("CPU", "CUDA"):
        library.impl(_op, _run, _device)
    torch.library.register_fake(_op, _fake, lib=library)
torch.library.register_autograd(_convolve, _backward, setup_context=_keep_for_backward, lib=library)
torch.library.register_autograd(_infer, _no_derivative, lib=library)
# `torch.func` may meet the ops in a traced graph. This key comes before its transforms.
library.impl(_convolve, _transformable_pass, "FuncTorchDynamicLayerFrontMode")
library.impl(_infer, _no_derivative, "FuncTorchDynamicLayerFrontMode")
