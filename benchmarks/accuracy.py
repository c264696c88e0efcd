"""The top-1 of a pretrained ResNet-50 after `sparsify`, with and without calibration, on a folder of images."""

import argparse
import resource
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from .problem import Array
from .timing import timed

sys.path.append(str(Path(__file__).parents[1] / "examples"))

import resnet50
import resnet50_weights

from blocksparse import sparsify

CALIBRATED, MEASURED = 256, 500


def read(files: list[Path]) -> Array:
    """The middle 224 pixels of 256."""
    squares = (ImageOps.fit(Image.open(file).convert("RGB"), (256, 256)).crop((16, 16, 240, 240)) for file in files)
    return np.stack(
        [((np.asarray(own) / 255 - resnet50_weights.MEAN) / resnet50_weights.DEVIATION).astype("f4") for own in squares]
    )


def race(*models: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        files = [f"{folder}/{name}.keras" for name in ("stock", "pruned")]
        for model, file in zip(models, files, strict=True):
            model.save(file)
        subprocess.run([sys.executable, "-m", "benchmarks.models", "--rounds=15", "--saved", *files], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, help="one JPEG for each of ImageNet's 1,000 classes, in the order of their names")
    add("--densities", nargs="+", type=float, default=[0.75, 0.5])
    add("--block", nargs=2, type=int, metavar=("INPUTS", "OUTPUTS"))
    add("--uncalibrated", action="store_true")
    add("--race", action="store_true", help="also time each model against the dense runtimes")
    add("--plot", type=Path, metavar="FILE", help="for the last report's picture")
    options = parser.parse_args()
    files = sorted(file for file in options.folder.glob("*") if file.suffix.lower() in (".jpg", ".jpeg"))
    if len(files) != 1000:
        parser.error(f"{options.folder} must hold 1,000 JPEG files, got {len(files)}")
    order = np.random.default_rng(0).permutation(len(files))
    labels, samples = order[CALIBRATED:], read([files[own] for own in order[:CALIBRATED]])

    def top_1(model: Any) -> str:
        parts = np.array_split(labels, 40)
        guesses = [model.predict_on_batch(read([files[own] for own in part])).argmax(axis=1) for part in parts]
        measured, rest = np.split(np.concatenate(guesses) == labels, [MEASURED])
        return f"top-1 {measured.mean():.1%} ({rest.mean():.1%} on the other {len(rest)} images)"

    dense = resnet50.keras_model(resnet50_weights.load(None))
    print(f"Dense: {top_1(dense)}", flush=True)
    calibration = None if options.uncalibrated else samples
    for density in options.densities:
        seconds, (sparse, report) = timed(
            partial(
                sparsify,
                dense,
                density,
                options.block,
                calibration=calibration,
                fuse=True,
                verbose=False,
                return_report=True,
            )
        )
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        share = report.flops_after / report.flops_before
        print(report)
        print(f"{top_1(sparse)} with {share:.1%} of the operations, in {seconds:.0f} s and {peak:.1f} GB", flush=True)
        if options.plot:
            report.plot(options.plot)
        if options.race:
            race(dense, sparse)


if __name__ == "__main__":
    main()
