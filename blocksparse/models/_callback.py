"""Pruning during `fit`."""

import warnings
from typing import Any

import keras
import tensorflow as tf

from ..lut.integers import integer
from ._graph import Graph
from ._pruning import LEAST_INPUTS, Cut, Pruning, lossless_map
from ._stock import StockConvolution, find_convolutions
from ._tiles import held_pairs


class GradualPruning(keras.callbacks.Callback):
    """Zeroes the weakest blocks of a model's stock convolutions during `fit`, a few at a time, and holds them at zero.

    Afterwards `sparsify(model)` converts the model without loss. The schedule is Zhu and Gupta's cubic: fast at first,
    when there is much to spare. Frozen layers, and those that `sparsify` would skip, are left alone.

    Args:
        density: The target. It, `block`, `scope`, `exclude` and `regroup` are as in `sparsify`.
        start_epoch: Pruning begins once this many epochs are done. The default is `fit`'s first epoch.
        end_epoch: The target is reached once this many are done. The default leaves a third of the epochs to recover.
        updates: How many times blocks are removed, evenly spaced in between.

    Attributes:
        progress: How far along the schedule the last update was, from 0 to 1.

    >>> import numpy as np
    >>> from blocksparse import sparsify
    >>> model = keras.Sequential([keras.Input((8, 64)), keras.layers.Conv1D(64, 3, padding="same")])
    >>> model.compile("adam", "mse")
    >>> data = np.random.default_rng(0).standard_normal((64, 8, 64))
    >>> _ = model.fit(data, data, epochs=3, verbose=0, callbacks=[GradualPruning(0.25)])
    >>> sparsify(model, verbose=False).layers[0].channel_map.density
    0.25
    """

    def __init__(
        self,
        density: float,
        block: Any = (16, 16),
        *,
        start_epoch: int | None = None,
        end_epoch: int | None = None,
        updates: int = 20,
        scope: str = "layer",
        exclude: Any = (),
        regroup: bool = True,
    ) -> None:
        super().__init__()
        self._pruning, self._exclude = Pruning(density, block, scope, regroup), exclude
        self._start = None if start_epoch is None else integer("start_epoch", start_epoch, 0)
        self._end = None if end_epoch is None else integer("end_epoch", end_epoch, self._start or 0)
        self._updates = integer("updates", updates, 1)
        self.progress = 0.0
        self._pruned_model: keras.Model | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        if self._pruned_model is self.model:  # a further `fit` carries on
            return
        if self._start is not None and self._start >= self.params["epochs"]:
            raise ValueError(f"start_epoch must be less than fit's epochs, {self.params['epochs']}, got {self._start}")
        if not self.model.built:
            raise ValueError(f"model {self.model.name!r} has no input shape yet: begin it with keras.Input")
        found = find_convolutions(Graph(self.model), self._exclude)
        every = [
            StockConvolution(layer) for layer, obstacle in found.items() if not obstacle and layer.kernel.trainable
        ]
        wide = [each for each in every if each.channels[0] >= LEAST_INPUTS]
        self._first_maps = {each: lossless_map(each, self._pruning.block) for each in wide}
        self._planned: dict[StockConvolution, Cut] | None = None
        # Blocks that an earlier pruning has removed stay so.
        self._masks = {
            each: tf.Variable(each.kernel_mask(held_pairs(channel_map)), trainable=False)
            for each, channel_map in self._first_maps.items()
        }
        self._apply_masks = tf.function(self._zero_pruned_blocks, autograph=False)
        self._span: tuple[float, float] | None = None
        self._pruned_model, self.progress = self.model, 0.0

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch
        if self._span is None:
            start = epoch if self._start is None else self._start
            self._span = start, start + (self.params["epochs"] - start) * 2 / 3 if self._end is None else self._end

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        steps = self.params.get("steps")
        self._advance(self._epoch + (min((batch + 1) / steps, 1) if steps else 0))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._advance(epoch + 1)

    def on_train_end(self, logs: Any = None) -> None:
        self._apply_masks()  # an optimizer may have just swapped in its moving averages
        if self.progress < 1:
            warnings.warn(f"fit ended {self.progress:.0%} of the way through the pruning schedule", stacklevel=2)

    def _advance(self, epochs_done: float) -> None:
        assert self._span is not None
        start, end = self._span
        due = self._updates if epochs_done >= end else int(self._updates * (epochs_done - start) / (end - start or 1))
        self._apply_masks()
        if due / self._updates > self.progress:
            self.progress = due / self._updates
            self._prune()

    def _prune(self) -> None:
        if self._planned is None:
            # The tiles are fixed from here on, since each block of zeros rules out other groupings.
            self._planned = self._pruning.plan(self._first_maps)
        for each, cut in self._pruning.recut(self._first_maps, self._planned, 1 - (1 - self.progress) ** 3).items():
            self._masks[each].assign(self._masks[each] & each.kernel_mask(cut.pairs()))
        self._apply_masks()

    def _zero_pruned_blocks(self) -> None:
        for each, mask in self._masks.items():
            kernel = each.layer.kernel
            kernel.assign(tf.where(mask, tf.convert_to_tensor(kernel), tf.zeros((), kernel.dtype)))
