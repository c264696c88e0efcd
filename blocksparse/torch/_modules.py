"""The convolution and the transposed convolution as modules."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core._algorithms import read_algorithm
from ..core._spec import Spec
from ..lut import ChannelMap, Window
from ..lut.integers import integers, is_sequence
from ..lut.limits import MAX_WEIGHTS
from . import _ops, _saved_maps
from ._runner import in_format, is_channels_last, runner_for

Numbers = int | Sequence[int]

_IN_THE_OP = ("stride", "dilation", "padding", "padding_mode", "output_padding", "algorithm")
_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


class _Base(torch.nn.Module):
    """A subclass sets its `padding`, calls `_create`, and supplies `_kernel_map`, `_window` and `_convolve`."""

    def __init__(self, kernel_size: Numbers, stride: Numbers, dilation: Numbers, algorithm: str) -> None:
        super().__init__()
        self.kernel_size = integers("kernel_size", kernel_size, None if is_sequence(kernel_size) else 2)
        self.stride = integers("stride", stride, self._rank)
        self.dilation = integers("dilation", dilation, self._rank)
        self.algorithm = read_algorithm(algorithm)

    @property
    def channel_map(self) -> ChannelMap:
        return self._channel_map

    @property
    def in_channels(self) -> int:
        return self._channel_map.in_channels

    @property
    def out_channels(self) -> int:
        return self._channel_map.out_channels

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # People change these in a pretrained network, to keep its images large.
        if name in _IN_THE_OP and "_key" in vars(self):
            self._describe()

    def reset_parameters(self) -> None:
        """PyTorch's default, with each channel's real fan-in."""
        kernel_map, taps = self._kernel_map(), math.prod(self.kernel_size)
        bounds = 1 / np.sqrt(np.maximum(kernel_map.fan_in, 1) * taps)
        with torch.no_grad():
            self.weight.uniform_(-1, 1).view(-1, taps).mul_(
                self.weight.new_tensor(bounds[kernel_map.pair_channels()[1], None])
            )
            if self.bias is not None:
                self.bias.uniform_(-1, 1).mul_(float(bounds.mean()))

    def dense_weight(self) -> Tensor:
        """The equivalent weight in PyTorch's layout: zero outside the blocks, and their sum where they overlap."""
        kernel_map = self._kernel_map()
        inputs, outputs = (torch.as_tensor(side, device=self.weight.device) for side in kernel_map.pair_channels())
        dense = self.weight.new_zeros(kernel_map.out_channels, kernel_map.in_channels, *self.kernel_size)
        return dense.index_put((outputs, inputs), self.weight.view(-1, *self.kernel_size), accumulate=True)

    def get_extra_state(self) -> Tensor:
        return _saved_maps.write(self._channel_map, self.kernel_size)

    def set_extra_state(self, state: Tensor) -> None:
        """The map has been taken already, since the weight's shape depends on it."""

    def extra_repr(self) -> str:
        return f"{self._channel_map}, kernel_size={self.kernel_size}, stride={self.stride}, padding={self.padding!r}"

    @property
    def _rank(self) -> int:
        return len(self.kernel_size)

    def _create(self, channel_map: Any, bias: bool, **placement: Any) -> None:
        self._channel_map = ChannelMap.of(channel_map)
        self._describe()
        self.weight = torch.nn.Parameter(torch.empty(self._weight_count(), **placement))
        self.bias = torch.nn.Parameter(torch.empty(self.out_channels, **placement)) if bias else None
        self.reset_parameters()

    def _describe(self) -> None:
        spec = Spec.for_any_size(
            self._kernel_map(), self._window(), "channels_first", algorithm=read_algorithm(self.algorithm)
        )
        self._runner = runner_for(spec)
        self._key = self._runner.key

    def _weight_count(self) -> int:
        if (count := self._channel_map.pair_count * math.prod(self.kernel_size)) > MAX_WEIGHTS:
            raise ValueError(
                f"the map with kernel_size {self.kernel_size} makes {count} weights, and the limit is {MAX_WEIGHTS}"
            )
        return count

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """Weights mean nothing without their map, so a module takes the saved one if it connects the same channels."""
        if (saved := state.get(f"{prefix}_extra_state")) is not None:
            channel_map, kernel_size = _saved_maps.read(saved)
            theirs = channel_map.in_channels, channel_map.out_channels, kernel_size
            if theirs != (ours := (self.in_channels, self.out_channels, self.kernel_size)):
                raise ValueError(f"{prefix}weight was saved for (inputs, outputs, kernel_size) {theirs}, not {ours}")
            if channel_map != self._channel_map:
                self._take_map(channel_map, state.get(f"{prefix}weight"), prefix)
        super()._load_from_state_dict(state, prefix, *arguments)

    def _take_map(self, channel_map: ChannelMap, weight: Tensor | None, prefix: str) -> None:
        count = channel_map.pair_count * math.prod(self.kernel_size)
        if weight is None or weight.shape != (count,):
            raise ValueError(
                f"the saved map of {prefix}weight differs from the module's, and its {count} weights are missing"
            )
        self._channel_map = channel_map
        self._describe()
        self.weight.data, self.weight.grad = self.weight.new_empty(count), None  # an optimizer may hold the parameter

    def _run(self, images: Tensor, *arguments: Any) -> Tensor:
        if images.dim() == self._rank + 1:
            return self._run(images[None], *arguments)[0]
        if images.dim() != self._rank + 2:
            raise ValueError(
                f"input must have rank {self._rank + 2}, or {self._rank + 1} without a batch, for kernel_size "
                f"{self.kernel_size}, got shape {tuple(images.shape)}"
            )
        weight, kind = self.weight, images.device.type
        if (
            kind != "meta"
            and torch.is_autocast_enabled(kind)
            and images.is_floating_point()
            and images.dtype != torch.float64
        ):
            images = images.to(torch.get_autocast_dtype(kind))
            weight = weight if weight.dtype == torch.float32 else weight.to(images.dtype)  # the op rounds float32
        return self._convolve(images, weight, *arguments)

    def _kernel_map(self) -> ChannelMap:
        """The map whose outputs and inputs are the first two axes of the dense weight."""
        raise NotImplementedError

    def _window(self) -> Window:
        raise NotImplementedError

    def _convolve(self, images: Tensor, weight: Tensor, *arguments: Any) -> Tensor:
        raise NotImplementedError


