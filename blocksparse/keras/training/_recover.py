"""`recover` for Keras models."""

from collections.abc import Callable, Sequence
from typing import Any

import keras

from ...pruning import _recovery
from ...pruning._outputs import Outputs
from ...pruning._samples import Array
from ...pruning._structures import Path
from ..conversion._running import Floats, input_of, keeping_state, predictor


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
    student, wanted, history = _Student(sparse, dense), input_of(dense, "recover"), keras.callbacks.History()
    found = _recovery.recover(student, predictor(dense), data, wanted, epochs, batch_size, learning_rate, verbose)
    history.history, history.epoch = found
    return history


class _Student(_recovery.Student):
    def __init__(self, sparse: keras.Model, dense: keras.Model) -> None:
        self._model, self._dense, self._predict = sparse, dense, predictor(sparse)

    def predict(self, batch: Array) -> Outputs:
        return self._predict(batch)

    def get_weights(self) -> Any:
        return self._model.get_weights()

    def set_weights(self, weights: Any) -> None:
        self._model.set_weights(weights)

    def trainer(self, paths: Sequence[Path], rates: Sequence[float]) -> Callable[[Array, Array], float]:
        _recovery.check_weights(self._model.trainable_weights, self._dense.weights)
        rows, steps = _Rows(self._model, [path[0] for path in paths]), iter(rates)
        rows.compile(keras.optimizers.Lamb(0.0, beta_2=_recovery.BETA_2), _squared_error)

        def train(batch: Array, targets: Array) -> float:
            rows.optimizer.learning_rate = next(steps, 0.0)
            rows.reset_metrics()
            with keeping_state(self._model):
                return float(rows.train_on_batch(batch, targets))

        return train


class _Rows(Floats):
    """Those at some places of the list, as a row for each sample."""

    def __init__(self, inner: keras.Model, places: Sequence[Any]) -> None:
        super().__init__(inner)
        self._places = tuple(places)

    def call(self, images: Any) -> Any:
        outputs, batch = super().call(images), keras.ops.shape(images)[0]
        return keras.ops.concatenate([keras.ops.reshape(outputs[own], (batch, -1)) for own in self._places], axis=1)


def _squared_error(targets: Any, outputs: Any) -> Any:
    counts = keras.ops.logical_and(keras.ops.isfinite(targets), keras.ops.isfinite(outputs))
    return keras.losses.mean_squared_error(*(keras.ops.where(counts, own, 0.0) for own in (targets, outputs)))
