"""Accuracy against speed on Fashion-MNIST: ways to a sparse network, beside narrower dense ones."""

import argparse
import gzip
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers

from blocksparse import PruneAndRegrow, for_inference, recover, sparsify

from .problem import Array
from .timing import timed
from .turns import in_turns

WIDTH, BATCH, BLOCK = 64, 128, (4, 16)
CALIBRATED, STEPS_IN_TURN = 512, 20


class Result(NamedTuple):
    method: str
    setting: str
    accuracy: float
    seconds: float  # of inference, for one batch
    training_seconds: float


def read(folder: Path, part: str) -> tuple[Array, Array]:
    images, labels = (
        np.frombuffer(gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=header)
        for name, header in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return images.reshape(-1, 28, 28, 1) / np.float32(255), labels


def network(width: int) -> keras.Model:
    """A stem, one residual unit at 14×14, and two of twice the width at 7×7."""

    def unit(x: Any, filters: int, strides: int = 1) -> Any:
        return layers.BatchNormalization(momentum=0.9)(layers.Conv2D(filters, 3, strides, "same", use_bias=False)(x))

    keras.utils.set_random_seed(0)
    x = images = keras.Input((28, 28, 1))
    for filters, depth in ((width, 1), (2 * width, 2)):
        x = layers.ReLU()(unit(x, filters, strides=2))
        for _ in range(depth):
            x = layers.ReLU()(layers.Add()([unit(layers.ReLU()(unit(x, filters)), filters), x]))
    return keras.Model(images, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))


def train(
    model: keras.Model, data: tuple[Array, Array], epochs: int, callbacks: list[Any], give_way: Callable[[], None]
) -> None:
    def end_step(step: int, logs: Any = None) -> None:
        if step % STEPS_IN_TURN == 0:
            give_way()

    keras.utils.set_random_seed(0)
    steps = epochs * -(-len(data[0]) // BATCH)
    rate = keras.optimizers.schedules.CosineDecay(
        0.0, steps - steps // 10, warmup_target=3e-3, warmup_steps=steps // 10
    )
    model.compile(keras.optimizers.Adam(rate), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    turns = keras.callbacks.LambdaCallback(on_train_batch_end=end_step)
    model.fit(*data, batch_size=BATCH, epochs=epochs, callbacks=[*callbacks, turns], verbose=0)


def plot(results: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    axes = (figure := Figure(figsize=(7, 4.2), layout="constrained")).subplots()
    for method, marker in zip(dict.fromkeys(own.method for own in results), "osv^D", strict=False):
        points = sorted(
            (results[0].seconds / own.seconds, 100 * own.accuracy, own.setting)
            for own in results
            if own.method == method
        )
        label = method if len(points) > 1 else f"{method}, {points[0][2]}"
        axes.plot(*list(zip(*points, strict=True))[:2], marker=marker, label=label)
        for speed, accuracy, setting in points if len(points) > 1 else ():
            axes.annotate(setting, (speed, accuracy), xytext=(4, 4), textcoords="offset points", fontsize=7)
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
    add("--plot", type=Path, metavar="FILE")
    options = parser.parse_args()
    try:
        data, (test_images, test_labels) = read(options.folder, "train"), read(options.folder, "t10k")
    except (OSError, EOFError, ValueError) as problem:
        parser.error(f"cannot read Fashion-MNIST from {options.folder}: {problem}")
    convert, entrants = partial(sparsify, fuse=True, verbose=False), []

    def enter(method: str, setting: str, seconds: float, model: keras.Model) -> None:
        infer = for_inference(model)
        guesses = np.concatenate([np.argmax(infer(batch), axis=1) for batch in np.split(test_images, 50)])
        entrants.append((Result(method, setting, float(np.mean(guesses == test_labels)), 0, seconds), infer))
        print(f"{method}, {setting}: {entrants[-1][0].accuracy:.2%} after {seconds:.0f} s", flush=True)

    # Dense networks run on our kernels too, which are faster than Keras's own. So only sparsity is compared.
    dense = convert(network(WIDTH))
    runs: list[tuple[str, str, keras.Model, list[Any]]] = [("Dense", f"width {WIDTH}", dense, [])]
    runs += [("Dense", f"width {width}", convert(network(width)), []) for width in options.widths]
    for density in options.densities:
        for method, callbacks in {"Fixed random map": [], "PruneAndRegrow": [PruneAndRegrow()]}.items():
            runs.append(
                (method, f"density {density}", convert(network(WIDTH), density, BLOCK, regroup=False), callbacks)
            )
    jobs = [partial(train, model, data, options.epochs, callbacks) for *_, model, callbacks in runs]
    for (method, setting, model, _), seconds in zip(runs, in_turns(jobs), strict=True):
        enter(method, setting, seconds, model)
    for density in options.densities:
        setting = f"density {density}"
        seconds, sparse = timed(partial(convert, dense, density, calibration=data[0][:CALIBRATED]))
        enter("Calibrated", setting, seconds, sparse)
        seconds, _ = timed(partial(recover, sparse, dense, data[0], epochs=2, verbose=False))
        enter("Calibrated and recovered", setting, seconds, sparse)

    batch = keras.ops.convert_to_tensor(test_images[:BATCH])
    turns = [[timed(partial(infer, batch))[0] for _, infer in entrants] for _ in range(30)]
    results = [
        own._replace(seconds=statistics.median(times)) for (own, _), *times in zip(entrants, *turns, strict=True)
    ]
    for own in results:
        speed, training = results[0].seconds / own.seconds, own.training_seconds / results[0].training_seconds
        print(f"{own.method}, {own.setting}: {own.accuracy:.2%}, {speed:.2f}x, in {training:.0%} of the time")
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
