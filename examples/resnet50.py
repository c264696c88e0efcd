"""Copies a pretrained ResNet-50 into Keras, fuses every epilogue into our layers, and compares the logits."""

import argparse
import os
import sys
from collections import Counter
from pathlib import Path
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # TensorFlow reports the lack of a GPU as an error

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from resnet50_weights import EPSILON, REPOSITORY, Convolution, Weights, load, photos, stem, units

from blocksparse import sparsify

IMAGE_SIZE = 224
TOLERANCE = 1e-4  # of the largest logit


def keras_model(weights: Weights, image_size: int = IMAGE_SIZE) -> keras.Model:
    """In stock layers. PyTorch pads both sides alike, which "same" does only at a stride of 1."""

    def normalised(x: keras.KerasTensor, source: Convolution) -> keras.KerasTensor:
        name, padding = source.name.replace(".", "_"), "same"
        if source.stride > 1 and source.size > 1:
            x, padding = layers.ZeroPadding2D(source.size // 2)(x), "valid"
        convolution = layers.Conv2D(
            len(source.filter),
            source.size,
            source.stride,
            padding,
            use_bias=False,
            kernel_initializer="zeros",
            name=name,
        )
        norm = layers.BatchNormalization(epsilon=EPSILON, name=f"{name}_norm")
        x = norm(convolution(x))
        convolution.set_weights([source.filter.transpose(2, 3, 1, 0)])
        norm.set_weights([source.gamma, source.beta, source.mean, source.variance])
        return x

    images = keras.Input((image_size, image_size, 3))
    x = layers.ReLU()(normalised(images, stem(weights)))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))  # after a ReLU, no zero is above the maximum
    for unit in units(weights):
        branch = layers.ReLU()(normalised(x, unit.reduce))
        branch = layers.ReLU()(normalised(branch, unit.spatial))
        shortcut = x if unit.shortcut is None else normalised(x, unit.shortcut)
        x = layers.ReLU()(layers.Add()([normalised(branch, unit.expand), shortcut]))
    classifier = layers.Dense(len(weights["fc.bias"]), name="logits")
    logits = classifier(layers.GlobalAveragePooling2D()(x))
    classifier.set_weights([weights["fc.weight"].T, weights["fc.bias"]])
    return keras.Model(images, logits, name="resnet50")


def trace(model: keras.Model, images: Any) -> Any:
    """The model's inference, as a graph on the CPU."""

    def infer(x: tf.Tensor) -> tf.Tensor:
        with tf.device("CPU"):
            return model(x)

    return tf.function(infer, autograph=False).get_concrete_function(images)


def computing_ops(traced: Any) -> Counter[str]:
    idle = "Placeholder", "Const", "ReadVariableOp", "Identity", "NoOp"
    return Counter(op.type for op in traced.graph.get_operations() if op.type not in idle)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", nargs="?", type=Path, help=f"a safetensors file; the default is {REPOSITORY}")
    stock = keras_model(load(parser.parse_args().weights))
    models = {
        "Stock": stock,
        "Fused": sparsify(stock, fuse=True, verbose=False),
        "Pruned to a quarter, and fused": sparsify(stock, density=0.25, fuse=True, verbose=False),
    }
    images = tf.constant(photos(IMAGE_SIZE))
    traces = {name: trace(model, images) for name, model in models.items()}
    for name, traced in traces.items():
        print(f"{name}: {', '.join(f'{count} {op}' for op, count in computing_ops(traced).most_common())}")

    want, got = (traces[name](images).numpy() for name in ("Stock", "Fused"))  # the pruned one needs training first
    print(f"ImageNet classes of the photos: {want.argmax(axis=1)} stock, {got.argmax(axis=1)} fused")
    error = np.abs(got - want).max() / np.abs(want).max()
    print(f"The logits differ by at most {error:.1e} of the largest")
    if not error < TOLERANCE:
        sys.exit(f"that is more than {TOLERANCE}")


if __name__ == "__main__":
    main()
