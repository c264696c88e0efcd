"""What the callbacks need of `fit` and of optimizers, for which Keras has no public way."""

from typing import Any

import keras


class LastWord(keras.callbacks.Callback):
    """Runs `_finish` once later callbacks, which may restore weights, are done. `fit` runs its `History` last."""

    _is_before_history = False

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        history = getattr(self.model, "history", None)
        self._is_before_history = history is not None and getattr(history, "epoch", [epoch])[-1:] != [epoch]

    def on_train_end(self, logs: Any = None) -> None:
        if not self._is_before_history:
            return self._finish()
        history, self._is_before_history = self.model.history, False
        end = history.on_train_end

        def end_and_finish(logs: Any = None) -> None:
            vars(history).pop("on_train_end", None)
            end(logs)
            self._finish()

        history.on_train_end = end_and_finish
        return None

    def _finish(self) -> None:
        raise NotImplementedError


def optimizer_state_of(weight: keras.Variable, optimizer: Any) -> list[keras.Variable]:
    """The variables that have an element for each of the weight's."""
    parts = getattr(optimizer, "optimizers", None) or [getattr(optimizer, "inner_optimizer", None)]
    found = [state for part in parts if part is not None for state in optimizer_state_of(weight, part)]
    weights = getattr(optimizer, "_trainable_variables", [])
    for place in (place for place, own in enumerate(weights) if own is weight):
        for name, values in vars(optimizer).items():
            if isinstance(values, dict):
                found.append(values.get(weight.path))
            elif isinstance(values, list) and len(values) == len(weights) and name != "_variables":
                found.append(values[place])
    states = (own for own in found if isinstance(own, keras.Variable) and own is not weight)
    return list({id(own): own for own in states if own.shape == weight.shape}.values())
