"""`nn.Linear` as a 1×1 convolution along all of its input's other axes."""

from typing import Any

import torch
from torch import Tensor, nn

from ..core._algorithms import read_algorithm
from ..lut import Window
from . import _functional
from ._modules import _Base


class BlocksparseLinear(_Base, nn.Linear):
    """A `torch.nn.Linear` that connects only the features in the blocks of a map. It pays on images and sequences.

    >>> from blocksparse import ChannelMap
    >>> tuple(BlocksparseLinear(ChannelMap.grouped(32, 64, groups=4))(torch.zeros(8, 7, 7, 32)).shape)
    (8, 7, 7, 64)
    """

    transposed, kernel_size = False, ()

    def __init__(
        self, channel_map: Any, *, bias: bool = True, device: Any = None, dtype: Any = None, algorithm: str = "auto"
    ) -> None:
        nn.Module.__init__(self)
        self.algorithm = read_algorithm(algorithm)
        self._create(channel_map, 1, bias, device=device, dtype=dtype)
        self.in_features, self.out_features = self.in_channels, self.out_channels

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return torch.ops.blocksparse.linear(input, self.weight, self.bias, self._description)
        return _functional.linear(input, self._weight_for_op(), self.bias, self._description)

    def extra_repr(self) -> str:
        return str(self._channel_map)

    def _window(self) -> Window:
        return Window(1)
