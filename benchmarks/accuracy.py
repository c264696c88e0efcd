"""Accuracy against speed after `blocksparse compress`, beside ONNX Runtime and OpenVINO in float32 and in int8.

The model is timm's ResNet-50, or a DETR. It is calibrated on 256 of the images with even numbers, and measured on those
with odd ones. Models and accuracies are kept in a folder, so a second run only times them.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from blocksparse.cli._samples import read_photo
from blocksparse.onnx import save
from blocksparse.onnx._comparison import _session

from .models.quantising import import_openvino, quantise
from .problem import Array
from .timing import medians

sys.path.append(str(Path(__file__).parents[1] / "examples"))

import compress
import resnet50_weights

CALIBRATED = 256
_SURE, _FOUND, _OVERLAP = 0.9, 0.5, 0.5  # a dense detection's score, its match's, and their intersection over union

Run = Callable[[Array], list[Array]]


class Point(NamedTuple):
    runtime: str
    kind: str  # "float32", "int8", or one of our densities
    score: float
    seconds: float  # for one image


class Photos:
    def __init__(self, files: list[Path], size: int, border: int) -> None:
        self._files, self._size, self._border = files, size, border

    @cache  # noqa: B019
    def _pixels(self, number: int) -> Array:
        middle = slice(self._border, self._border + self._size)
        return read_photo(self._files[number], (self._size + 2 * self._border,) * 2)[middle, middle]

    def __getitem__(self, number: int) -> Array:
        """As a batch of one."""
        pixels = (self._pixels(number) / np.float32(255) - resnet50_weights.MEAN) / resnet50_weights.DEVIATION
        return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)

    def calibration(self) -> list[Array]:
        return [self[own] for own in np.random.default_rng(0).permutation(np.arange(0, 1000, 2))[:CALIBRATED]]


def in_onnxruntime(file: Path) -> Run:
    session = _session(file, None)
    return lambda x: list(session.run(None, {"x": x}))


def in_openvino(file: Path) -> Run:
    """It is fastest with fixed sizes, so it compiles the model for each shape."""
    core = import_openvino().Core()

    @cache
    def request(shape: tuple[int, ...]) -> Any:
        (model := core.read_model(file)).reshape(list(shape))
        options = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
        return core.compile_model(model, "CPU", options).create_infer_request()

    return lambda x: list(request(x.shape).infer([x], share_inputs=True).values())


def by_nncf(dense: Path, samples: list[Array], file: Path, is_transformer: bool) -> None:
    openvino = import_openvino()
    import nncf

    nncf.disable_logging()
    options: dict[str, Any] = {"model_type": nncf.ModelType.TRANSFORMER} if is_transformer else {}
    model = nncf.quantize(openvino.Core().read_model(dense), nncf.Dataset(samples), subset_size=len(samples), **options)
    openvino.save_model(model, file, compress_to_fp16=False)


def by_blocksparse(dense: Path, samples: list[Array], file: Path, density: float) -> None:
    """In a process of its own, whose time and memory it prints."""
    np.save(arrays := file.with_suffix(".npy"), np.concatenate(samples))
    words = ["compress", dense, "--calibration", arrays, "-o", file, "--standard", file.with_suffix(".standard.onnx")]
    words += ["--density", density] * (density < 1)
    start = time.perf_counter()
    with file.with_suffix(".txt").open("w") as report:
        process = subprocess.Popen([sys.executable, "-m", "blocksparse.cli", *map(str, words)], stdout=report)
        _, status, usage = os.wait4(process.pid, 0)
        arrays.unlink()
        if status:
            sys.exit(1)
        cost = f"{time.perf_counter() - start:.0f} s, {usage.ru_utime + usage.ru_stime:.0f} s of CPU time"
        for stream in report, sys.stdout:
            print(f"Compressing to {density} took {cost}, and {usage.ru_maxrss * 1024 / 1e9:.1f} GB.", file=stream)


def detections(outputs: list[Array], least: float) -> tuple[Array, Array]:
    """The classes, and the boxes' corners. DETR's last class stands for no object."""
    logits, boxes = outputs[0][0], outputs[1][0]
    shares = np.exp(logits - logits.max(axis=1, keepdims=True))
    shares = (shares / shares.sum(axis=1, keepdims=True))[:, :-1]
    is_found = shares.max(axis=1) > least
    centres, sizes = np.split(boxes[is_found], 2, axis=1)
    return shares.argmax(axis=1)[is_found], np.stack([centres - sizes / 2, centres + sizes / 2], axis=1)


def refound(dense: list[Array], other: list[Array]) -> Iterator[bool]:
    """For each object that the dense model is sure of. A detection matches only one."""
    classes, boxes = detections(other, _FOUND)
    for kind, box in zip(*detections(dense, _SURE), strict=True):
        shared = (np.minimum(boxes[:, 1], box[1]) - np.maximum(boxes[:, 0], box[0])).clip(0).prod(axis=1)
        both = (boxes[:, 1] - boxes[:, 0]).prod(axis=1) + (box[1] - box[0]).prod() - shared
        overlaps = shared / both * (classes == kind)
        if is_found := bool(overlaps.max(initial=0) > _OVERLAP):
            classes[overlaps.argmax()] = -1
        yield is_found


def plot(points: list[Point], title: str, measure: str, batch: int, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    ours = [own for own in points if own.runtime == "blocksparse"]
    axes.plot([1 / own.seconds for own in ours], [100 * own.score for own in ours], "o-", label="blocksparse, int8")
    labelled = [(own, own.kind) for own in ours]
    for kind, marker in ("float32", "s"), ("int8", "D"):
        if peers := [own for own in points if own.kind == kind]:
            best = min(peers, key=lambda own: own.seconds)
            axes.plot(1 / best.seconds, 100 * best.score, marker, color="0.35", label=f"the fastest {kind} runtime")
            labelled.append((best, f"{best.runtime}\n{kind}"))
    for own, text in labelled:
        offset, ha, va = ((5, 6), "left", "baseline") if own in ours else ((0, -8), "center", "top")
        axes.annotate(
            text, (1 / own.seconds, 100 * own.score), offset, textcoords="offset points", fontsize=9, ha=ha, va=va
        )
    scores = [100 * own.score for own, _ in labelled]
    axes.set(title=title, xlabel=f"images per second, at batch {batch}", ylabel=f"{measure}, %")
    axes.set(xlim=(0, 1.2 * axes.get_xlim()[1]), ylim=(min(scores) - 5, max(scores) + 1.5))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(loc="lower left")
    figure.savefig(path, dpi=140)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, help="one JPEG for each of ImageNet's 1,000 classes, in the order of their names")
    add("--densities", nargs="+", type=float, default=[1, 0.6, 0.5, 0.4], help="1 is int8 alone")
    add("--detr", type=Path, metavar="FILE", help="as benchmarks.real_models exports it, in place of ResNet-50")
    add("--measured", type=int, default=500, help="how many images")
    add("--no-peers", action="store_true")
    add("--batches", nargs="+", type=int, default=[1, 8], help="to time; the plot shows the first")
    add("--rounds", type=int, default=15, help="of timing")
    add("--keep", type=Path, default=Path("build/accuracy"), metavar="FOLDER")
    add("--plot", type=Path, metavar="FILE")
    options = parser.parse_args()
    files = sorted(file for file in options.folder.glob("*") if file.suffix.lower() in (".jpg", ".jpeg"))
    if len(files) != 1000:
        parser.error(f"{options.folder} must hold 1,000 JPEG files, got {len(files)}")
    name, measure = ("DETR", "the dense model's objects found") if options.detr else ("ResNet-50", "top-1")
    photos = Photos(files, 384, 0) if options.detr else Photos(files, 224, 16)
    numbers = [2 * (own * 500 // options.measured) + 1 for own in range(options.measured)]
    (folder := options.keep / name.lower()).mkdir(parents=True, exist_ok=True)
    if not (dense := options.detr or folder / "dense.onnx").exists():
        save(compress.onnx_model(resnet50_weights.load(None)), dense)

    def made(file: str, make: Callable[[list[Array], Path], None]) -> Path:
        if not (folder / file).exists():
            make(photos.calibration(), folder / file)
        return Path(folder, file)

    def by_onnxruntime(samples: list[Array], file: Path) -> None:
        save(quantise(onnx.load(dense), ({"x": own} for own in samples)), file)

    runs = {("ONNX Runtime", "float32"): in_onnxruntime(dense)}
    for density in options.densities:
        file = made(f"{density:g}.onnx", partial(by_blocksparse, dense, density=density))
        runs["blocksparse", f"density {density:g}"] = in_onnxruntime(file)
    if not options.no_peers:
        runs["OpenVINO", "float32"] = in_openvino(dense)
        runs["ONNX Runtime", "int8"] = in_onnxruntime(made("onnxruntime.onnx", by_onnxruntime))
        file = made("nncf.xml", partial(by_nncf, dense, is_transformer=bool(options.detr)))
        runs["OpenVINO", "int8"] = in_openvino(file)

    @cache
    def outputs(key: tuple[str, str]) -> list[list[Array]]:
        return [runs[key](photos[number])[:2] for number in numbers]

    def hits(key: tuple[str, str]) -> list[bool]:
        if options.detr:
            return [hit for pair in zip(outputs(next(iter(runs))), outputs(key), strict=True) for hit in refound(*pair)]
        return [bool(own[0].argmax() == number) for own, number in zip(outputs(key), numbers, strict=True)]

    record = folder / f"hits-{options.measured}.json"
    counts = json.loads(record.read_text()) if record.exists() else {}
    for key in (key for key in runs if ", ".join(key) not in counts):
        counts[", ".join(key)] = sum(found := hits(key)), len(found)
        record.write_text(json.dumps(counts))
    scores = [np.divide(*counts[", ".join(key)]) for key in runs]
    rows = [[name, measure], *([", ".join(key), f"{score:.1%}"] for key, score in zip(runs, scores, strict=True))]
    for batch in options.batches:
        images = np.concatenate([photos[number] for number in numbers[:batch]])
        seconds = medians([partial(run, images) for run in runs.values()], options.rounds, turn=5 if batch == 1 else 3)
        points = [Point(*key, score, own / batch) for key, score, own in zip(runs, scores, seconds, strict=True)]
        base = min((own.seconds for own in points if own.kind == "int8"), default=points[0].seconds)
        cells = [[f"{own.seconds * batch * 1e3:.1f}", f"{base / own.seconds:.2f}×"] for own in points]
        rows = [row + own for row, own in zip(rows, [[f"Batch {batch}", "Speed"], *cells], strict=True)]
        if options.plot and batch == options.batches[0]:
            plot(points, f"{name}, from {CALIBRATED} unlabelled photos", measure, batch, options.plot)
    rows.insert(1, ["---"] * len(rows[0]))
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))


if __name__ == "__main__":
    main()
