"""Teaches a pruned model to give its dense original's outputs."""

import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from ..lut.integers import integer
from ..pruning._samples import LEAST_SAMPLES, Array, batches_in, in_batches, without_labels
from ._calibration import Rows, predictor, sample_shape

_MOST_HELD_OUT = 512
_HELD_EVERY = 16  # of the first samples


def recover(
    sparse: keras.Model,
    dense: keras.Model,
    data: Any,
    epochs: int = 1,
    *,
    batch_size: int = 32,
    learning_rate: float = 3e-3,
    verbose: bool = True,
) -> keras.callbacks.History:
    """Trains `sparse` in place to match `dense`, with no labels, and keeps its best epoch. That may be none.

    Args:
        sparse: The model to train, such as `sparsify` gives. It need not be compiled, and is not afterwards.
        dense: The model to match, which is left as it is.
        data: An array of inputs, or an iterable of batches that ends and gives the same order each time. Labels are
            ignored. Every sixteenth of the first samples is held out, up to 512 of them.
        epochs: How many times to go through the data.
        batch_size: For an array, which is shuffled.
        learning_rate: A step's size at the start, as a share of each variable's norm. It falls to zero on a cosine.
        verbose: Prints each epoch's errors.

    Returns:
        A history of `loss` and `val_loss`, the outputs' mean squared errors. The second starts before training.
    """
    if not (isinstance(sparse, keras.Model) and isinstance(dense, keras.Model)) or sparse is dense:
        raise TypeError("sparse and dense must be two keras.Model objects")
    epochs, batch_size = integer("epochs", epochs, 1), integer("batch_size", batch_size, 1)
    if isinstance(data, Iterator):
        raise TypeError("data is gone through more than once, so it cannot be an iterator; give a list or a dataset")
    shape, teach, data = sample_shape(dense, "recover"), predictor(dense), without_labels(data)

    def split() -> Iterator[tuple[Array, Array]]:
        """Each batch's samples to train on, and those to hold out."""
        first = 0
        for batch in batches_in("data", data, shape, batch_size):
            numbers = np.arange(first, first := first + len(batch))
            is_held = (numbers % _HELD_EVERY == 0) & (numbers < _HELD_EVERY * _MOST_HELD_OUT)
            yield batch[~is_held], batch[is_held]

    counts, held = [], []
    for trained, own in split():  # which also checks all the data before any work
        counts.append(len(trained))
        held += list(own)
    if sum(counts) + len(held) < LEAST_SAMPLES:
        raise ValueError(
            f"data must hold at least {LEAST_SAMPLES} samples, and better thousands, got {sum(counts) + len(held)}"
        )
    shapes = [[tuple(own.shape) for own in keras.tree.flatten(model(held[0][None]))] for model in (sparse, dense)]
    if shapes[0] != shapes[1]:
        raise ValueError(f"sparse and dense must have the same outputs, got {shapes[0]} and {shapes[1]}")
    checks = [(batch, teach(batch)) for batch in in_batches(np.stack(held), batch_size)]

    rng = np.random.default_rng(0)
    if hasattr(data, "shape"):
        images = np.concatenate([trained for trained, _ in split()])
        targets = np.concatenate([teach(batch) for batch in in_batches(images, batch_size)])
        steps = math.ceil(len(images) / batch_size)

        def lessons() -> Iterator[tuple[Array, Array]]:
            return ((images[own], targets[own]) for own in in_batches(rng.permutation(len(images)), batch_size))
    else:
        steps = int(np.count_nonzero(counts))

        def lessons() -> Iterator[tuple[Array, Array]]:
            return ((batch, teach(batch)) for batch, _ in split() if len(batch))

    student = Rows(sparse)  # its batch norms keep their statistics, so it trains just as it will infer
    warmup = max(epochs * steps // 20, 1)  # steps are of the full size, however little is known of the gradients
    rate = keras.optimizers.schedules.CosineDecay(0.0, epochs * steps, warmup_target=learning_rate, warmup_steps=warmup)
    # Adam's steps would have to suit the weights' scale, which differs widely between models and between layers.
    student.compile(keras.optimizers.Lamb(rate, beta_2=0.95), "mse")

    def held_out_error() -> float:
        errors = [np.square(student.predict_on_batch(batch) - wanted).mean(axis=1) for batch, wanted in checks]
        return float(np.concatenate(errors).mean())

    history = keras.callbacks.History()
    history.history, history.epoch = {"loss": [], "val_loss": [held_out_error()]}, list(range(epochs))
    best, least = sparse.get_weights(), history.history["val_loss"][0]
    try:
        for epoch in history.epoch:
            student.reset_metrics()
            for lesson in lessons():
                loss = student.train_on_batch(*lesson)
            if (error := held_out_error()) < least:
                best, least = sparse.get_weights(), error
            history.history["loss"].append(float(loss))
            history.history["val_loss"].append(error)
            if verbose:
                print(f"Epoch {epoch + 1} of {epochs}: error {float(loss):.4g}, and {error:.4g} on held-out samples")
    finally:
        sparse.set_weights(best)
    if verbose and least == history.history["val_loss"][0]:
        print(
            "No epoch did better than the start, so the model is unchanged. Give more data, or a lower learning_rate."
        )
    return history
