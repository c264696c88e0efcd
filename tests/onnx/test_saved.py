"""Files that earlier releases compiled still run. Each lies beside its original, and none may ever be made again."""

from pathlib import Path

import onnx
import pytest

import blocksparse.onnx
from tests.onnx.models import assert_same_results, feeds_of

SAVED = Path(__file__).with_name("saved")


@pytest.mark.parametrize("name", ["0.2.0/float32", "0.2.0/int8"])
def test_a_compiled_file_gives_its_originals_results(name):
    original, compiled = (onnx.load(SAVED / f"{name}{kind}.onnx") for kind in ("", ".compiled"))
    assert blocksparse.onnx.compile(compiled, verbose=False, return_report=True)[1].converted == 3
    assert_same_results(original, compiled, feeds_of(original, n=2, h=9, w=12))
