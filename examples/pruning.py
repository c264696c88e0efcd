"""Four ways to a network with a quarter of the operations, on scikit-learn's handwritten digits."""

import os
import statistics
import sys
import time
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # TensorFlow reports the lack of a GPU as an error

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from blocksparse import GradualPruning, PruneAndRegrow, recover, sparsify

WIDTH, DENSITY = 128, 0.25
EPOCHS, BATCH = 8, 32
ALLOWED_LOSS = 0.02


def network() -> keras.Model:
    options: dict[str, Any] = {"padding": "same", "activation": "relu", "kernel_initializer": "he_normal"}
    convolutions = [keras.layers.Conv2D(WIDTH, 3, **options) for _ in range(4)]
    head = [keras.layers.MaxPooling2D(), keras.layers.Flatten(), keras.layers.Dropout(0.3), keras.layers.Dense(10)]
    return keras.Sequential([keras.Input((8, 8, 1)), *convolutions, *head])


def train(model: keras.Model, images: Any, labels: Any, rate: float, *callbacks: keras.callbacks.Callback) -> None:
    schedule = keras.optimizers.schedules.CosineDecay(rate, EPOCHS * -(-len(images) // BATCH))
    model.compile(keras.optimizers.Adam(schedule), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(images, labels, batch_size=BATCH, epochs=EPOCHS, callbacks=list(callbacks), verbose=0)


def measure(model: keras.Model, images: Any, labels: Any) -> tuple[float, float]:
    """The accuracy, and the seconds that all the images take."""
    predict, tensor, seconds = tf.function(model), tf.constant(images), []
    accuracy = float(np.mean(np.argmax(predict(tensor), axis=1) == labels))
    for _ in range(15):
        start = time.perf_counter()
        predict(tensor).numpy()
        seconds.append(time.perf_counter() - start)
    return accuracy, statistics.median(seconds)


def main() -> None:
    digits = load_digits()
    images = (digits.images[..., None] / 16).astype("float32")
    train_images, test_images, train_labels, test_labels = train_test_split(
        images, digits.target, test_size=0.25, stratify=digits.target, random_state=0
    )
    keras.utils.set_random_seed(0)
    model = network()
    print("Training the dense network")
    train(model, train_images, train_labels, 2e-3)
    results = {"dense": measure(model, test_images, test_labels)}

    print("\nCalibrating it on 512 images, without their labels")
    sparse = sparsify(model, DENSITY, calibration=train_images)
    results["calibrated"] = measure(sparse, test_images, test_labels)

    print("\nRecovering on all the training images, again without labels")
    recover(sparse, model, train_images, epochs=4)
    results["recovered"] = measure(sparse, test_images, test_labels)

    print("\nTraining a new network that is sparse from the start")
    fresh = sparsify(network(), DENSITY, (4, 16), regroup=False, fold_batch_norm=True, verbose=False)
    callback = PruneAndRegrow(updates=8)
    train(fresh, train_images, train_labels, 4e-3, callback)
    print("Its updates moved", ", ".join(f"{share:.0%}" for share in callback.moved), "of the weights")
    results["regrown"] = measure(fresh, test_images, test_labels)

    print(f"\nPruning the dense network to {DENSITY:.0%} while training goes on")
    train(model, train_images, train_labels, 1e-3, GradualPruning(DENSITY))
    results["pruned in fit"] = measure(sparsify(model, fold_batch_norm=True, verbose=False), test_images, test_labels)

    print(f"\nOn {len(test_images)} held-out digits:")
    for name, (accuracy, seconds) in results.items():
        print(f"{name:>14}: {accuracy:.1%} right, in {seconds * 1e3:.1f} ms")
    if min(accuracy for accuracy, _ in results.values()) < results["dense"][0] - ALLOWED_LOSS:
        sys.exit("No way should cost more than two points of accuracy.")


if __name__ == "__main__":
    main()
