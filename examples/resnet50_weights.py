"""The layers and pretrained weights of timm's ResNet-50, in NumPy arrays. Needs no framework."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file

REPOSITORY = "timm/resnet50.a1_in1k"
DEPTHS = (3, 4, 6, 3)  # residual units in each stage
EPSILON = 1e-5  # of every batch norm

Array = NDArray[Any]


class Weights(dict[str, Array]):
    """By PyTorch's names."""

    def __missing__(self, name: str) -> Array:
        sys.exit(f"the weights lack {name!r}, which {REPOSITORY} has")


class Convolution(NamedTuple):
    """With no bias, half its filter as padding on each side, and a batch norm after it."""

    name: str
    filter: Array  # (outputs, inputs, height, width)
    stride: int
    gamma: Array
    beta: Array
    mean: Array
    variance: Array

    @property
    def size(self) -> int:
        return int(self.filter.shape[-1])


class Unit(NamedTuple):
    """relu(expand(relu(spatial(relu(reduce(x))))) + shortcut(x)), where a shortcut of None passes x through."""

    name: str
    reduce: Convolution
    spatial: Convolution
    expand: Convolution
    shortcut: Convolution | None


def load(path: Path | None) -> Weights:
    """From a safetensors file, or else from the Hugging Face hub, whose client keeps a copy of the 100 MB."""
    if path is None:
        from huggingface_hub import hf_hub_download

        path = Path(hf_hub_download(REPOSITORY, "model.safetensors"))
    try:
        return Weights(load_file(path))
    except (OSError, SafetensorError) as problem:
        sys.exit(f"cannot read {path} as safetensors: {problem}")


def stem(weights: Weights) -> Convolution:
    return _convolution(weights, "conv1", "bn1", stride=2)


def units(weights: Weights) -> Iterator[Unit]:
    """Reads each only when asked, so the first needs no more than the tensors whose names begin with `layer1.0.`"""
    for stage, depth in enumerate(DEPTHS, 1):
        for index in range(depth):
            name, stride = f"layer{stage}.{index}", 2 if stage > 1 and index == 0 else 1
            yield Unit(
                name,
                _convolution(weights, f"{name}.conv1", f"{name}.bn1", 1),
                _convolution(weights, f"{name}.conv2", f"{name}.bn2", stride),
                _convolution(weights, f"{name}.conv3", f"{name}.bn3", 1),
                None if index else _convolution(weights, f"{name}.downsample.0", f"{name}.downsample.1", stride),
            )


def _convolution(weights: Weights, name: str, norm: str, stride: int) -> Convolution:
    statistics = (weights[f"{norm}.{part}"] for part in ("weight", "bias", "running_mean", "running_var"))
    return Convolution(name, weights[f"{name}.weight"], stride, *statistics)