class BlocksparseConv(_Base):
    """A convolution in 1 to 3 dimensions that connects only the channels in the blocks of a map.

    It takes the arguments of `torch.nn.Conv2d`, with the map in place of the channel counts and `groups`, and gives the
    values that PyTorch's would with `dense_weight()`, in the memory format of its input.

    Args:
        channel_map: A `ChannelMap`, or a list of blocks `(input channels, output channels)`.
        kernel_size: One number for each image axis. A plain number means two dimensions.
        algorithm: "auto", or "direct" for plain sums of products, so that zeros stay zeros and signs hold.

    Attributes:
        weight: The blocks' weights alone, flat: block after block, each `(outputs, inputs, *kernel_size)`.

    >>> module = BlocksparseConv(ChannelMap.grouped(32, 64, groups=4), 3, stride=2, padding=1)
    >>> tuple(module(torch.zeros(8, 32, 28, 28)).shape), module.weight.numel()
    ((8, 64, 14, 14), 4608)
    """

    def __init__(
        self,
        channel_map: Any,
        kernel_size: Numbers,
        stride: Numbers = 1,
        padding: Numbers | str = 0,
        dilation: Numbers = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
        *,
        algorithm: str = "auto",
    ) -> None:
        super().__init__(kernel_size, stride, dilation, algorithm)
        self.padding = padding if isinstance(padding, str) else integers("padding", padding, self._rank, low=0)
        self.padding_mode = padding_mode
        self._create(channel_map, bias, device=device, dtype=dtype)

    def forward(self, input: Tensor) -> Tensor:
        return self._run(input)

    def _kernel_map(self) -> ChannelMap:
        return self._channel_map

    def _window(self) -> Window:
        if self.padding_mode not in _PADDING_MODES:
            raise ValueError(f"padding_mode must be one of {', '.join(_PADDING_MODES)}, got {self.padding_mode!r}")
        if isinstance(self.padding, str) and self.padding not in ("valid", "same"):
            raise ValueError(f'padding must be numbers, "valid" or "same", got {self.padding!r}')
        window = Window(self.kernel_size, self.stride, self.dilation, self.padding)
        if self.padding == "same" and max(window.strides) > 1:
            raise ValueError(f'padding "same" needs a stride of 1, got {self.stride}')
        sides = window.padding_on(window.dilated_size)
        self._sides = [side for pair in reversed(sides) for side in pair]  # as torch.nn.functional.pad lists them
        return Window(self.kernel_size, self.stride, self.dilation, sides if self.padding_mode == "zeros" else "valid")

    def _convolve(self, images: Tensor, weight: Tensor, *arguments: Any) -> Tensor:
        if self.padding_mode != "zeros":
            # PyTorch's padding moves the channels first in some modes, and on a GPU in all.
            padded = torch.nn.functional.pad(images, self._sides, self.padding_mode)
            images = in_format(padded, is_channels_last(images))
        return _ops.convolve(self._key, images, weight, self.bias)


