"""Keeps `EarlyStopping` and `ModelCheckpoint` from judging a model that is not yet pruned to its target."""

import math
from collections.abc import Sequence
from typing import Any

from keras.callbacks import Callback, EarlyStopping, ModelCheckpoint


class Judges:
    """Those among the callbacks of a `fit`."""

    def __init__(self, callbacks: Sequence[Callback] = ()) -> None:
        self._stoppers = [own for own in callbacks if isinstance(own, EarlyStopping)]
        self._savers = [own for own in callbacks if isinstance(own, ModelCheckpoint) and own.save_best_only]
        self._held: list[tuple[Callback, str, Any]] = []

    @property
    def keepers(self) -> list[Callback]:
        """Those that keep the best weights."""
        return [*(own for own in self._stoppers if own.restore_best_weights), *self._savers]

    def forget_earlier_fits(self) -> None:
        for saver in self._savers:
            if saver.monitor_op is not None:  # it has run before, so `best` is a denser model's score
                saver.best = None

    def hold(self) -> None:
        """Until `release`, no epoch counts and nothing is saved."""
        for callbacks, name in (self._stoppers, "start_from_epoch"), (self._savers, "save_freq"):
            for callback in callbacks:
                if (own := getattr(callback, name)) != math.inf:  # else it is held, perhaps by another GradualPruning
                    self._held.append((callback, name, own))
                    setattr(callback, name, math.inf)

    def release(self) -> None:
        while self._held:
            setattr(*self._held.pop())
