"""The stock network in PyTorch, channels last, with its batch norms folded for inference. And ours, fused."""

from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from blocksparse.torch import densify, sparsify

from ..problem import Call
from ..torch_peers import configure
from .case import LEARNING_RATE, PASSES, Job, Step, answer_to, images
from .networks import pruned, steps_of
from .rewriting import folded, with_padding_taken_in

__all__ = ["build", "configure"]


class Network:
    def __init__(self, steps: list[Step]) -> None:
        self._steps = with_padding_taken_in(steps)
        self._weights = [[_channels_last(weight) for weight in step.weights] for step in self._steps]
        self.parameters = [weight.requires_grad_() for own in self._weights for weight in own[:2]]
        self._last_readers = {name: step.name for step in self._steps for name in step.inputs}

    def __call__(self, x: Any) -> Any:
        tensors = {"images": x}
        for step, weights in zip(self._steps, self._weights, strict=True):
            inputs = [
                (tensors.pop if self._last_readers[name] == step.name else tensors.get)(name) for name in step.inputs
            ]
            tensors[step.name] = x = _apply(step, weights, *inputs)
        return x


def _channels_last(array: Any) -> Any:
    tensor = torch.tensor(np.ascontiguousarray(array))
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def _apply(step: Step, weights: list[Any], x: Any, other: Any = None) -> Any:
    options = step.options
    # PyTorch pads both sides alike.
    (top, bottom), (left, right) = options.get("padding", [(0, 0)] * 2)
    if step.kind == "pad" or (step.kind == "conv" and (top, left) != (bottom, right)):
        x, top, left = functional.pad(x, (left, right, top, bottom)), 0, 0
    match step.kind:
        case "conv":
            return functional.conv2d(
                x, *weights, stride=options["strides"], padding=(top, left), groups=options["groups"]
            )
        case "max pool":
            return functional.max_pool2d(x, options["size"], options["strides"], (top, left), ceil_mode=bottom > top)
        case "batch norm":
            gamma, beta, mean, variance = weights
            return functional.batch_norm(x, mean, variance, gamma, beta, training=True, eps=options["epsilon"])
        case "relu" | "relu6":
            return getattr(functional, step.kind)(x, inplace=True)
        case "add":
            return x + other
        case "mean":
            return x.mean((2, 3))
        case "dense":
            return functional.linear(x, *weights)
    return x


class Modules(nn.Module):
    """The network as a user would write it."""

    def __init__(self, steps: list[Step]) -> None:
        super().__init__()
        self._steps = [step._replace(weights=[]) for step in with_padding_taken_in(steps)]
        self.layers = nn.ModuleDict({step.name: _module(step) for step in with_padding_taken_in(steps) if step.weights})

    def forward(self, x: Any) -> Any:
        tensors = {"images": x}
        for step in self._steps:
            inputs = [tensors[name] for name in step.inputs]
            tensors[step.name] = x = (
                self.layers[step.name](*inputs) if step.name in self.layers else _apply(step, [], *inputs)
            )
        return x


def _module(step: Step) -> nn.Module:
    options, (first, *_) = step.options, step.weights
    if step.kind == "batch norm":
        module = nn.BatchNorm2d(len(first), options["epsilon"])
    elif step.kind == "dense":
        module = nn.Linear(*first.shape[::-1])
    else:
        (top, bottom), (left, right) = options["padding"]
        is_even, groups = (top, left) == (bottom, right), options["groups"]
        sizes = groups * first.shape[1], len(first), options["size"], options["strides"], (top, left) if is_even else 0
        module = nn.Conv2d(*sizes, groups=groups, bias=False)
    for tensor, array in zip(module.state_dict().values(), step.weights, strict=False):
        tensor.copy_(torch.tensor(array))
    if step.kind == "conv" and not is_even:
        return nn.Sequential(nn.ZeroPad2d((left, right, top, bottom)), module)
    return module


def _build_ours(job: Job, is_pruned: bool) -> dict[str, Call]:
    """Its zeros are in the weights already, so that pruning leaves its values their size."""
    case = job.case
    model = Modules(pruned(case) if is_pruned else steps_of(job)).eval()
    model = sparsify(model, case.density, block=case.block, fuse=True, verbose=False) if is_pruned else model

    def call(module: nn.Module, batch: int) -> Call:
        x = torch.tensor(images(batch).transpose(0, 3, 1, 2)).contiguous()
        return Call(torch.inference_mode()(lambda: module(x)), lambda y: [y.numpy()])

    passes, stock = {name: batch for name, batch in PASSES.items() if not name.startswith("step")}, densify(model)
    answers = {answer_to(name): call(stock, batch) for name, batch in passes.items()}
    return answers | {name: call(model, batch) for name, batch in passes.items()}


def build(job: Job, name: str) -> dict[str, Call]:
    if name != "torch":
        return _build_ours(job, is_pruned=name.startswith("ours"))
    steps = steps_of(job)
    for_inference, for_training = Network(folded(steps)), Network(steps)
    optimizer = torch.optim.SGD(for_training.parameters, LEARNING_RATE)

    def call(pass_name: str, batch: int) -> Call:
        x, labels = _channels_last(images(batch).transpose(0, 3, 1, 2)), torch.arange(batch)

        def infer() -> Any:
            with torch.inference_mode():
                return for_inference(x)

        def step() -> Any:
            optimizer.zero_grad()
            loss = functional.cross_entropy(for_training(x), labels)
            loss.backward()
            optimizer.step()
            return loss.detach()[None]

        return Call(step if pass_name.startswith("step") else infer, lambda result: [result.numpy()])

    return {pass_name: call(pass_name, batch) for pass_name, batch in PASSES.items()}
