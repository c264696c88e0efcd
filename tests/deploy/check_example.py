"""The C++ example on conda-forge's ONNX Runtime. `make test-deploy` builds it and runs this."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from blocksparse.lut import ChannelMap
from blocksparse.onnx import _operators as operators
from blocksparse.onnx import library_path
from tests.onnx.test_operators import assert_close, layer_of, model_of, normal, run, stock_session, value

EXAMPLE = Path(__file__).parents[2] / "build" / "run_model"
LAYER = layer_of(channel_map=ChannelMap.random(32, 64, 16, 0.5), activation="relu")
IMAGES = normal(np.random.default_rng(0), 2, 32, 20, 20)


@pytest.fixture
def run_example(tmp_path):
    """With a copy of the two libraries, and nothing else of the package or of the environment."""
    library = Path(library_path())
    for name in (library.name, "libblocksparse_core.so"):
        shutil.copy(library.with_name(name), tmp_path)
    IMAGES.tofile(tmp_path / "input")

    def run_example(model):
        (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
        command = [EXAMPLE, tmp_path / library.name, "model.onnx", "input", "output", *map(str, IMAGES.shape)]
        return subprocess.run(command, cwd=tmp_path, env={}, capture_output=True, text=True)

    return run_example


def network():
    first = operators.move_channels(value("x"), last=True)
    conv = operators.conv(LAYER, first.outputs[0], name="layer")
    pool = operators.pool("MaxPool", conv.outputs[0], operators.Geometry((2, 2), (2, 2)))
    return model_of(first, conv, pool, operators.move_channels(pool.outputs[0], last=False))


def test_it_gives_the_results_of_the_stock_nodes(run_example, tmp_path):
    outcome = run_example(network())
    assert outcome.returncode == 0 and outcome.stdout.endswith("has shape 2 64 10 10\n"), outcome.stderr
    expected = np.maximum(run(stock_session(LAYER), IMAGES), 0).reshape(2, 64, 10, 2, 10, 2).max((3, 5))
    assert_close(np.fromfile(tmp_path / "output", np.float32).reshape(expected.shape), expected)


def test_a_newer_file_is_an_error(run_example):
    model = network()
    next(attribute for attribute in model.graph.node[1].attribute if attribute.name == "format_version").i += 1
    outcome = run_example(model)
    assert outcome.returncode == 1 and "upgrade blocksparse" in outcome.stderr
