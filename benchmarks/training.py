"""Accuracy against speed on Fashion-MNIST: ways to a sparse network, beside narrower dense ones."""

import argparse
import gzip
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from blocksparse import PruneAndRegrow, for_inference, freeze_batch_norms, recover, sparsify

from .problem import Array
from .timing import medians, timed
from .turns import in_turns

WIDTH, BATCH, BLOCK = 64, 128, (4, 16)
RECOVERED_BLOCK = (1, 16)  # faster than calibration's own choice, and recovery makes up for what it loses
CALIBRATED, STEPS_IN_TURN, TIMED_CALLS = 512, 20, 60


class Result(NamedTuple):
    method: str
    setting: str
    accuracy: float
    speed: float  # of inference. This and the next are relative to the widest dense network's
    training_time: float

    def __str__(self) -> str:
        figures = f"{self.accuracy:.2%}, {self.speed:.2f}x, in {self.training_time:.0%} of the time"
        return f"{self.method}, {self.setting}: {figures}"


def read(folder: Path, part: str) -> tuple[Array, Array]:
    images, labels = (
        np.frombuffer(gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=header)
        for name, header in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return images.reshape(-1, 28, 28, 1) / np.float32(255), labels


def network(width: int, seed: int) -> keras.Model:
    """A stem, one residual unit at 14×14, and two of twice the width at 7×7."""

    def unit(x: Any, filters: int, strides: int = 1) -> Any:
        return layers.BatchNormalization(momentum=0.9)(layers.Conv2D(filters, 3, strides, "same", use_bias=False)(x))

    keras.utils.set_random_seed(seed)
    x = images = keras.Input((28, 28, 1))
    for filters, depth in ((width, 1), (2 * width, 2)):
        x = layers.ReLU()(unit(x, filters, strides=2))
        for _ in range(depth):
            x = layers.ReLU()(layers.Add()([unit(layers.ReLU()(unit(x, filters)), filters), x]))
    return keras.Model(images, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))


def shuffled_batches(data: tuple[Array, Array], seed: int) -> tf.data.Dataset:
    """Without autotuning, whose thread can stall the end of each epoch for a minute (docs/reference/training.md)."""
    options, tensors = tf.data.Options(), [tf.constant(own) for own in data]
    options.autotune.enabled = False
    numbers = tf.data.Dataset.range(len(data[0])).shuffle(len(data[0]), seed).batch(BATCH)
    return numbers.map(lambda own: tuple(tf.gather(tensor, own) for tensor in tensors)).with_options(options)


