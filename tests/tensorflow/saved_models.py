"""Saves a small model in every format, with the answers that stock ops give for it.

Each folder under `saved/` was written by one release, and must never change. To add one:

    python -m tests.tensorflow.saved_models tests/tensorflow/saved/<version>
"""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from blocksparse import CudnnRule
from blocksparse.layers import BlocksparseConv, BlocksparseConvTranspose
from tests.tensorflow.oracle import RAGGED, normal


def save_all(folder):
    down, up = {"strides": 2, "padding": "same", "activation": "relu"}, {"strides": (2, 3), "output_padding": 1}
    cudnn = {"cudnn_rule": CudnnRule(2, 2, 1), "cudnn_prefer": "no_workspace"}
    ours = [
        BlocksparseConv(RAGGED, 3, **down, **cudnn),
        BlocksparseConvTranspose(RAGGED, 2, **up),
        keras.layers.Resizing(5, 5),  # from here on the ops hold image tables
        BlocksparseConv(RAGGED, (1, 2), padding=((0, 1), (0, 2)), kernel_constraint="max_norm"),
        BlocksparseConvTranspose(RAGGED, 3, **down),
    ]
    theirs = [
        keras.layers.Conv2D(6, 3, **down),
        keras.layers.Conv2DTranspose(6, 2, **up),
        keras.layers.Resizing(5, 5),
        keras.layers.ZeroPadding2D(((0, 1), (0, 2))),
        keras.layers.Conv2D(6, (1, 2)),
        keras.layers.Conv2DTranspose(6, 3, **down),
    ]
    model, twin = (keras.Sequential([keras.Input((None, None, 6)), *layers]) for layers in (ours, theirs))
    model.set_weights([normal(*weight.shape, seed=seed) / 2 for seed, weight in enumerate(model.weights)])
    twin.set_weights([weight for layer in ours if layer.weights for weight in (layer.dense_kernel(), layer.bias)])
    images = normal(1, 9, 8, 6).astype(np.float32)
    with tf.GradientTape() as tape:
        tape.watch(tensor := tf.constant(images))
        outputs = twin(tensor)

    folder.mkdir(parents=True)
    np.savez_compressed(folder / "answers.npz", images=images, outputs=outputs, gradient=tape.gradient(outputs, tensor))
    model.save(folder / "model.keras")
    model.save_weights(folder / "model.weights.h5")
    tf.train.Checkpoint(model=model).write(str(folder / "checkpoint"))
    model.export(folder / "exported", input_signature=[tf.TensorSpec((None, None, None, 6))], verbose=False)


if __name__ == "__main__":
    save_all(Path(sys.argv[1]))
