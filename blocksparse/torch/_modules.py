"""The convolution and the transposed convolution as modules."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from ..core._algorithms import read_algorithm
from ..lut import ChannelMap, Window
from ..lut.integers import integer, integers, is_sequence
from ..lut.limits import MAX_WEIGHTS
from . import _functional, _saved_maps
from ._description import Description
from ._runner import runner_of
from ._weight_layout import fits_groups, from_flat, natural_groups
from ._zeros import ZerosOutside

Numbers = int | Sequence[int]

_IN_THE_OP = ("stride", "dilation", "padding", "padding_mode", "output_padding", "algorithm")
_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


class _Base(ZerosOutside):
    """A subclass sets its padding, calls `_create`, and supplies `transposed` and `_window`."""

    __jit_unused_properties__ = ("channel_map", "_rank")
    transposed: bool

    def __new__(cls, channel_map: Any = None, kernel_size: Any = None, *arguments: Any, **options: Any) -> Any:
        """Picks the subclass that is also the stock class of this rank, which is how models find their convolutions."""
        rank = 0 if kernel_size is None else len(_read_kernel_size(kernel_size))
        return super().__new__(BY_RANK[cls][rank - 1] if rank and cls in BY_RANK else cls)

    def __init__(self, kernel_size: Numbers, stride: Numbers, dilation: Numbers, algorithm: str) -> None:
        nn.Module.__init__(self)  # not the stock class's, which would make its own weight
        self.kernel_size = _read_kernel_size(kernel_size)
        self.stride = integers("stride", stride, self._rank)
        self.dilation = integers("dilation", dilation, self._rank)
        self.output_padding = (0,) * self._rank
        self.algorithm = read_algorithm(algorithm)

    @property
    def channel_map(self) -> ChannelMap:
        return self._channel_map

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        """To `torch.fx` the module is one node, as a stock one is, so that its hooks run later and on real tensors."""
        images = arguments[0] if arguments else options.get("input")
        if isinstance(images, fx.Proxy) and isinstance(images.tracer, fx.Tracer):
            return images.tracer.create_proxy("call_module", images.tracer.path_of_module(self), arguments, options)
        return super().__call__(*arguments, **options)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # People change these in a pretrained network, to keep its images large.
        if name in _IN_THE_OP and "_runner" in vars(self):
            self._describe()

    def __setstate__(self, state: dict[str, Any]) -> None:
        is_flat = state.pop("_key", None) is not None  # a pickle of the first release
        nn.Module.__setstate__(self, state | {"_hooked_id": 0})
        if is_flat:
            if (flat := self._parameters.get("weight")) is None:
                raise ValueError(
                    "this module was pickled with a hook that computes its flat weight; in the release that saved it, "
                    "remove the hook, as with torch.nn.utils.prune.remove, and save it again"
                )
            self.__dict__.setdefault("output_padding", (0,) * self._rank)
            self._connect(self._channel_map, natural_groups(self._channel_map))
            flat.data, flat.grad = self._from_flat(flat.data), None
        self._own(self._parameters.get("weight", self._own_weight))

    def reset_parameters(self) -> None:
        """PyTorch's default, with each channel's real fan-in."""
        fan_in = self._runner.stock_layout().disjoint_map.fan_in
        bounds = 1 / np.sqrt(np.maximum(fan_in, 1) * math.prod(self.kernel_size))
        with torch.no_grad():
            weight = self.weight
            weight.uniform_(-1, 1).mul_(weight.new_tensor(bounds).view(-1, *[1] * (self._rank + 1)))
            if self.bias is not None:
                self.bias.uniform_(-1, 1).mul_(float(bounds.mean()))
        self._restore_zeros()

    def dense_weight(self) -> Tensor:
        """The weight of the stock module without groups that gives the same results."""
        by_group = self.weight.unflatten(0, (self.groups, -1))
        dense = by_group.new_zeros(*by_group.shape[:2], self.groups, *by_group.shape[2:])
        return dense.diagonal_scatter(by_group.movedim(0, -1), 0, 0, 2).flatten(2, 3).flatten(0, 1)

    def get_extra_state(self) -> Tensor:
        return _saved_maps.write(self._channel_map, self.kernel_size, self.groups)

    def set_extra_state(self, state: Tensor) -> None:
        """The map has been taken already, since the weight's shape depends on it."""

    def extra_repr(self) -> str:
        return f"{self._channel_map}, kernel_size={self.kernel_size}, stride={self.stride}, padding={self.padding!r}"

    @property
    def _rank(self) -> int:
        return len(self.kernel_size)

    def _create(self, channel_map: Any, groups: int | None, bias: bool, **placement: Any) -> None:
        channel_map = ChannelMap.of(channel_map)
        self._connect(channel_map, natural_groups(channel_map) if groups is None else integer("groups", groups))
        self.weight = nn.Parameter(torch.zeros(self._weight_shape, **placement))
        self.register_parameter("bias", nn.Parameter(torch.empty(self.out_channels, **placement)) if bias else None)
        self.reset_parameters()

    def _connect(self, channel_map: ChannelMap, groups: int) -> None:
        channels = channel_map.in_channels, channel_map.out_channels
        if (count := math.prod((*channels, *self.kernel_size)) // groups) > MAX_WEIGHTS:
            raise ValueError(
                f"the map with kernel_size {self.kernel_size} and groups={groups} makes a weight of {count} elements, "
                f"and the limit is {MAX_WEIGHTS}"
            )
        self._channel_map, self.groups, (self.in_channels, self.out_channels) = channel_map, groups, channels
        self.transposed = self.transposed  # a stock module has it among its own attributes
        self._describe()

    def _describe(self) -> None:
        options = {"algorithm": read_algorithm(self.algorithm)}
        runner = runner_of(Description(self._kernel_map(), self._window(), self.groups, options, None, not self._rank))
        self._weight_shape = runner.stock_layout().shape
        self._use(runner)

    def _kernel_map(self) -> ChannelMap:
        """The map whose outputs and inputs are the first two axes of the weight."""
        return self._channel_map.transposed() if self.transposed else self._channel_map

    def _from_flat(self, flat: Tensor) -> Tensor:
        return from_flat(flat, self._kernel_map(), self.kernel_size, self.groups)

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str], *others: Any
    ) -> None:
        """A state without a map is a stock module's, of which the module takes what lies within its blocks."""
        if (key := f"{prefix}_extra_state") in state:
            self._take_map(_saved_maps.read(state[key]), state, f"{prefix}weight")
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, *others)
        if key in missing:
            missing.remove(key)
        self._restore_zeros()

    def _take_map(self, saved: _saved_maps.SavedMap, state: dict[str, Any], key: str) -> None:
        """Weights mean nothing without their map, so a module takes the saved one if it connects the same channels."""
        channel_map, kernel_size, groups = saved
        theirs = channel_map.in_channels, channel_map.out_channels, kernel_size
        if theirs != (ours := (self.in_channels, self.out_channels, self.kernel_size)):
            raise ValueError(f"{key} was saved for (inputs, outputs, kernel_size) {theirs}, not {ours}")
        if groups is None:
            groups = self.groups if fits_groups(channel_map, self.groups) else natural_groups(channel_map)
        if not fits_groups(channel_map, groups):
            raise ValueError(f"the saved channel map of {key} is damaged: it does not lie within {groups} groups")
        weight, has_parameter = state.get(key), "weight" in self._parameters
        flat_shape = (channel_map.pair_count * math.prod(kernel_size),)
        if (channel_map, groups) != (self._channel_map, self.groups):
            rows, columns = theirs[:2] if self.transposed else theirs[1::-1]
            shape = flat_shape if saved.groups is None else (rows, columns // groups, *kernel_size)
            if getattr(weight, "shape", None) != shape if has_parameter else groups != self.groups:
                raise ValueError(f"the saved map of {key} differs from the module's, and needs a weight of {shape}")
            self._connect(channel_map, groups)
            if has_parameter and (own := self._parameters["weight"]) is not None:
                own.data, own.grad = own.data if self._fits(own) else own.new_zeros(self._weight_shape), None
        if saved.groups is None and weight is not None and weight.shape == flat_shape:
            state[key] = self._from_flat(weight.detach())  # PyTorch has copied the caller's dictionary

    def _window(self) -> Window:
        raise NotImplementedError


def _read_kernel_size(kernel_size: Numbers) -> tuple[int, ...]:
    return integers("kernel_size", kernel_size, None if is_sequence(kernel_size) else 2)


class BlocksparseConv(_Base):
    """A convolution in 1 to 3 dimensions that connects only the channels in the blocks of a map.

    It is a `torch.nn.Conv1d`, `Conv2d` or `Conv3d`, with the same attributes and results, and takes the same arguments
    but for a map in place of the channel counts.

    Args:
        channel_map: A `ChannelMap`, or a list of blocks `(input channels, output channels)`.
        kernel_size: One number for each image axis. A plain number means two dimensions.
        groups: Equal groups within which the blocks lie, which make `weight` smaller. By default those of a map of
            equal groups, and else 1.
        algorithm: "auto", or "direct" for plain sums of products, so that zeros stay zeros and signs hold.

    Attributes:
        weight: In the stock module's shape. It is zero outside the blocks, whatever is written there.

    >>> module = BlocksparseConv(ChannelMap.grouped(32, 64, groups=4), 3, stride=2, padding=1)
    >>> tuple(module(torch.zeros(8, 32, 28, 28)).shape), tuple(module.weight.shape)
    ((8, 64, 14, 14), (64, 8, 3, 3))
    """

    transposed = False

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
        groups: int | None = None,
        algorithm: str = "auto",
    ) -> None:
        super().__init__(kernel_size, stride, dilation, algorithm)
        self.padding = padding if isinstance(padding, str) else integers("padding", padding, self._rank, low=0)
        self.padding_mode = padding_mode
        self._create(channel_map, groups, bias, device=device, dtype=dtype)

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            sides = self._reversed_padding_repeated_twice
            return torch.ops.blocksparse.conv(
                input, self.weight, self.bias, sides, self.padding_mode, self._description
            )
        weight, sides = self._weight_for_op(), self._reversed_padding_repeated_twice
        return _functional.conv(input, weight, self.bias, sides, self.padding_mode, self._description)

    def _window(self) -> Window:
        if self.padding_mode not in _PADDING_MODES:
            raise ValueError(f"padding_mode must be one of {', '.join(_PADDING_MODES)}, got {self.padding_mode!r}")
        if isinstance(self.padding, str) and self.padding not in ("valid", "same"):
            raise ValueError(f'padding must be numbers, "valid" or "same", got {self.padding!r}')
        window = Window(self.kernel_size, self.stride, self.dilation, self.padding)
        if self.padding == "same" and max(window.strides) > 1:
            raise ValueError(f'padding "same" needs a stride of 1, got {self.stride}')
        sides = window.padding_on(window.dilated_size)
        self._reversed_padding_repeated_twice = [side for pair in reversed(sides) for side in pair]
        return Window(self.kernel_size, self.stride, self.dilation, sides if self.padding_mode == "zeros" else "valid")