class BlocksparseConvTranspose(_Base):
    """The same for `torch.nn.ConvTranspose2d`. Each block of `weight` is `(inputs, outputs, *kernel_size)`.

    >>> module = BlocksparseConvTranspose(ChannelMap.grouped(64, 32, groups=4), 4, stride=2, padding=1)
    >>> tuple(module(torch.zeros(8, 64, 14, 14)).shape), tuple(module.dense_weight().shape)
    ((8, 32, 28, 28), (64, 32, 4, 4))
    """

    def __init__(
        self,
        channel_map: Any,
        kernel_size: Numbers,
        stride: Numbers = 1,
        padding: Numbers = 0,
        output_padding: Numbers = 0,
        bias: bool = True,
        dilation: Numbers = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
        *,
        algorithm: str = "auto",
    ) -> None:
        super().__init__(kernel_size, stride, dilation, algorithm)
        self.padding = integers("padding", padding, self._rank, low=0)
        self.output_padding = integers("output_padding", output_padding, self._rank, low=0)
        self.padding_mode = padding_mode
        self._create(channel_map, bias, device=device, dtype=dtype)

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        """`output_size` chooses among the sizes that the stride allows, in place of `output_padding`."""
        return self._run(input, output_size)

    def _kernel_map(self) -> ChannelMap:
        return self._channel_map.transposed()

    def _window(self) -> Window:
        if self.padding_mode != "zeros":
            raise ValueError(f'padding_mode must be "zeros" in a transposed convolution, got {self.padding_mode!r}')
        window = Window(self.kernel_size, self.stride, self.dilation, self.padding)
        cuts, extras = (
            integers(name, getattr(self, name), self._rank, low=0) for name in ("padding", "output_padding")
        )
        axes = list(zip(cuts, extras, window.strides, window.dilations, strict=True))
        if any(extra >= max(stride, dilation) for _, extra, stride, dilation in axes):
            raise ValueError(f"output_padding must be less than the stride or the dilation, got {self.output_padding}")
        self._growth = Window(
            self.kernel_size, self.stride, self.dilation, [(cut, cut - extra) for cut, extra, _, _ in axes]
        )
        # The convolution that runs the other way passes over up to a stride's worth of extra positions by itself.
        sides = [(cut, cut - extra // stride * stride) for cut, extra, stride, _ in axes]
        return Window(self.kernel_size, self.stride, self.dilation, sides)

    def _convolve(self, images: Tensor, weight: Tensor, *arguments: Any) -> Tensor:
        (wanted,) = arguments
        grown = [self._growth.transposed_length(axis, size) for axis, size in enumerate(images.shape[2:])]
        size = grown if wanted is None else list(wanted)[-self._rank :]
        if any(length < 1 for length in size):
            raise ValueError(f"an input of shape {tuple(images.shape)} gives an output of size {size}, which is empty")
        return _ops.convolve(self._key, images, weight, self.bias, size)
