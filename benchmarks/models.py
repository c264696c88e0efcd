"""Times whole Keras models before and after `sparsify(fuse=True)`, on random weights, after checking each."""

import argparse
import os
import sys
from typing import Any

from . import machine

os.environ.update(machine.environment(machine.cpu_count(), isa=None))  # TensorFlow reads these as it loads

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from blocksparse import densify, sparsify

from .keras_calls import configure
from .timing import medians, timed

BATCH, IMAGE, CLASSES = 8, (224, 224, 3), 1000


def resnext50() -> keras.Model:
    """32 groups of width 4, in stock layers."""

    def unit(x: Any, filters: int, size: int, strides: int = 1, groups: int = 1) -> Any:
        x = layers.Conv2D(filters, size, strides, "same", groups=groups, use_bias=False)(x)
        return layers.BatchNormalization()(x)

    images = keras.Input(IMAGE)
    x = layers.MaxPooling2D(3, 2, "same")(layers.ReLU()(unit(images, 64, 7, strides=2)))
    for stage, depth in enumerate((3, 4, 6, 3)):
        width = 128 << stage
        for index in range(depth):
            strides = 2 if stage and not index else 1
            branch = layers.ReLU()(unit(x, width, 1))
            branch = layers.ReLU()(unit(branch, width, 3, strides, groups=32))
            shortcut = x if index else unit(x, 2 * width, 1, strides)
            x = layers.ReLU()(layers.Add()([unit(branch, 2 * width, 1), shortcut]))
    return keras.Model(images, layers.Dense(CLASSES)(layers.GlobalAveragePooling2D()(x)))


def check(what: str, got: Any, want: Any, tolerance: float) -> None:
    error = np.linalg.norm(np.subtract(got, want)) / np.linalg.norm(want)
    if not error < tolerance:
        sys.exit(f"{what} differs from that of stock layers by {error:.1e} of its norm")


def line(name: str, stock: float, ours: float, target: float) -> str:
    verdict = "met" if stock >= target * ours else "missed"
    times = f"{stock * 1e3:.0f} ms before, {ours * 1e3:.0f} ms after"
    return f"{name}: {times}, {stock / ours:.2f}x (target {target}x: {verdict})"


def resnet_inference(images: tf.Tensor) -> None:
    dense = keras.applications.ResNet50(weights=None, classifier_activation=None)
    seconds, (sparse, report) = timed(lambda: sparsify(dense, 0.25, fuse=True, verbose=False, return_report=True))
    share = report.flops_after / report.flops_before
    print(f"ResNet-50 converts in {seconds:.1f} s (target 30 s), to {share:.1%} of its convolutions' FLOPs")
    before, after = (tf.function(model) for model in (dense, sparse))
    check("ResNet-50's output", after(images), densify(sparse)(images), 1e-4)
    before(images)
    stock, ours = medians([lambda: before(images), lambda: after(images)], rounds=25)
    print(line("ResNet-50 at density 0.25, inference", stock, ours, target=2), flush=True)


def resnext_step(images: tf.Tensor) -> None:
    labels = np.arange(BATCH)
    grouped = resnext50()
    models = grouped, sparsify(grouped, fuse=True, verbose=False)
    start, changes = grouped.layers[1].kernel.numpy(), []
    for model in models:
        model.compile(keras.optimizers.SGD(0.01), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        model.train_on_batch(images, labels)
        stem = model.layers[1]
        changes.append((stem.kernel if model is grouped else stem.dense_kernel()).numpy() - start)
    # The stem's gradient has come through every layer, and through ReLUs that rounding can flip.
    check("ResNeXt-50's first gradient", changes[1], changes[0], 0.1)
    (stock,) = medians([lambda: models[0].train_on_batch(images, labels)], rounds=1)
    (ours,) = medians([lambda: models[1].train_on_batch(images, labels)], rounds=5)
    print(line("ResNeXt-50, training step", stock, ours, target=10), flush=True)


def main() -> None:
    benchmarks = {"resnet": resnet_inference, "resnext": resnext_step}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("--only", choices=benchmarks)
    only = parser.parse_args().only
    configure(machine.cpu_count())
    keras.utils.set_random_seed(0)
    print(f"\nWhole models: batch {BATCH}, float32, {machine.cpu_count()} threads", flush=True)
    images = tf.random.normal((BATCH, *IMAGE))
    for benchmark in [benchmarks[only]] if only else benchmarks.values():
        benchmark(images)


if __name__ == "__main__":
    main()
