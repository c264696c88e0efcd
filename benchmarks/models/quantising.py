"""The peers' own quantisers, with the settings that their documentation gives for speed."""

import logging
import sys
import tempfile
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from blocksparse.onnx import save

from ..problem import Array
from .case import Case, images
from .networks import kept_file, pruned
from .onnx_models import model_of

_SAMPLES = 8


def _samples() -> list[Array]:
    return list(np.ascontiguousarray(images(_SAMPLES).transpose(0, 3, 1, 2))[:, None])


def quantise(model: onnx.ModelProto, samples: Iterable[dict[str, Array]]) -> onnx.ModelProto:
    """With ONNX Runtime's quantiser: QDQ pairs, unsigned images, and a scale for each output."""
    from onnxruntime import quantization

    feeds = iter(samples)
    reader = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda _: next(feeds, None)})
    logging.disable(logging.WARNING)  # it advises folding batch norms, which is done already
    with tempfile.TemporaryDirectory() as folder:
        options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(model, file := Path(folder, "model.onnx"), reader(), **options)
        return onnx.load(file)


def by_onnxruntime(case: Case) -> onnx.ModelProto:
    """With a dynamic batch."""
    file = kept_file(f"{case.network}.onnx", (case, metadata.version("onnxruntime")), [Path(__file__)])
    if not file.exists():
        save(quantise(model_of(pruned(case), "batch"), ({"images": own} for own in _samples())), file)
    return onnx.load(file)


def import_openvino() -> Any:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # or the import would report itself to Intel
    import openvino

    return openvino


def by_nncf(case: Case) -> Any:
    """An OpenVINO model with a dynamic batch."""
    openvino = import_openvino()
    file = kept_file(f"{case.network}.xml", (case, metadata.version("nncf")), [Path(__file__)])
    if not file.exists():
        import nncf

        nncf.disable_logging()
        model = openvino.Core().read_model(model_of(pruned(case), "batch").SerializeToString())
        with tempfile.TemporaryDirectory(dir=file.parent) as folder:
            quantised = nncf.quantize(model, nncf.Dataset(_samples()), subset_size=_SAMPLES)
            openvino.save_model(quantised, partial := Path(folder, file.name), compress_to_fp16=False)
            for suffix in (".bin", ".xml"):
                partial.with_suffix(suffix).replace(file.with_suffix(suffix))
    return openvino.Core().read_model(file)
