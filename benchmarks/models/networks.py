"""The stock networks, with random weights, and their pruned twins. They need no framework."""

import os
import zlib
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from blocksparse import pruning

from .case import CLASSES, IMAGE, Case, Job, Step

# Of a branch's last batch norm. With it, values neither explode nor shrink to subnormal numbers, which are slow.
_BRANCH_GAIN = 0.3


class _Network:
    """Collects steps. A tensor is the name of the step that gives it."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.shapes = {"images": (IMAGE[2], IMAGE[0])}  # channels, and the side of a square
        self._generator = np.random.default_rng(0)

    def add(self, kind: str, *inputs: str, shape: Any = None, weights: Any = (), **options: Any) -> str:
        name = f"{kind.replace(' ', '_')}_{len(self.steps)}"
        self.steps.append(Step(name, kind, list(inputs), options, list(weights)))
        self.shapes[name] = shape or self.shapes[inputs[0]]
        return name

    def window(self, kind: str, x: str, channels: int, size: int, stride: int, centred: bool, **others: Any) -> str:
        """Padded as "same" is, or if `centred`, by a step of its own, alike on both sides."""
        side = self.shapes[x][1]
        total = 0 if centred else max(size - 1 - (side - 1) % stride, 0)
        x = self.add("pad", x, padding=[(size // 2, size // 2)] * 2) if centred else x
        options = {"size": (size, size), "strides": (stride, stride), "padding": [(total // 2, total - total // 2)] * 2}
        return self.add(kind, x, shape=(channels, -(-side // stride)), **options, **others)

    def unit(
        self, x: str, channels: int, size: int, stride: int = 1, groups: int = 1, gain: float = 1, centred: bool = False
    ) -> str:
        """A convolution and a batch norm."""
        kernel = self.random(channels, self.shapes[x][0] // groups, size, size)
        x = self.window("conv", x, channels, size, stride, centred, groups=groups, weights=[kernel])
        gamma, beta, mean, variance = self._generator.uniform(-0.1, 0.1, (4, channels)).astype(np.float32)
        return self.add("batch norm", x, weights=[gain * (1 + gamma), beta, mean, 1 + variance], epsilon=1e-3)

    def random(self, *shape: int) -> Any:
        """He's initialisation."""
        return self._generator.standard_normal(shape, np.float32) * np.float32(np.sqrt(2 / np.prod(shape[1:])))

    def stage(self, x: str, depth: int, inner: int, outer: int, groups: int, strides: tuple[int, int]) -> str:
        """Of bottlenecks. `strides` are those of the first one's 1×1 and 3×3 layers."""
        for index in range(depth):
            first, second = (1, 1) if index else strides
            branch = self.add("relu", self.unit(x, inner, 1, first))
            branch = self.add("relu", self.unit(branch, inner, 3, second, groups))
            shortcut = x if index else self.unit(x, outer, 1, first * second)
            x = self.add("relu", self.add("add", self.unit(branch, outer, 1, gain=_BRANCH_GAIN), shortcut))
        return x


def _resnet50(network: _Network) -> str:
    """As in the paper and in Keras, with the strides in the 1×1 layers."""
    x = network.add("relu", network.unit("images", 64, 7, 2, centred=True))
    x = network.window("max pool", x, 64, 3, 2, centred=True)
    for stage, depth in enumerate((3, 4, 6, 3)):
        x = network.stage(x, depth, 64 << stage, 256 << stage, 1, (2 if stage else 1, 1))
    return x


def _resnext50(network: _Network) -> str:
    """32 groups of width 4."""
    x = network.window("max pool", network.add("relu", network.unit("images", 64, 7, 2)), 64, 3, 2, centred=False)
    for stage, depth in enumerate((3, 4, 6, 3)):
        x = network.stage(x, depth, 128 << stage, 256 << stage, 32, (1, 2 if stage else 1))
    return x