def train(
    model: keras.Model, batches: tf.data.Dataset, epochs: int, callbacks: list[Any], give_way: Callable[[], None]
) -> None:
    def end_step(step: int, logs: Any = None) -> None:
        if step % STEPS_IN_TURN == 0:
            give_way()

    steps = epochs * len(batches)
    rate = keras.optimizers.schedules.CosineDecay(
        0.0, steps - steps // 10, warmup_target=3e-3, warmup_steps=steps // 10
    )
    model.compile(keras.optimizers.Adam(rate), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    turns = keras.callbacks.LambdaCallback(on_train_batch_end=end_step)
    model.fit(batches, epochs=epochs, callbacks=[*callbacks, turns], shuffle=False, verbose=0)


def contest(
    data: tuple[Array, Array], test: tuple[Array, Array], options: argparse.Namespace, seed: int
) -> list[Result]:
    convert, entrants = partial(sparsify, fuse=True, verbose=False), []

    # Dense networks run on our kernels too, which are faster than Keras's own. So only sparsity is compared.
    runs: list[tuple[str, str, keras.Model, list[Any]]] = [
        ("Dense", f"width {width}", convert(network(width, seed)), []) for width in (WIDTH, *options.widths)
    ]
    for density in options.densities:
        for method, callbacks in {"Fixed random map": [], "PruneAndRegrow": [PruneAndRegrow()]}.items():
            model = convert(network(WIDTH, seed), density, BLOCK, regroup=False)
            runs.append((method, f"density {density}", model, callbacks))
    jobs = [partial(train, model, shuffled_batches(data, seed), options.epochs, own) for *_, model, own in runs]
    training_seconds, dense = in_turns(jobs), runs[0][2]
    for (method, setting, model, _), seconds in zip(runs, training_seconds, strict=True):
        entrants.append((method, setting, seconds, for_inference(model)))
    for density in options.densities:
        calibrate = partial(convert, dense, density, calibration=data[0][:CALIBRATED])
        seconds, sparse = timed(calibrate)
        entrants.append(("Calibrated", f"density {density}", seconds, for_inference(sparse)))
        seconds, sparse = timed(partial(calibrate, RECOVERED_BLOCK, regroup=False))
        freeze_batch_norms(sparse, frozen=False)  # so that their scales and offsets train too
        seconds += timed(partial(recover, sparse, dense, data[0], epochs=4, verbose=False))[0]
        entrants.append(("Calibrated and recovered", f"density {density}", seconds, for_inference(sparse)))

    batch, results = keras.ops.convert_to_tensor(test[0][:BATCH]), []
    times = medians([partial(infer, batch) for *_, infer in entrants], TIMED_CALLS)
    for (method, setting, seconds, infer), time in zip(entrants, times, strict=True):
        guesses = np.concatenate([np.argmax(infer(own), axis=1) for own in np.split(test[0], 50)])
        accuracy = float(np.mean(guesses == test[1]))
        results.append(Result(method, setting, accuracy, times[0] / time, seconds / training_seconds[0]))
    return results


def mean_of(seeds: Sequence[Result]) -> Result:
    return Result(seeds[0].method, seeds[0].setting, *np.mean([own[2:] for own in seeds], axis=0))


def plot(entrants: list[Sequence[Result]], path: Path) -> None:
    """Each entrant's mean, with a line over its seeds' accuracies."""
    from matplotlib.figure import Figure

    axes = (figure := Figure(figsize=(7, 4.2), layout="constrained")).subplots()
    for method, marker in zip(dict.fromkeys(seeds[0].method for seeds in entrants), "osv^D", strict=False):
        chosen = sorted((seeds for seeds in entrants if seeds[0].method == method), key=lambda own: mean_of(own).speed)
        means, accuracies = list(map(mean_of, chosen)), [[100 * own.accuracy for own in seeds] for seeds in chosen]
        speeds, label = [own.speed for own in means], method if len(means) > 1 else f"{method}, {means[0].setting}"
        (line,) = axes.plot(speeds, np.mean(accuracies, axis=1), marker=marker, label=label)
        axes.vlines(speeds, np.min(accuracies, axis=1), np.max(accuracies, axis=1), line.get_color(), linewidth=0.8)
        for own in means if len(means) > 1 else ():
            place = own.speed, 100 * own.accuracy
            axes.annotate(own.setting, place, xytext=(4, 4), textcoords="offset points", fontsize=7)
    axes.set(xlabel="Speed of inference, over the widest dense network's", ylabel="Test accuracy, %")
    axes.margins(x=0.1)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, help="with Fashion-MNIST's four .gz files")
    add("--epochs", type=int, default=3)
    add("--densities", nargs="+", type=float, default=[0.25])
    add("--widths", nargs="*", type=int, default=[40, 32], help="of the narrower dense networks")
    add("--seeds", nargs="+", type=int, default=[0])
    add("--plot", type=Path, metavar="FILE")
    options = parser.parse_args()
    try:
        data, test = read(options.folder, "train"), read(options.folder, "t10k")
    except (OSError, EOFError, ValueError) as problem:
        parser.error(f"cannot read Fashion-MNIST from {options.folder}: {problem}")
    contests = []
    for seed in options.seeds:
        contests.append(contest(data, test, options, seed))
        print(f"Seed {seed}", *contests[-1], sep="\n  ", flush=True)
    entrants: list[Sequence[Result]] = list(zip(*contests, strict=True))
    if len(contests) > 1:
        print("Mean", *map(mean_of, entrants), sep="\n  ")
    if options.plot:
        plot(entrants, options.plot)


if __name__ == "__main__":
    main()
