"""Runs a pruned ResNet-50 on the tuned CUDA kernels in float16, holds it to the CPU's, and times it beside cuDNN."""

import argparse
import json
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from resnet50_weights import Weights, photos, random_weights

from ..device import Device, Tensor, add_device_options, start_device
from ..faults import Fault, faults_in, first_wrong_element
from ..results import kernel_of
from . import weights as stored
from .networks import Layer, Sparse, Stock

# Of an element's error, as a share of its own size plus the typical element's. One layer has two roundings at most.
_LAYER_TOLERANCE, _LOGIT_TOLERANCE = 5e-3, 2e-2


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.resnet50", description=__doc__)
    add = parser.add_argument
    add("--weights", type=Path, metavar="FILE", help="as `make gpu-stage` writes it; the default is random weights")
    add("--width", type=int, choices=(16, 32, 64), default=64, help="of the stem, with random weights; default: 64")
    add("--batch", type=int, default=128, help="default: 128")
    add("--size", type=int, default=224, help="the images' height and width; default: 224")
    add("--json", type=Path, metavar="FILE")
    add_device_options(parser)
    options = parser.parse_args(arguments)
    if min(options.batch, options.size) < 1:
        parser.error("--batch and --size must be 1 or more")
    if options.weights and not options.weights.is_file():
        parser.error(f"there is no file {options.weights}")
    return options


def _wrong_in(got: Tensor, want: Tensor, tolerance: float) -> str:
    """The batch repeats the samples that `want` holds."""
    want = want.to(got.device)[torch.arange(len(got)) % len(want)]
    return first_wrong_element(got, want, tolerance * (want.abs() + want.square().mean().sqrt()))


def _faults_of(layer: Layer, on_cpu: Stock, samples: int) -> list[Fault]:
    """From the layer's own input, since a pruned network's logits hardly depend on its early layers."""
    x, residual = (own if own is None else own[:samples].float().cpu() for own in (layer.x, layer.residual))
    wrong = _wrong_in(layer.y, on_cpu.layer(layer.convolution, x, residual, layer.has_relu), _LAYER_TOLERANCE)
    name = layer.convolution.name
    return faults_in(name, layer.trials) + [Fault(name, layer.choice, wrong)] * bool(wrong)


def run(device: Device, weights: Weights, batch: int, size: int) -> dict[str, Any]:
    samples = torch.from_numpy(photos(size)[:batch]).movedim(-1, 1).half()
    on_cpu, ours = Stock(weights, "cpu", torch.float32), Sparse(weights, device)
    want = on_cpu(samples.float())
    images = ours.image([batch, *samples.shape[1:]]).copy_(samples[torch.arange(batch) % len(samples)])
    start = time.monotonic()
    ours(images)
    document: dict[str, Any] = {"first_call_seconds": time.monotonic() - start, "seconds": {}, "logit_errors": {}}
    faults = [fault for layer in ours.layers.values() for fault in _faults_of(layer, on_cpu, len(samples))]

    networks = {"ours": ours, "cuDNN": Stock(weights, device.place, torch.float16)}
    if device.place == "cuda":
        networks["cuDNN, fused"] = Stock(weights, device.place, torch.float16, is_fused=True)
    for name, network in networks.items():
        network(images)
        replay, [logits] = device.capture(lambda network=network: [network(images)])  # type: ignore[misc]
        logits.fill_(float("nan"))
        replay()
        if wrong := _wrong_in(logits, want, _LOGIT_TOLERANCE):
            faults.append(Fault("logits", name, wrong))
        document["logit_errors"][name] = float((logits[: len(want)].cpu() - want).abs().max() / want.abs().max())
        document["seconds"][name] = device.seconds(replay)
    layers = [
        {"layer": name, "choice": own.choice, "trials": [trial._asdict() for trial in own.trials]}
        for name, own in ours.layers.items()
    ]
    return document | {"faults": [fault._asdict() for fault in faults], "layers": layers}


def main(arguments: list[str]) -> int:
    options = parse(arguments)
    device = start_device(options)
    weights = stored.read(options.weights) if options.weights else stored.pruned(random_weights(options.width))
    document = run(device, weights, options.batch, options.size)
    if options.json:
        options.json.write_text(json.dumps(document, indent=2) + "\n")

    kind = "Pretrained" if options.weights else "Random"
    print(f"{kind} weights at density {stored.DENSITY}, {options.batch} photos of {options.size}, on {device.name}")
    kernels = Counter(kernel_of(layer["choice"]) for layer in document["layers"])
    checked = sum(len(layer["trials"]) for layer in document["layers"])
    print(
        f"The first call took {document['first_call_seconds']:.1f} s, checked {checked} candidates and chose", end=" "
    )
    print(", ".join(f"{name} {count} times" for name, count in kernels.most_common()))
    for name, seconds in document["seconds"].items():
        print(f"{name}: {seconds * 1e3:.2f} ms; logits off by {document['logit_errors'][name]:.1e} of the largest")
    for fault in document["faults"]:
        print("FAILED", *fault.values(), sep=": ")
    return int(bool(document["faults"]))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
