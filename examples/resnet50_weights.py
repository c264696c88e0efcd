"""The layers and pretrained weights of timm's ResNet-50, and photos for it, in NumPy arrays. Needs no framework."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

REPOSITORY = "timm/resnet50.a1_in1k"
DEPTHS = (3, 4, 6, 3)  # residual units in each stage
EPSILON = 1e-5  # of every batch norm
# Of each colour in ImageNet, on a scale from 0 to 1.
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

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
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    if path is None:
        from huggingface_hub import hf_hub_download

        path = Path(hf_hub_download(REPOSITORY, "model.safetensors"))
    try:
        return Weights(load_file(path))
    except (OSError, SafetensorError) as problem:
        sys.exit(f"cannot read {path} as safetensors: {problem}")


def random_weights(width: int) -> Weights:
    """For a network whose stem has `width` channels, where the real one has 64, and which has 10 classes."""
    rng, weights = np.random.default_rng(0), Weights()

    def add(name: str, norm: str, inputs: int, outputs: int, size: int) -> None:
        weights[f"{name}.weight"] = rng.normal(0, (inputs * size**2) ** -0.5, (outputs, inputs, size, size))
        weights.update({f"{norm}.{part}": rng.uniform(0.5, 1.5, outputs) for part in ("weight", "running_var")})
        weights.update({f"{norm}.{part}": rng.normal(0, 0.1, outputs) for part in ("bias", "running_mean")})

    channels = width
    add("conv1", "bn1", 3, channels, 7)
    for stage, depth in enumerate(DEPTHS, 1):
        add(f"layer{stage}.0.downsample.0", f"layer{stage}.0.downsample.1", channels, 4 * width, 1)
        for unit in (f"layer{stage}.{index}" for index in range(depth)):
            for number, shape in enumerate([(channels, width, 1), (width, width, 3), (width, 4 * width, 1)], 1):
                add(f"{unit}.conv{number}", f"{unit}.bn{number}", *shape)
            channels = 4 * width
        width *= 2
    weights.update({"fc.weight": rng.standard_normal((10, channels)), "fc.bias": rng.standard_normal(10)})
    return Weights({name: array.astype(np.float32) for name, array in weights.items()})


def photos(size: int) -> Array:
    """scikit-learn's two, a temple and a flower, as normalised squares with channels last."""
    from PIL import Image, ImageOps
    from sklearn.datasets import load_sample_images

    squares = [ImageOps.fit(Image.fromarray(photo), (size, size)) for photo in load_sample_images().images]
    return np.asarray((np.array(squares) / 255 - MEAN) / DEVIATION, np.float32)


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
