"""The layers that are timed, in suites. Needs no framework."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from blocksparse.lut import ChannelMap


@dataclass(frozen=True)
class Layer:
    """A convolution with TensorFlow's "same" padding and no bias. `image_size` is the input's."""

    name: str
    channel_map: ChannelMap
    filter_size: tuple[int, ...]
    image_size: tuple[int, ...]
    stride: int = 1
    dilation: int = 1
    transposed: bool = False

    @property
    def rank(self) -> int:
        return len(self.filter_size)

    @property
    def output_size(self) -> tuple[int, ...]:
        return tuple(size * self.stride if self.transposed else -(-size // self.stride) for size in self.image_size)

    @property
    def padding(self) -> tuple[tuple[int, int], ...]:
        """(before, after) for each axis. For a transposed layer, that of the convolution that runs the other way."""
        sizes = self.output_size if self.transposed else self.image_size
        totals = [
            max((taps - 1) * self.dilation - (size - 1) % self.stride, 0)
            for size, taps in zip(sizes, self.filter_size, strict=True)
        ]
        return tuple((total // 2, total - total // 2) for total in totals)

    @property
    def flops(self) -> int:
        """Useful operations of one pass over one image: only the weights inside blocks count."""
        positions = math.prod(self.image_size if self.transposed else self.output_size)
        return 2 * self.channel_map.pair_count * math.prod(self.filter_size) * positions

    @cached_property
    def links(self) -> NDArray[np.int32]:
        """How many blocks hold each pair, inputs by outputs."""
        links = np.zeros((self.channel_map.in_channels, self.channel_map.out_channels), np.int32)
        np.add.at(links, self.channel_map.pair_channels(), 1)
        return links


def _learned(in_channels: int, out_channels: int, groups: int) -> ChannelMap:
    """Groups that each chose their own inputs, as in CondenseNet."""
    generator = np.random.default_rng(0)
    outputs = np.split(np.arange(out_channels), groups)
    blocks = [(np.sort(generator.choice(in_channels, in_channels // groups, replace=False)), own) for own in outputs]
    return ChannelMap(blocks, in_channels, out_channels)


def _uneven(channels: int, block: int) -> ChannelMap:
    """Output tile k reads a 1/k share of the input tiles, so that a few tiles hold most of the work."""
    generator, tiles = np.random.default_rng(0), channels // block
    mask = np.stack([generator.permutation(tiles) < tiles // (k + 1) for k in range(tiles)], axis=1)
    return ChannelMap.from_mask(mask, block=(block, block))


def _pruned(in_channels: int, out_channels: int, block: tuple[int, int], density: float) -> ChannelMap:
    return ChannelMap.random(in_channels, out_channels, block=block, density=density, seed=0)


def main_layers() -> list[Layer]:
    return [
        Layer("group4", ChannelMap.grouped(128, 128, 32), (3, 3), (56, 56)),
        Layer("group8", ChannelMap.grouped(64, 64, 8), (3, 3), (64, 64)),
        Layer("group16", ChannelMap.grouped(512, 512, 32), (3, 3), (14, 14)),
        Layer("group48-s2", ChannelMap.grouped(432, 432, 9), (3, 3), (28, 28), stride=2),
        Layer("group112", ChannelMap.grouped(1232, 1232, 11), (3, 3), (14, 14)),
        Layer("shuffle", ChannelMap.shuffled(480, 120, 3), (1, 1), (14, 14)),
        Layer("learned", _learned(512, 128, 4), (1, 1), (28, 28)),
        Layer("pruned8", _pruned(128, 128, (8, 8), 0.25), (3, 3), (28, 28)),
        Layer("pruned16", _pruned(256, 256, (16, 16), 0.25), (3, 3), (14, 14)),
        Layer("pruned32", _pruned(512, 512, (32, 32), 0.1), (3, 3), (7, 7)),
        Layer("pruned1x16", _pruned(1024, 256, (1, 16), 0.2), (1, 1), (14, 14)),
        Layer("wide1d", _pruned(2048, 2048, (32, 32), 0.05), (3,), (128,), dilation=2),
        Layer("band3d", ChannelMap.banded(96, 96, block=(16, 16), step=(8, 8)), (3, 3, 3), (8, 16, 16)),
        Layer("upsample", _pruned(256, 128, (16, 16), 0.25), (4, 4), (16, 16), stride=2, transposed=True),
    ]


def other_layers() -> list[Layer]:
    """Shapes unlike the main ones, to show whether the kernels were fitted to those."""
    return [
        Layer("odd-image", _pruned(128, 128, (16, 16), 0.25), (3, 3), (23, 37)),
        Layer("odd-image-s2", ChannelMap.grouped(128, 128, 8), (3, 3), (35, 35), stride=2),
        Layer("filter5x5", _pruned(128, 128, (16, 16), 0.25), (5, 5), (19, 19)),
        Layer("block1", _pruned(128, 128, (1, 1), 0.1), (3, 3), (28, 28)),
        Layer("block2", _pruned(128, 128, (2, 2), 0.1), (3, 3), (28, 28)),
        Layer("group2", ChannelMap.grouped(128, 128, 64), (3, 3), (28, 28)),
        Layer("block24", _pruned(288, 288, (24, 24), 0.25), (3, 3), (14, 14)),
        Layer("group24", ChannelMap.grouped(240, 240, 10), (3, 3), (28, 28)),
        Layer("depthwise", ChannelMap.depthwise(144), (3, 3), (56, 56)),
        Layer("depthwise5x5", ChannelMap.depthwise(480), (5, 5), (14, 14)),
        Layer("uneven-rows", _uneven(256, 16), (3, 3), (14, 14)),
    ]


def dense_layers() -> list[Layer]:
    """One block that connects everything."""
    return [
        Layer("dense-stem", ChannelMap.grouped(3, 32, 1), (3, 3), (128, 128), stride=2),
        Layer("dense64", ChannelMap.grouped(64, 64, 1), (3, 3), (56, 56)),
        Layer("dense128-s2", ChannelMap.grouped(128, 128, 1), (3, 3), (56, 56), stride=2),
        Layer("dense256", ChannelMap.grouped(256, 256, 1), (3, 3), (14, 14)),
        Layer("dense512", ChannelMap.grouped(512, 512, 1), (3, 3), (7, 7)),
        Layer("dense1x1", ChannelMap.grouped(512, 128, 1), (1, 1), (28, 28)),
    ]


def density_layers() -> list[Layer]:
    """One shape at each block size and density."""
    channels = 256
    return [
        Layer(f"block{block}-{density:.0%}", _pruned(channels, channels, (block, block), density), (3, 3), (14, 14))
        for block in (4, 8, 16, 32)
        for density in (0.0625, 0.125, 0.25, 0.5, 0.75, 1.0)
        if density >= block / channels  # any sparser leaves channels unconnected
    ]


SUITES = {"main": main_layers, "other": other_layers, "dense": dense_layers, "density": density_layers}
