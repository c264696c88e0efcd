"""Importing the package and loading its ops."""

import subprocess
import sys
from pathlib import Path

import pytest
import tensorflow as tf

import blocksparse
from blocksparse.tensorflow import library

ROOT = Path(blocksparse.__file__).parent.parent


def run_python(script, *arguments):
    done = subprocess.run([sys.executable, "-c", script, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_planner_and_the_references_need_no_tensorflow():
    run_python(
        "import sys; sys.modules['tensorflow'] = sys.modules['keras'] = None\n"
        "import blocksparse, blocksparse.core._reference\n"
        "assert len(blocksparse.ChannelMap.depthwise(3)) == 3 and 'layers' in dir(blocksparse)\n"
        "assert not hasattr(blocksparse, 'missing')"
    )


@pytest.mark.parametrize(
    ("version", "message"),
    [
        (None, "not built"),
        (
            "2.3.1",
            rf"built for TensorFlow 2\.3\.1, but {tf.__version__} is installed(?s:.*)tensorflow(-cpu)?==2\.3\.\*",
        ),
        (tf.__version__.rsplit(".", 1)[0] + ".99", "do not load in TensorFlow"),
    ],
)
def test_a_build_that_does_not_fit_gives_the_command_that_fixes_it(tmp_path, version, message):
    if version:
        (tmp_path / "tensorflow_version.txt").write_text(version)
        (tmp_path / "libblocksparse_tensorflow.so").write_text("not a library")
    with pytest.raises(ImportError, match=message) as raised:
        library.load(tmp_path)
    assert "-f src/Makefile" in str(raised.value)
