"""What `blocksparse.torch` costs over the bare C API on each layer, and what it gains on a ResNeXt-50 training step."""

import argparse
import sys
from functools import partial
from typing import Any

import torch
from torch import nn

from blocksparse.core import PreparedWeights, _c_api
from blocksparse.torch import BlocksparseConv, BlocksparseConvTranspose, _runner, sparsify
from blocksparse.torch._formats import in_format

from .layers import Layer, main_layers
from .timing import medians


@torch.inference_mode()
def time_layer(layer: Layer, batch: int) -> list[float]:
    """The bare call has its descriptor, its result and its packed weights ready, and runs on the same threads."""
    kind: Any = BlocksparseConvTranspose if layer.transposed else BlocksparseConv
    padding = [max(sides) for sides in layer.padding]
    module = kind(layer.channel_map, layer.filter_size, layer.stride, padding, dilation=layer.dilation, bias=False)
    images = torch.randn(batch, *layer.image_size, module.in_channels).movedim(-1, 1)
    wanted, runner, prepared = module(images), module._runner, PreparedWeights()
    result, layout = torch.full_like(wanted, torch.nan), next(iter(runner._calls.values()))
    call, images = _c_api.Call.from_buffer_copy(layout.call), in_format(images, layout.channels_last)
    flat = runner.stock_layout().gather(module.weight)
    call.source.data, call.operand.data, call.result.data = (own.data_ptr() for own in (images, flat, result))
    call.threads, call.prepared = _c_api.Threads(torch.get_num_threads(), None, *_runner._pool()), prepared.handle
    seconds = medians([partial(_c_api.core().bs_run, runner._core.handle, call), partial(module, images)], 31, turn=7)
    torch.testing.assert_close(result, wanted)
    return seconds


class Unit(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *(normalised(inputs, width, 1), nn.ReLU(inplace=True)),
            *(normalised(width, width, 3, stride, groups=32), nn.ReLU(inplace=True)),
            normalised(width, 2 * width, 1),
        )
        self.shortcut = nn.Identity() if inputs == 2 * width else normalised(inputs, 2 * width, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.branch(x) + self.shortcut(x)).relu_()


def normalised(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


def resnext50() -> nn.Module:
    parts, inputs = [normalised(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], 64
    for stage, depth in enumerate((3, 4, 6, 3)):
        for index in range(depth):
            parts.append(Unit(inputs, 128 << stage, 2 if stage and not index else 1))
            inputs = 256 << stage
    return nn.Sequential(*parts, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))


def time_training(layout: Any, batch: int, rounds: int) -> list[float]:
    stock = resnext50().to(memory_format=layout)
    images, labels = torch.randn(batch, 3, 224, 224).to(memory_format=layout), torch.randint(1000, (batch,))

    def step(model: nn.Module, optimizer: Any) -> float:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return float(loss.detach())

    steps = [
        partial(step, own, torch.optim.SGD(own.parameters(), 1e-4)) for own in (stock, sparsify(stock, verbose=False))
    ]
    theirs, ours = (own() for own in steps)
    if not abs(ours - theirs) < 1e-4 * theirs:
        sys.exit(f"the loss is {ours}, but that of stock modules is {theirs}")
    return medians(steps, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pytorch", description=__doc__)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=15, help="of the training step; 0 leaves it out")
    options = parser.parse_args()
    torch.manual_seed(0)
    for layer in main_layers():
        bare, module = (1e6 * seconds for seconds in time_layer(layer, options.batch))
        print(
            f"{layer.name:<12} C API {bare:6.0f} µs, module {module - bare:+5.0f} µs ({module / bare - 1:+.0%})",
            flush=True,
        )
    for layout in (torch.contiguous_format, torch.channels_last) if options.rounds > 0 else ():
        stock, sparse = time_training(layout, options.batch, options.rounds)
        print(f"ResNeXt-50 step, {layout}: stock {stock:.2f} s, sparsified {sparse:.2f} s, {stock / sparse:.2f}×")


if __name__ == "__main__":
    main()
