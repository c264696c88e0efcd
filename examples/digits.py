"""Checks the gradients, then trains a block-sparse network and its dense twin on scikit-learn's handwritten digits."""

import os
import statistics
import sys
import time
from dataclasses import dataclass
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # TensorFlow reports the lack of a GPU as an error

import keras
import numpy as np
import tensorflow as tf
from rich.console import Console
from rich.progress import Progress, TextColumn
from rich.table import Column, Table
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from blocksparse import BlocksparseConv, ChannelMap, layers

WIDTH, BLOCK, DENSITY = 128, 16, 3 / 16
EPOCHS, BATCH = 8, 32
GRADIENT_TOLERANCE, ACCURACY_GOAL = 1e-9, 0.97


@dataclass
class Result:
    accuracy: float
    convolution_weights: int
    parameters: int
    step_seconds: float


def gradient_error() -> float:
    """The largest gap between our gradients and finite differences, on ragged blocks that overlap."""
    op = BlocksparseConv([([0, 1, 2], [0, 1]), ([3, 2], [1, 2, 3])], TRS=(3, 3), DHW=(5, 6), strides=(2, 1))
    random = np.random.default_rng(0)
    point = [tf.constant(random.standard_normal(shape)) for shape in (op.f_shape(), op.i_shape(2))]
    ours, differences = tf.test.compute_gradient(op, point)
    return max(float(np.abs(a - b).max()) for a, b in zip(ours, differences, strict=True))


def network(sparse: bool) -> keras.Model:
    def convolution(seed: int) -> keras.Layer:
        options: dict[str, Any] = {"padding": "same", "activation": "relu", "kernel_initializer": "he_normal"}
        if sparse:
            return layers.BlocksparseConv(ChannelMap.random(WIDTH, WIDTH, BLOCK, DENSITY, seed), 3, **options)
        return keras.layers.Conv2D(WIDTH, 3, **options)

    return keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            keras.layers.Conv2D(WIDTH, 3, padding="same", activation="relu", kernel_initializer="he_normal"),
            convolution(seed=1),
            convolution(seed=2),
            convolution(seed=3),
            keras.layers.MaxPooling2D(),
            keras.layers.Flatten(),
            keras.layers.Dropout(0.3),
            keras.layers.Dense(10),
        ]
    )


class Monitor(keras.callbacks.Callback):
    """Times each step and moves the progress bar."""

    def __init__(self, progress: Progress, name: str, steps: int) -> None:
        super().__init__()
        self.progress, self.task = progress, progress.add_task(name, total=steps, loss=float("nan"))
        self.step_seconds: list[float] = []

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.start = time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.step_seconds.append(time.perf_counter() - self.start)
        self.progress.update(self.task, advance=1, loss=float(logs["loss"]))


def train(name: str, sparse: bool, split: list[Any], progress: Progress) -> Result:
    train_images, test_images, train_labels, test_labels = split
    steps = EPOCHS * -(-len(train_images) // BATCH)
    keras.utils.set_random_seed(0)
    model = network(sparse)
    model.compile(
        optimizer=keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(2e-3, steps)),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    monitor = Monitor(progress, name, steps)
    model.fit(train_images, train_labels, batch_size=BATCH, epochs=EPOCHS, verbose=0, callbacks=[monitor])

    convolutions = [layer for layer in model.layers if isinstance(layer, keras.layers.Conv2D | layers.BlocksparseConv)]
    return Result(
        accuracy=float(np.mean(np.argmax(model(test_images), axis=1) == test_labels)),
        convolution_weights=sum(layer.kernel.shape.num_elements() for layer in convolutions),
        parameters=model.count_params(),
        step_seconds=statistics.median(monitor.step_seconds),
    )


def summary(results: dict[str, Result]) -> Table:
    headers = "Held-out accuracy", "Conv weights", "Parameters", "Time per step"
    table = Table("Network", *(Column(header, justify="right") for header in headers))
    for name, result in results.items():
        counts = f"{result.convolution_weights:,}", f"{result.parameters:,}"
        table.add_row(name, f"{result.accuracy:.1%}", *counts, f"{result.step_seconds * 1e3:.1f} ms")
    return table


def main() -> None:
    console = Console(highlight=False)
    error = gradient_error()
    console.print(f"Gradients against finite differences: largest error {error:.1e}")
    if not error < GRADIENT_TOLERANCE:
        sys.exit(f"The gradients are wrong: the error should be under {GRADIENT_TOLERANCE}.")

    digits = load_digits()
    images = (digits.images[..., None] / 16).astype("float32")
    split = train_test_split(images, digits.target, test_size=0.25, stratify=digits.target, random_state=0)
    console.print(f"Training on {len(split[0])} digits, {BATCH} a step, with {len(split[1])} held out")
    columns = *Progress.get_default_columns(), TextColumn("loss {task.fields[loss]:.4f}")
    with Progress(*columns, console=console, refresh_per_second=4) as progress:
        sparse = train("block-sparse", True, split, progress)
        dense = train("dense", False, split, progress)

    console.print(summary({"block-sparse": sparse, "dense": dense}))
    share, speed = sparse.convolution_weights / dense.convolution_weights, dense.step_seconds / sparse.step_seconds
    console.print(f"Block-sparse: {share:.0%} of the convolution weights, {speed:.1f}× the speed")
    if sparse.accuracy < ACCURACY_GOAL:
        sys.exit(f"The block-sparse network should reach {ACCURACY_GOAL:.0%}.")


if __name__ == "__main__":
    main()
