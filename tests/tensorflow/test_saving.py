"""Every format reopens in a new process: as written now, and as written by each earlier release."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.tensorflow.oracle import assert_all_close
from tests.tensorflow.processes import run_python
from tests.tensorflow.saved_models import save_all

KEPT = Path(__file__).parent / "saved"

REOPEN = """
import sys
from pathlib import Path

import keras, numpy as np, tensorflow as tf
import blocksparse.layers

for folder in Path(sys.argv[1]).iterdir():
    loaded = keras.saving.load_model(folder / "model.keras")
    from_weights, from_checkpoint = keras.models.clone_model(loaded), keras.models.clone_model(loaded)
    from_weights.load_weights(folder / "model.weights.h5")
    tf.train.Checkpoint(model=from_checkpoint).read(str(folder / "checkpoint")).assert_existing_objects_matched()
    exported = tf.saved_model.load(folder / "exported")
    models = {"keras": loaded, "weights": from_weights, "checkpoint": from_checkpoint, "export": exported.serve}
    images = tf.constant(np.load(folder / "answers.npz")["images"])
    for name, model in models.items():
        with tf.GradientTape() as tape:
            tape.watch(images)
            outputs = model(images)
        np.savez(folder / f"from_{name}.npz", outputs=outputs, gradient=tape.gradient(outputs, images))
"""


@pytest.fixture(scope="module")
def reopened(tmp_path_factory):
    root = shutil.copytree(KEPT, tmp_path_factory.mktemp("models") / "saved")
    save_all(root / "now")
    run_python("-c", REOPEN, root)
    return root


@pytest.mark.parametrize("form", ["keras", "weights", "checkpoint", "export"])
@pytest.mark.parametrize("release", ["now", *sorted(folder.name for folder in KEPT.iterdir())])
def test_a_saved_model_runs_and_differentiates_in_a_new_process(reopened, release, form):
    got, want = (np.load(reopened / release / name) for name in (f"from_{form}.npz", "answers.npz"))
    assert_all_close([got["outputs"], got["gradient"]], [want["outputs"], want["gradient"]], 1e-4)
