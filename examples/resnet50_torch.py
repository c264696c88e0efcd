"""Loads a pretrained ResNet-50 in PyTorch, converts it without loss, and then prunes it to a quarter."""

import argparse
import sys
from pathlib import Path

import torch
from resnet50_weights import DEPTHS, Weights, load, photos
from torch import Tensor, nn

from blocksparse.torch import sparsify

TOLERANCE = 1e-4  # of the largest logit


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, width, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = nn.Conv2d(width, 4 * width, 1, bias=False), nn.BatchNorm2d(4 * width)
        self.relu, self.downsample = nn.ReLU(inplace=True), nn.Identity()
        if inputs != 4 * width:
            shortcut = nn.Conv2d(inputs, 4 * width, 1, stride, bias=False)
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(4 * width))

    def forward(self, x: Tensor) -> Tensor:
        y = self.relu(self.bn1(self.conv1(x)))
        y = self.relu(self.bn2(self.conv2(y)))
        return self.relu(self.bn3(self.conv3(y)) + self.downsample(x))


class ResNet50(nn.Module):
    """With the names that timm's and torchvision's weights have."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        inputs = width = len(weights["conv1.weight"])
        self.conv1, self.bn1 = nn.Conv2d(3, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width)
        self.relu, self.maxpool = nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
        for stage, depth in enumerate(DEPTHS, 1):
            first = Bottleneck(inputs, width, 2 if stage > 1 else 1)
            rest = (Bottleneck(4 * width, width, 1) for _ in range(depth - 1))
            self.add_module(f"layer{stage}", nn.Sequential(first, *rest))
            inputs, width = 4 * width, 2 * width
        self.fc = nn.Linear(inputs, len(weights["fc.bias"]))
        self.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        x = self.maxpool(self.relu(self.bn1(self.conv1(x))))
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", nargs="?", type=Path, help="a safetensors file; the default is a download")
    dense, images = ResNet50(load(parser.parse_args().weights)), torch.from_numpy(photos(224)).movedim(-1, 1)
    want = dense(images)
    error = float((sparsify(dense, fuse=True, verbose=False)(images) - want).abs().max() / want.abs().max())
    print(f"Fused, with nothing pruned, the logits differ by {error:.1e} of the largest.")
    sparsify(dense, 0.25, fuse=True, example_inputs=(images,))
    sys.exit(not error < TOLERANCE)


if __name__ == "__main__":
    main()
