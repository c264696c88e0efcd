"""Trains a residual network on Zalando Research's Fashion-MNIST, prunes it for int8, and recovers its accuracy.

The result is set against the same network in dense int8, and against a narrower one. It takes about ten minutes.
"""

import argparse
import gzip
import tempfile
import timeit
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import blocksparse.onnx
from blocksparse.torch import recover, sparsify

DENSITY, BATCH, CALIBRATED = 0.25, 128, 512


def read(folder: Path, part: str) -> tuple[Tensor, Tensor]:
    images, labels = (
        np.frombuffer(gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=header)
        for name, header in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return torch.tensor(images).view(-1, 1, 28, 28) / 255, torch.tensor(labels).long()


def layer(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(layer(width, width), nn.ReLU(), layer(width, width))

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.branch(x) + x)


def trained(width: int, data: tuple[Tensor, Tensor], epochs: int) -> nn.Module:
    """One residual unit at 14×14, and two of twice the width at 7×7."""
    model = nn.Sequential(
        *(layer(1, width, 2), nn.ReLU(), Residual(width)),
        *(layer(width, 2 * width, 2), nn.ReLU(), Residual(2 * width), Residual(2 * width)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2 * width, 10)),
    ).to(memory_format=torch.channels_last)
    batches = [own for _ in range(epochs) for own in torch.randperm(len(data[0])).split(BATCH)]
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, len(batches), pct_start=0.1)
    for batch in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(data[0][batch]), data[1][batch]).backward()
        optimizer.step()
        schedule.step()
    return model.eval()


def in_int8(model: nn.Module, samples: Tensor) -> Any:
    """A standard ONNX model. Quantising keeps the blocks of zeros."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        file, free = Path(folder, "model.onnx"), {0: torch.export.Dim.DYNAMIC}
        torch.onnx.export(model, (samples[:2],), file, input_names=["x"], dynamic_shapes=[free], verbose=False)
        return blocksparse.onnx.sparsify(file, calibration=samples.numpy(), int8=True, verbose=False)


def show(name: str, model: Any, test: tuple[Tensor, Tensor]) -> None:
    session, batches = blocksparse.onnx.InferenceSession(model), [own.numpy() for own in test[0].split(BATCH)]
    guesses = np.concatenate([session.run(None, {"x": own})[0].argmax(axis=1) for own in batches])
    seconds = np.median(timeit.repeat(lambda: session.run(None, {"x": batches[0]}), number=1, repeat=50))
    print(f"{name:<36}{np.mean(guesses == test[1].numpy()):8.2%}{seconds * 1e3:8.1f} ms", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with the four .gz files, as in Debian's dataset-fashion-mnist")
    parser.add_argument("--width", type=int, default=48)
    parser.add_argument("--narrow", type=int, default=28, help="the width of the narrower dense network")
    parser.add_argument("--epochs", type=int, default=2, help="of training, and again of recovery")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="for the standard int8 files")
    options = parser.parse_args()
    try:
        data, test = read(options.folder, "train"), read(options.folder, "t10k")
    except (OSError, EOFError, ValueError) as problem:
        parser.error(f"cannot read Fashion-MNIST from {options.folder}: {problem}")
    torch.manual_seed(0)
    samples = data[0][:CALIBRATED]

    dense = trained(options.width, data, options.epochs)
    sparse = sparsify(dense, DENSITY, calibration=samples, block="int8", verbose=False)
    models = {"dense": in_int8(dense, samples), "calibrated": in_int8(sparse, samples)}
    recover(sparse, dense, data[0], options.epochs, batch_size=BATCH)
    models["recovered"] = in_int8(sparse, samples)
    models["narrow"] = in_int8(trained(options.narrow, data, 2 * options.epochs), samples)

    with torch.no_grad():
        right = (torch.cat([dense(own) for own in test[0].split(BATCH)]).argmax(1) == test[1]).float().mean()
    print(f"In float32 the dense network gets {right:.2%} right. In int8, with a batch of {BATCH}:")
    for name, model in models.items():
        if options.save:
            blocksparse.onnx.save(model, options.save / f"{name}.onnx")
        if name in ("dense", "narrow"):
            show(f"{name}, in ONNX Runtime alone", model, test)
        show(f"{name}, compiled", blocksparse.onnx.compile(model, verbose=False), test)


if __name__ == "__main__":
    main()
