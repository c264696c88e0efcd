"""Importing the package, loading its ops, and reopening saved models in a new process."""

import doctest
import importlib
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import blocksparse
from blocksparse._ops import library
from tests.tensorflow.oracle import RAGGED, normal

ROOT = Path(blocksparse.__file__).parent.parent


def run_python(script, *arguments):
    done = subprocess.run([sys.executable, "-c", script, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_planner_and_the_references_need_no_tensorflow():
    run_python(
        "import sys; sys.modules['tensorflow'] = sys.modules['keras'] = None\n"
        "import blocksparse, blocksparse._reference\n"
        "assert len(blocksparse.ChannelMap.depthwise(3)) == 3 and 'layers' in dir(blocksparse)\n"
        "assert not hasattr(blocksparse, 'missing')"
    )


RELOAD = """
import sys, numpy as np, keras, tensorflow as tf
import blocksparse.layers

folder = sys.argv[1]
saved = np.load(f"{folder}/answers.npz")
images = tf.constant(saved["images"])
exported = tf.saved_model.load(f"{folder}/exported")
for model in (keras.saving.load_model(f"{folder}/model.keras"), exported.serve):
    with tf.GradientTape() as tape:
        tape.watch(images)
        outputs = model(images)
    np.testing.assert_allclose(outputs, saved["outputs"], rtol=1e-6)
    np.testing.assert_allclose(tape.gradient(outputs, images), saved["gradient"], rtol=1e-6)
"""


def test_saved_models_run_and_differentiate_in_a_new_process(tmp_path):
    model = keras.Sequential(
        [
            keras.Input((None, None, 6)),
            blocksparse.layers.BlocksparseConv(RAGGED, 3, 2, "same", activation="relu", bias_initializer="ones"),
            keras.layers.Resizing(5, 5),
            blocksparse.layers.BlocksparseConv(RAGGED, (1, 2), padding=((0, 1), (-1, 2)), kernel_constraint="max_norm"),
        ]
    )
    images = tf.constant(normal(2, 9, 8, 6), tf.float32)
    with tf.GradientTape() as tape:
        tape.watch(images)
        outputs = model(images)
    np.savez(tmp_path / "answers.npz", images=images, outputs=outputs, gradient=tape.gradient(outputs, images))
    model.save(tmp_path / "model.keras")
    model.export(tmp_path / "exported", input_signature=[tf.TensorSpec((None, None, None, 6))], verbose=False)
    run_python(RELOAD, tmp_path)


@pytest.mark.parametrize(
    ("version", "message"),
    [
        (None, "not built"),
        ("2.3.1", rf"built for TensorFlow 2\.3\.1, but {tf.__version__} is installed(?s:.*)tensorflow==2\.3\.\*"),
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


@pytest.mark.parametrize("name", ["", ".conv", ".layers._base", ".layers._conv"])
def test_docstring_examples(name):
    failed, attempted = doctest.testmod(importlib.import_module(f"blocksparse{name}"))
    assert attempted and not failed
