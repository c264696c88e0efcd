"""Compiles other people's models, as they are and with blocks of zeros, and checks their results and their times.

Exporting them needs transformers, timm, ultralytics and segmentation-models-pytorch, and the Hugging Face hub. The
files are kept in FOLDER, so later runs need only blocksparse[onnx].
"""

import argparse
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

_LEAST_RATIO = 0.97


def _export(model: Any, shape: tuple[int, ...], path: Path, dynamo: bool = False, opset: int = 17) -> None:
    """With a dynamic batch. PyTorch has two exporters, which spell the same layers differently."""
    import torch

    names = {"input_names": ["x"], "external_data": False}
    if dynamo:
        torch.onnx.export(model.eval(), (torch.randn(2, *shape),), path, dynamic_shapes=[{0: "batch"}], **names)
    else:
        older = {"dynamo": False, "opset_version": opset, "dynamic_axes": {"x": {0: "batch"}}}
        torch.onnx.export(model.eval(), (torch.randn(1, *shape),), path, **older, **names)


def _with_statistics(model: Any, shape: tuple[int, ...]) -> Any:
    """Without them, a random network's values would shrink to subnormal numbers, which are slow."""
    import torch

    torch.optim.swa_utils.update_bn([torch.randn(2, *shape)], model)
    return model


def _from_hub(kind: str, name: str, shape: tuple[int, ...], part: str = "") -> Callable[[Path], None]:
    def export(path: Path) -> None:
        import transformers

        model = getattr(transformers, kind).from_pretrained(name, attn_implementation="eager")
        _export(model.get_submodule(part), shape, path)

    return export


def _from_timm(name: str, **options: Any) -> Callable[[Path], None]:
    def export(path: Path) -> None:
        import timm

        _export(_with_statistics(timm.create_model(name), (3, 224, 224)), (3, 224, 224), path, **options)

    return export


def _piper(path: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(
        hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"), path
    )


def _yolo(path: Path) -> None:
    from ultralytics.nn.tasks import DetectionModel

    model = _with_statistics(DetectionModel("yolo11n.yaml", verbose=False), (3, 320, 320))
    model.model[-1].export, model.model[-1].format = True, "onnx"
    _export(model, (3, 640, 640), path)


def _unet(path: Path) -> None:
    from segmentation_models_pytorch import Unet

    _export(_with_statistics(Unet("resnet18", encoder_weights=None, classes=2), (3, 256, 256)), (3, 256, 256), path)


_EXPORTERS = {
    "resnet50": _from_hub("ResNetForImageClassification", "microsoft/resnet-50", (3, 224, 224)),
    "detr": _from_hub("DetrForObjectDetection", "facebook/detr-resnet-50", (3, 384, 384)),
    "whisper": _from_hub("WhisperModel", "openai/whisper-tiny", (80, 3000), "encoder"),
    "piper": _piper,
    "yolo": _yolo,
    "unet": _unet,
    "mobilenetv3": _from_timm("mobilenetv3_large_100", dynamo=True),
    "convnext": _from_timm("convnext_tiny"),
}


def _inputs(name: str, path: Path, batch: int) -> dict[str, Any]:
    from blocksparse.onnx._comparison import random_inputs

    if name != "piper":
        return random_inputs(path, batch)
    phonemes = np.random.default_rng(0).integers(1, 100, (1, 60))
    return {"input": phonemes, "input_lengths": np.array([60]), "scales": np.array([0, 1, 0], np.float32)}  # no noise


def with_zeros(model: onnx.ModelProto, density: float, block: int) -> onnx.ModelProto:
    """Keeps random blocks of each ungrouped layer, and makes up for the rest in size."""
    generator = np.random.default_rng(0)
    layers = [node for node in model.graph.node if node.op_type in ("Conv", "ConvTranspose", "MatMul", "Gemm")]
    names = {node.input[1] for node in layers if all(own.name != "group" or own.i == 1 for own in node.attribute)}
    for tensor in model.graph.initializer:
        if tensor.name in names and len(tensor.dims) > 1 and min(tensor.dims[:2]) >= 2 * block:
            weights = numpy_helper.to_array(tensor)
            rows, columns = (-(-size // block) for size in weights.shape[:2])
            ranks = generator.random((rows, columns)).argsort(axis=1)
            tiles = ranks < max(1, round(density * columns))
            kept = np.kron(tiles, np.ones((block, block), np.float32))[: weights.shape[0], : weights.shape[1]]
            pruned = (weights.T * kept.T).T / np.float32(np.sqrt(kept.mean()) * 1.1)
            tensor.CopyFrom(numpy_helper.from_array(pruned, tensor.name))
    return model


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.real_models", description=__doc__)
    add = parser.add_argument
    add("folder", type=Path)
    add("--only", nargs="+", choices=_EXPORTERS, default=list(_EXPORTERS))
    add("--densities", nargs="*", type=float, default=[1, 0.25], help="1 is the model as it is; none only exports")
    add("--block", type=int, default=16)
    add("--int8", action="store_true", help="quantises each with ONNX Runtime's quantiser first")
    add("--batch", type=int, default=1)
    add("--threads", type=int)
    add("--seconds", type=float, default=4, help="for timing each model; 0 only checks results")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    faults = 0
    for name in options.only:
        if not (path := options.folder / f"{name}.onnx").exists():
            _EXPORTERS[name](partial := path.with_suffix(".partial.onnx"))
            partial.rename(path)
        for density in options.densities:
            faults += not _holds(name, path, density, options)
    return int(faults > 0)


def _holds(name: str, path: Path, density: float, options: argparse.Namespace) -> bool:
    import blocksparse.onnx
    from blocksparse.onnx._comparison import compare

    stock = onnx.load(path) if density == 1 else with_zeros(onnx.load(path), density, options.block)
    if options.int8:
        from .models.quantising import quantise

        stock = quantise(stock, [_inputs(name, path, 1)])
    fast, report = blocksparse.onnx.compile(stock, verbose=False, return_report=True)
    found = compare(stock, fast, _inputs(name, path, options.batch), options.threads, options.seconds)
    line = f"{name} at density {density:g}: {report.converted} of {len(report.layers)} layers converted"
    line += f", outputs differ by {found.difference:.1e}{'' if found.agrees else ' (WRONG)'}"
    is_slower = bool(report.converted and options.seconds and found.speedup < _LEAST_RATIO)
    if options.seconds:
        line += f", {found.stock_seconds * 1e3:.1f} -> {found.seconds * 1e3:.1f} ms, {found.speedup:.2f}x"
    print(line + " (SLOWER)" * is_slower, flush=True)
    return found.agrees and not is_slower


if __name__ == "__main__":
    sys.exit(main())
