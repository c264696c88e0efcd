"""The network on our kernels and on PyTorch's. Images have PyTorch's order of axes, and channels last in memory."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from resnet50_weights import EPSILON, Array, Convolution, Weights, stem, units
from torch.nn import functional

from blocksparse import core
from blocksparse.lut import ChannelMap, Plan, Window

from ..device import Device, Tensor
from .weights import BLOCK, block_energies


def scale_and_bias(convolution: Convolution) -> tuple[Array, Array]:
    scale = convolution.gamma / np.sqrt(convolution.variance + EPSILON)
    return scale, convolution.beta - scale * convolution.mean


class Stock:
    """With each batch norm folded into its filter. `is_fused` has cuDNN add the residual and apply the ReLU."""

    def __init__(self, weights: Weights, place: str, dtype: Any, is_fused: bool = False) -> None:
        self._weights, self._is_fused = weights, is_fused
        self._tensor = partial(torch.tensor, dtype=dtype, device=place)
        self._classifier = self._tensor(weights["fc.weight"]), self._tensor(weights["fc.bias"])
        self._folded: dict[str, tuple[Tensor, Tensor]] = {}

    def __call__(self, images: Tensor) -> Tensor:
        x = self.pool(self.layer(stem(self._weights), images, None, True))
        for unit in units(self._weights):
            branch = self.layer(unit.spatial, self.layer(unit.reduce, x, None, True), None, True)
            shortcut = x if unit.shortcut is None else self.layer(unit.shortcut, x, None, False)
            x = self.layer(unit.expand, branch, shortcut, True)
        return functional.linear(x.mean((2, 3)), *self._classifier)

    def pool(self, x: Tensor) -> Tensor:
        return functional.max_pool2d(x, 3, 2, 1)

    def layer(self, convolution: Convolution, x: Tensor, residual: Tensor | None, has_relu: bool) -> Tensor:
        if convolution.name not in self._folded:
            scale, bias = scale_and_bias(convolution)
            filter = self._tensor(convolution.filter * scale[:, None, None, None])
            self._folded[convolution.name] = filter.to(memory_format=torch.channels_last), self._tensor(bias)
        filter, bias = self._folded[convolution.name]
        window = [convolution.stride] * 2, [convolution.size // 2] * 2, [1, 1], 1
        if self._is_fused and residual is not None:
            return torch.cudnn_convolution_add_relu(x, filter, residual, 1, bias, *window)
        if self._is_fused and has_relu:
            return torch.cudnn_convolution_relu(x, filter, bias, *window)
        y = functional.conv2d(x, filter, bias, *window)
        y = y if residual is None else y.add_(residual)
        return y.relu_() if has_relu else y


class Layer(NamedTuple):
    """One convolution of ours, bound to its tensors, and what its first call chose."""

    convolution: Convolution
    x: Tensor
    residual: Tensor | None
    has_relu: bool
    y: Tensor
    run: Callable[[], Any]
    choice: str
    trials: list[core.CudaTrial]


class Sparse(Stock):
    """Each convolution is one call of the core, with its epilogue. Every call must have the same tensor of images."""

    def __init__(self, weights: Weights, device: Device) -> None:
        super().__init__(weights, device.place, torch.float16)
        self._device = device
        self._pooled: list[Tensor] = []
        self.layers: dict[str, Layer] = {}

    def pool(self, x: Tensor) -> Tensor:
        """Into one place, which the next layers are bound to."""
        if not self._pooled:
            shape = super().pool(x).shape
            self._pooled = [self.image(shape, dtype) for dtype in ("float16", "int64")]
        return torch.ops.aten.max_pool2d_with_indices.out(x, 3, 2, 1, out=self._pooled[0], indices=self._pooled[1])[0]

    def image(self, shape: Any, dtype: str = "float16") -> Tensor:
        return self._device.empty([shape[0], *shape[2:], shape[1]], dtype).movedim(-1, 1)

    def layer(self, convolution: Convolution, x: Tensor, residual: Tensor | None, has_relu: bool) -> Tensor:
        if convolution.name in self.layers:
            self.layers[convolution.name].run()
        else:
            self.layers[convolution.name] = self._start(convolution, x, residual, has_relu)
        return self.layers[convolution.name].y

    def _start(self, convolution: Convolution, x: Tensor, residual: Tensor | None, has_relu: bool) -> Layer:
        device, (outputs, inputs) = self._device, convolution.filter.shape[:2]
        if inputs % BLOCK:
            channel_map = ChannelMap.grouped(inputs, outputs, 1)
        else:
            channel_map = ChannelMap.from_mask(block_energies(convolution.filter) > 0, BLOCK)
        geometry = Window((convolution.size,) * 2, convolution.stride, padding="half").on(tuple(x.shape[2:]))
        y = self.image([len(x), outputs, *geometry.output_size]).fill_(float("nan"))

        def uploaded(array: Array) -> Any:
            return device.for_core(device.empty([array.size], array.dtype.name).copy_(torch.tensor(array).ravel()))

        def lent(image: Tensor) -> Any:
            return None if image is None else device.for_core(image.movedim(1, -1))

        scale, bias = map(uploaded, scale_and_bias(convolution))
        run = core.CorePlan(Plan(channel_map, geometry)).bind(
            "fprop",
            lent(x),
            uploaded(convolution.filter[channel_map.pair_channels()[::-1]]),
            out=lent(y),
            scale=scale,
            bias=bias,
            residual=lent(residual),
            activation="relu" if has_relu else None,
            prepared=core.PreparedWeights(),
            stream=device.stream.cuda_stream,
        )
        run()
        return Layer(convolution, x, residual, has_relu, y, run, core.last_cuda_choice(), core.last_cuda_trials())
