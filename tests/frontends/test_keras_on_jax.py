"""`recover` and `model.export` in Keras on JAX. They share a process, which is slow to start."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from blocksparse.core import _c_api

SCRIPT = """
import pathlib, sys
from blocksparse.core import _c_api
_c_api.CORE_LIBRARY = pathlib.Path(sys.argv[1])
import keras, numpy as np, tensorflow as tf
from blocksparse import ChannelMap, layers, recover

blocks, rng = ChannelMap.of([([0, 2], [1, 3]), ([1, 2, 3], [0, 2])]), np.random.default_rng(0)
start = keras.Input((6, 5, 4))
norm = keras.layers.BatchNormalization()
x = layers.BlocksparseConv(blocks, 3, padding="same", batch_norm=norm, activation="relu")(start, residual=start)
x = layers.BlocksparseConvTranspose(blocks, (3, 2), strides=2, padding="same", activation="gelu")(x)
model = keras.Model(start, layers.BlocksparseConv(ChannelMap.grouped(12, 4, 2), 2, data_format="channels_first")(x))
model.set_weights([rng.uniform(-1 if "kernel" in own.path else 0.1, 1, own.shape) for own in model.weights])
images = rng.normal(size=(3, 6, 5, 4)).astype("float32")
wanted = model.predict_on_batch(images)
model.export(sys.argv[2], verbose=False)
loaded = tf.saved_model.load(sys.argv[2])
np.testing.assert_allclose(loaded.serve(images), wanted, atol=1e-4 * np.abs(wanted).max())

sparse, dense = (keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)]) for _ in range(2))
before = dense.get_weights()  # which JAX's steps take away and give back
errors = recover(sparse, dense, rng.normal(size=(35, 4)), learning_rate=0.05, batch_size=8).history["val_loss"]
assert errors[1] != errors[0] and all(map(np.array_equal, before, dense.get_weights()))
"""


@pytest.mark.skipif(find_spec("tensorflow") is None, reason="an export is a SavedModel")
def test_an_export_gives_the_models_results_and_recovery_keeps_the_dense_model(tmp_path):
    command = [sys.executable, "-c", SCRIPT, _c_api.CORE_LIBRARY, tmp_path]
    subprocess.run(command, env=os.environ | {"KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu"}, check=True)
