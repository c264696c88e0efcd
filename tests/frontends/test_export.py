"""A sparse model leaves its framework as a standard ONNX file, or as a program of `torch.export`."""

import os
import subprocess
import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest

from blocksparse import ChannelMap
from blocksparse.core import _c_api

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
pytest.importorskip("onnxruntime")

from torch import nn  # noqa: E402

from blocksparse.torch import BlocksparseConv as Conv  # noqa: E402
from blocksparse.torch import BlocksparseConvTranspose as Transpose  # noqa: E402
from blocksparse.torch import BlocksparseLinear, sparsify  # noqa: E402
from blocksparse.torch._fused import Fused  # noqa: E402
from tests.frontends.onnx_files import assert_gives, products_in  # noqa: E402

OVERLAPPING = ChannelMap([([0, 2], [1, 3]), ([1, 2], [0, 3])], 4, 4)  # 7 pairs
GROUPED, DEPTHWISE = ChannelMap.grouped(4, 6, 2), ChannelMap.depthwise(4, 2)
WIDE = ChannelMap([([0, 1], range(700)), ([2], range(700, 1000))], 4, 1000)  # past what the exporter folds


def export(exporter, model, x, path):
    """With any batch and image size."""
    axes = [0, *range(2, x.dim())]
    if exporter == "torchscript":
        torch.onnx.export(model, (x,), path, dynamo=False, input_names=["x"], dynamic_axes={"x": axes})
        return
    free = [dict.fromkeys(axes, torch.export.Dim.DYNAMIC)]
    if exporter == "program":
        model = torch.export.export(model, (x,), dynamic_shapes=free)
    torch.onnx.export(model, (x,), path, dynamic_shapes=free, verbose=False)


def assert_same(path, model, *shapes):
    for x in map(torch.randn, shapes):
        with torch.no_grad():
            wanted = model(x)
        assert_gives(path, [x.numpy()], [own.numpy() for own in (wanted if isinstance(wanted, list) else [wanted])])


class EveryKind(nn.Module):
    def __init__(self):
        super().__init__()
        self.on_images = nn.ModuleList(
            [
                Conv(WIDE, 3, 2, 1),
                Conv(GROUPED, (2, 3), padding="same", dilation=(1, 2), bias=False),
                Conv(DEPTHWISE, 3, padding=(1, 2), padding_mode="reflect"),
                Conv(OVERLAPPING, 2, padding="same", padding_mode="replicate"),
                Conv(OVERLAPPING, 3, padding=1, padding_mode="circular"),
                Transpose(OVERLAPPING, 3, 2, 1, 1),
                Transpose(GROUPED, 2, (1, 3), output_padding=2, dilation=3),
            ]
        )
        self.to_size, self.linear = Transpose(OVERLAPPING, 3, 2, 1), BlocksparseLinear(OVERLAPPING)
        self.on_sequences = nn.Sequential(Conv(OVERLAPPING, (5,), padding=2), Transpose(DEPTHWISE, (4,), 2, 1))
        self.on_volumes = nn.Sequential(Conv(OVERLAPPING, (1, 2, 2)), Transpose(GROUPED, (2, 1, 2), 2))

    def forward(self, x):
        return [
            *(module(x) for module in self.on_images),
            self.to_size(x[..., ::2, ::2], output_size=x.shape),
            self.linear(x.movedim(1, -1)),
            self.linear(x.mean((2, 3))),
            self.on_sequences(x.flatten(2)),
            self.on_volumes(x.unsqueeze(2)),
        ]


@pytest.mark.parametrize("exporter", ["default", "torchscript"])
def test_every_module_becomes_a_stock_node_with_constant_weights(exporter, tmp_path):
    torch.manual_seed(0)
    model, path = EveryKind().eval(), tmp_path / "model.onnx"
    model.on_images[0].weight.data.normal_()  # outside the blocks too
    export(exporter, model, torch.randn(2, 4, 8, 7), path)
    assert_same(path, model, (1, 4, 5, 6), (3, 4, 10, 9))
    on_images = [(1, 1700 * 9), (2, 72), (4, 72), (1, 28), (1, 63), (1, 63), (2, 48)]
    others = [(1, 63), (1, 7), (1, 7), (1, 35), (4, 32), (1, 28), (2, 48)]
    assert Counter(products_in(path)) == Counter(on_images + others)


