"""Teaches a pruned model to give its dense original's outputs."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from ...lut.integers import integer
from ...pruning._measurements import compared_outputs
from ...pruning._outputs import Outputs, change_of, counted
from ...pruning._samples import Array, in_batches
from ...pruning._state import keeping_random_state
from ...pruning._structures import Path
from ...pruning._training_data import TrainingData
from ..conversion._calibration import Floats, input_of, keeping_state, predictor


@keeping_random_state()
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
        data: An array of inputs, or an iterable of batches that ends and can be gone through again. Labels are
            ignored. Every sixteenth of the first different samples is held out, up to 512 of them.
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
    if shared := set(map(id, sparse.trainable_weights)) & set(map(id, dense.weights)):
        raise ValueError(f"sparse and dense share {len(shared)} weights, which training would change: freeze those")
    source = TrainingData(data, input_of(dense, "recover"), batch_size)
    first = source.held_out[0]
    for model in (model for model in (sparse, dense) if not model.built):
        model(first)
    if not sparse.trainable_weights:
        raise ValueError("sparse has no trainable weights: set sparse.trainable = True")
    predict_dense = predictor(dense)
    paths = compared_outputs(predict_dense, first)
    shapes = [[own.shape for own in predict(first).values()] for predict in (predictor(sparse), predict_dense)]
    if shapes[0] != shapes[1]:
        raise ValueError(f"sparse and dense must have the same outputs, got {shapes[0]} and {shapes[1]}")

    def teach(batch: Array) -> Array:
        return _targets(predict_dense(batch), paths, len(batch))

    checks, rng = [(batch, teach(batch)) for batch in source.held_out], np.random.default_rng(0)
    if source.is_array:
        images = np.concatenate(list(source.batches()))
        targets = np.concatenate([teach(batch) for batch in in_batches(images, batch_size)])
        steps = math.ceil(len(images) / batch_size)

        def lessons() -> Iterator[tuple[Array, Array]]:
            return ((images[own], targets[own]) for own in in_batches(rng.permutation(len(images)), batch_size))
    else:
        steps = source.steps

        def lessons() -> Iterator[tuple[Array, Array]]:
            return ((batch, teach(batch)) for batch in source.batches())

    student = _Rows(sparse, [path[0] for path in paths])  # its batch norms keep their statistics, as in inference
    warmup = max(epochs * steps // 20, 1)  # steps are of the full size, however little is known of the gradients
    rate = keras.optimizers.schedules.CosineDecay(0.0, epochs * steps, warmup_target=learning_rate, warmup_steps=warmup)
    # Adam's steps would have to suit the weights' scale, which differs widely between models and between layers.
    student.compile(keras.optimizers.Lamb(rate, beta_2=0.95), _squared_error)

    def held_out_error() -> float:
        with keeping_state(sparse):
            changes = [change_of(student.predict_on_batch(batch), wanted) for batch, wanted in checks]
        return float(np.square(np.concatenate([change[counts] for change, counts in changes])).mean(dtype=np.float64))

    history = keras.callbacks.History()
    history.history, history.epoch = {"loss": [], "val_loss": [held_out_error()]}, list(range(epochs))
    best, least = sparse.get_weights(), history.history["val_loss"][0]
    try:
        for epoch in history.epoch:
            student.reset_metrics()
            with keeping_state(sparse):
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


class _Rows(Floats):
    """Those at some places of the list, as a row for each sample."""

    def __init__(self, inner: keras.Model, places: Sequence[Any]) -> None:
        super().__init__(inner)
        self._places = tuple(places)

    def call(self, images: Any) -> Any:
        outputs, batch = super().call(images), keras.ops.shape(images)[0]
        return keras.ops.concatenate([keras.ops.reshape(outputs[own], (batch, -1)) for own in self._places], axis=1)


def _targets(outputs: Outputs, paths: Sequence[Path], batch: int) -> Array:
    """A row for each sample, with NaN where a value is masked."""
    return np.hstack([np.where(counted(outputs[own]), outputs[own], np.nan).reshape(batch, -1) for own in paths])


def _squared_error(targets: Any, outputs: Any) -> Any:
    counts = keras.ops.logical_and(keras.ops.isfinite(targets), keras.ops.isfinite(outputs))
    return keras.losses.mean_squared_error(*(keras.ops.where(counts, own, 0.0) for own in (targets, outputs)))
