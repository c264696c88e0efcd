"""Prunes and trains on one back end, and opens what the others saved. Arguments: the core, and a folder to share."""

import os
import sys
from pathlib import Path

import numpy as np

from blocksparse.core import _c_api

_c_api.CORE_LIBRARY, folder = map(Path, sys.argv[1:])
if os.environ["KERAS_BACKEND"] != "tensorflow":
    sys.modules["tensorflow"] = None  # as if it were not installed
if os.environ["KERAS_BACKEND"] == "torch":
    import torch

    torch.backends.cudnn.conv.fp32_precision = "ieee"

import keras  # noqa: E402

from blocksparse import ChannelMap, GradualPruning, PruneAndRegrow, densify, for_inference, layers, sparsify  # noqa: E402
from tests.keras import other_blocks, training  # noqa: E402
from tests.keras.moves import check_compiled_against_eager  # noqa: E402


def assert_same(model, wanted):
    np.testing.assert_allclose(model.predict(images[:8], verbose=0), wanted, atol=2e-4 * np.abs(wanted).max())


# Ten patterns under noise.
random = np.random.default_rng(0)
patterns, labels = random.normal(size=(10, 8, 8, 1)), random.integers(10, size=1600)
images = (patterns[labels] + 1.3 * random.normal(size=(1600, 8, 8, 1))).astype("float32")
keras.utils.set_random_seed(0)
start = keras.Input((8, 8, 1))
stem = keras.layers.Conv2D(32, 3, padding="same", activation="relu", name="stem")(start)
x = keras.layers.BatchNormalization(momentum=0.8)(keras.layers.Conv2D(32, 3, padding="same", name="pruned")(stem))
x = keras.layers.ReLU()(keras.layers.Add()([x, stem]))
x = layers.BlocksparseConv(ChannelMap.grouped(32, 32, 2), 3, strides=2, padding="same", activation="relu")(x)
x = layers.BlocksparseConvTranspose(ChannelMap.grouped(32, 16, 2), 2, strides=2, activation="relu")(x)
model = keras.Model(start, keras.layers.Dense(10)(keras.layers.Flatten()(x)))
model.compile(keras.optimizers.Adam(3e-3), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
model.fit(
    images[::2], labels[::2], epochs=5, verbose=0, callbacks=[GradualPruning(0.25, 8, end_epoch=2, exclude="stem")]
)

sparse = sparsify(model, block=8, fuse=True, verbose=False)
assert sparse.get_layer("pruned").channel_map.density == 0.25
assert not any(isinstance(layer, keras.layers.Add) for layer in sparse.layers)
wanted = densify(model).predict(images[:8], verbose=0)
assert_same(sparse, wanted)
accuracy = np.mean(sparse.predict(images[1::2], verbose=0).argmax(1) == labels[1::2])
print(f"accuracy {accuracy:.3f}")
assert accuracy > 0.9, accuracy

calibrated = sparsify(densify(sparse), 0.5, calibration=images[:32], verbose=False)
assert (
    np.mean(np.argmax(keras.ops.convert_to_numpy(for_inference(calibrated)(images[:8])), 1) == wanted.argmax(1)) > 0.8
)

regrown, callback = calibrated, PruneAndRegrow(updates=1, end_epoch=1)
regrown.compile("sgd", model.loss)
regrown.fit(images[:32], labels[:32], epochs=2, verbose=0, callbacks=[callback])
assert callback.moved[0] > 0
assert_same(regrown, densify(regrown).predict(images[:8], verbose=0))
if keras.config.backend() == "jax":
    check_compiled_against_eager()
    other_blocks.check_jax_functions()
if keras.config.backend() != "tensorflow":  # which has tests of its own
    other_blocks.check_weights_fit_only_their_own_blocks(folder)
    other_blocks.check_weights_and_functions_across_a_move(folder)
    training.check_best_is_at_the_target(folder)
    training.check_pruning_within("layer")
    training.check_a_trainer_stays_one()

for path in folder.glob("*.keras"):
    assert_same(keras.saving.load_model(path), np.load(path.with_suffix(".npy")))
    print("opened", path.stem)
sparse.save(folder / f"{keras.config.backend()}.keras")
np.save(folder / f"{keras.config.backend()}.npy", wanted)