def _regnetx(network: _Network) -> str:
    """RegNetX-800MF, whose groups are 16 wide."""
    x = network.add("relu", network.unit("images", 32, 3, 2))
    for depth, width in zip((1, 3, 7, 5), (64, 128, 288, 672), strict=True):
        x = network.stage(x, depth, width, width, width // 16, (1, 2))
    return x


def _mobilenetv2(network: _Network) -> str:
    x = network.add("relu6", network.unit("images", 32, 3, 2))
    for depth, width, stride in zip(
        (1, 2, 3, 4, 3, 3, 1), (16, 24, 32, 64, 96, 160, 320), (1, 2, 2, 2, 1, 2, 1), strict=True
    ):
        for index in range(depth):
            branch = x if width == 16 else network.add("relu6", network.unit(x, 6 * network.shapes[x][0], 1))
            inner = network.shapes[branch][0]
            branch = network.add("relu6", network.unit(branch, inner, 3, 1 if index else stride, inner))
            branch = network.unit(branch, width, 1, gain=_BRANCH_GAIN if index else 0.7)
            x = network.add("add", branch, x) if index else branch
    return network.add("relu6", network.unit(x, 1280, 1))


_NETWORKS: dict[str, Callable[[_Network], str]] = {
    "resnet50": _resnet50,
    "resnext50": _resnext50,
    "regnetx": _regnetx,
    "mobilenetv2": _mobilenetv2,
}


@lru_cache(maxsize=1)
def stock(name: str) -> list[Step]:
    network = _Network()
    x = _NETWORKS[name](network)
    weights = [network.random(CLASSES, network.shapes[x][0]), np.zeros(CLASSES, np.float32)]
    network.add("dense", network.add("mean", x), weights=weights)
    return network.steps


def steps_of(job: Job) -> list[Step]:
    return job.steps or stock(job.case.network)


def pruned(case: Case) -> list[Step]:
    """With zeros where `sparsify` would drop weights, and the others larger to make up for them."""
    steps = stock(case.network)
    if case.density is None:
        return steps
    layers = [step for step in steps if step.kind == "conv"]
    masks = _quad_masks(case.density, layers) if case.int8 else _masks(case, layers)

    def with_zeros(step: Step) -> Step:
        kept = step.weights[0] * masks[step.name]
        return step._replace(weights=[kept * (np.linalg.norm(step.weights[0]) / np.linalg.norm(kept))])

    return [with_zeros(step) if step.name in masks else step for step in steps]


def _quad_masks(density: float, layers: list[Step]) -> dict[str, Any]:
    """The largest blocks of each layer, but for the stem and the depthwise ones."""
    masks = {}
    for step in layers:
        if (kernel := step.weights[0]).shape[1] % 4 == 0:
            sizes = np.square(kernel.reshape(len(kernel), -1, 4, *kernel.shape[2:])).sum(2)
            masks[step.name] = np.repeat(sizes >= np.quantile(sizes, 1 - density), 4, axis=1)
    return masks


def kept_file(name: str, key: object, sources: list[Path]) -> Path:
    """A place for what takes long to make. It changes with the key, these networks and the other sources."""
    number = zlib.crc32(repr(key).encode() + b"".join(own.read_bytes() for own in (Path(__file__), *sources)))
    (folder := Path(__file__).parents[2] / "build" / "benchmarks").mkdir(parents=True, exist_ok=True)
    return folder / f"{number:08x}-{name}"


def _masks(case: Case, layers: list[Step]) -> dict[str, Any]:
    """Each broadcasts to its kernel. Regrouping takes seconds, so they are kept."""
    file = kept_file(f"{case.network}.npz", case, sorted(Path(pruning.__file__).parent.glob("*.py")))
    if not file.exists():
        masks = {}
        for step in layers:
            kernel = pruning.Kernel(step.weights[0].transpose(2, 3, 1, 0), step.options["groups"])
            (choice,) = pruning.Pruning(case.density, case.block).choose([kernel], merges=True)
            kept = np.zeros(kernel.channels, bool)
            kept[choice.channel_map.pair_channels()] = True
            masks[step.name] = kernel.within_groups(kept).T[..., None, None]
        np.savez_compressed(partial := file.with_suffix(f".{os.getpid()}.npz"), allow_pickle=False, **masks)
        partial.replace(file)
    with np.load(file) as stored:
        return dict(stored)