def test_values_that_a_program_holds_outside_its_blocks_change_no_result(tmp_path):
    torch.manual_seed(0)
    torch.export.save(torch.export.export(Conv(WIDE, 3).eval(), (torch.randn(2, 4, 5, 5),)), tmp_path / "model.pt2")
    program, path = torch.export.load(tmp_path / "model.pt2"), tmp_path / "model.onnx"
    program.state_dict["weight"].data.normal_()
    torch.onnx.export(program, (), path, verbose=False)
    assert_same(path, program.module(), (2, 4, 5, 5))


@pytest.mark.parametrize("exporter", ["default", "torchscript"])
def test_a_computed_weight_is_masked(exporter, tmp_path):
    torch.manual_seed(0)
    model, path = nn.utils.parametrizations.weight_norm(Conv(OVERLAPPING, 3).eval()), tmp_path / "model.onnx"
    model.parametrizations.weight.original1.data.normal_()
    export(exporter, model, torch.randn(2, 4, 5, 6), path)
    assert_same(path, model, (3, 4, 7, 4))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.second = nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.Conv2d(32, 32, 1)
        self.norm.running_mean.normal_()

    def forward(self, x):
        return torch.relu(self.second(torch.relu(self.norm(self.first(x)))) + x)


@pytest.fixture(scope="module")
def fused():
    torch.manual_seed(0)
    model = sparsify(Residual().eval(), density=0.25, block=8, calibration=torch.randn(16, 32, 6, 6), verbose=False)
    assert isinstance(model, Fused)
    return model


@pytest.mark.parametrize("exporter", ["default", "program", "torchscript"])
def test_a_fused_and_calibrated_model(exporter, fused, tmp_path):
    with torch.no_grad():  # as when it runs fused
        export(exporter, fused, torch.randn(2, 32, 5, 6), path := tmp_path / "model.onnx")
    assert_same(path, fused, (3, 32, 7, 4))
    assert products_in(path) == [(1, own.weight.count_nonzero()) for own in (fused.first, fused.second)]


def test_a_fused_models_program_runs_in_another_process(fused, tmp_path):
    x, free = torch.randn(3, 32, 7, 4), [dict.fromkeys([0, 2, 3], torch.export.Dim.DYNAMIC)]
    with torch.no_grad():
        program = torch.export.export(fused, (torch.randn(2, 32, 5, 6),), dynamic_shapes=free)
        torch.save((x, fused(x)), tmp_path / "sample.pt")
    assert "blocksparse.conv" in str(program.graph)
    torch.export.save(program, tmp_path / "model.pt2")
    script = """
import pathlib, sys, torch
from blocksparse.core import _c_api
_c_api.CORE_LIBRARY = pathlib.Path(sys.argv[1])
import blocksparse.torch
x, wanted = torch.load(sys.argv[2] + "/sample.pt")
torch.testing.assert_close(torch.export.load(sys.argv[2] + "/model.pt2").module()(x), wanted)
"""
    subprocess.run([sys.executable, "-c", script, _c_api.CORE_LIBRARY, tmp_path], check=True)


@pytest.mark.parametrize(
    ("backend", "converter"),
    [("torch", "onnxscript"), ("tensorflow", "tf2onnx"), pytest.param("jax", "jax2onnx", marks=pytest.mark.large)],
)
def test_keras_layers_become_stock_nodes_with_constant_weights(backend, converter, tmp_path):
    if not (find_spec(backend) and find_spec(converter)):
        pytest.skip(f"Keras exports with {converter} there")
    command = [sys.executable, "-m", "tests.frontends.keras_export_script", _c_api.CORE_LIBRARY, tmp_path]
    environment = os.environ | {"KERAS_BACKEND": backend, "JAX_PLATFORMS": "cpu"}
    subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], check=True)