class BlocksparseConvTranspose(_Base):
    """The same for `torch.nn.ConvTranspose2d`.

    >>> module = BlocksparseConvTranspose(ChannelMap.grouped(64, 32, groups=4), 4, stride=2, padding=1)
    >>> tuple(module(torch.zeros(8, 64, 14, 14)).shape), tuple(module.dense_weight().shape)
    ((8, 32, 28, 28), (64, 32, 4, 4))
    """

    transposed = True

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
        groups: int | None = None,
        algorithm: str = "auto",
    ) -> None:
        super().__init__(kernel_size, stride, dilation, algorithm)
        self.padding = integers("padding", padding, self._rank, low=0)
        self.output_padding = integers("output_padding", output_padding, self._rank, low=0)
        self.padding_mode = padding_mode
        self._create(channel_map, groups, bias, device=device, dtype=dtype)

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        """`output_size` chooses among the sizes that the stride allows, in place of `output_padding`."""
        if torch.jit.is_scripting():
            return torch.ops.blocksparse.conv_transpose(
                input, self.weight, self.bias, output_size, self._strides, self._growth, self._description
            )
        return _functional.conv_transpose(
            input, self._weight_for_op(), self.bias, output_size, self._strides, self._growth, self._description
        )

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
        self._strides = list(window.strides)
        self._growth = [
            span - stride - 2 * cut + extra
            for span, (cut, extra, stride, _) in zip(window.dilated_size, axes, strict=True)
        ]
        # The convolution that runs the other way passes over up to a stride's worth of extra positions by itself.
        sides = [(cut, cut - extra // stride * stride) for cut, extra, stride, _ in axes]
        return Window(self.kernel_size, self.stride, self.dilation, sides)


class BlocksparseConv1d(BlocksparseConv, nn.Conv1d):
    pass


class BlocksparseConv2d(BlocksparseConv, nn.Conv2d):
    pass


class BlocksparseConv3d(BlocksparseConv, nn.Conv3d):
    pass


class BlocksparseConvTranspose1d(BlocksparseConvTranspose, nn.ConvTranspose1d):
    pass


class BlocksparseConvTranspose2d(BlocksparseConvTranspose, nn.ConvTranspose2d):
    pass


class BlocksparseConvTranspose3d(BlocksparseConvTranspose, nn.ConvTranspose3d):
    pass


# From a rank of 1. Pickles hold these names.
BY_RANK: dict[type, tuple[type, ...]] = {
    BlocksparseConv: (BlocksparseConv1d, BlocksparseConv2d, BlocksparseConv3d),
    BlocksparseConvTranspose: (BlocksparseConvTranspose1d, BlocksparseConvTranspose2d, BlocksparseConvTranspose3d),
}
