"""Pruning during `fit`."""

import warnings
from typing import Any

import keras
import tensorflow as tf

from ..lut.integers import integer
from ..pruning import GradualMasks, Pruning, Schedule
from ._graph import Graph
from ._stock import SPARSE, find_convolutions, in_layout_of, kernel_of, read_exclusions, read_kernel


class GradualPruning(keras.callbacks.Callback):
    """Zeroes the weakest blocks of a model's stock convolutions during `fit`, a few at a time, and holds them at zero.

    Afterwards `sparsify(model)` converts the model without loss. The schedule is Zhu and Gupta's cubic: fast at first,
    when there is much to spare. Frozen layers, and those that `sparsify` would skip, are left alone.

    Callbacks that restore or save the best weights must ignore the epochs before `end_epoch`, whose weights are denser.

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
        exclude: Any = None,
        regroup: bool = True,
    ) -> None:
        super().__init__()
        if density is None:
            raise ValueError("density must be a number above 0 and at most 1, got None")
        self._pruning, self._exclude = Pruning(density, block, scope, regroup), exclude
        self._start = None if start_epoch is None else integer("start_epoch", start_epoch, 0)
        self._end = None if end_epoch is None else integer("end_epoch", end_epoch, self._start or 0)
        self._updates = integer("updates", updates, 1)
        self.progress = 0.0
        self._schedule: Schedule | None = None
        self._epochs_done = 0  # over all calls of `fit`

    def on_train_begin(self, logs: Any = None) -> None:
        self._is_ready = False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epochs_done = max(epoch, self._epochs_done)  # a further `fit` may count from 0 again
        if self._schedule is None:
            self._schedule = self._schedule_from(epoch, self.params["epochs"])
        if not self._is_ready:  # only now, since other callbacks restore weights as training begins
            self._get_ready()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        steps = self.params.get("steps")
        self._advance(self._epochs_done + (min((batch + 1) / steps, 1) if steps else 0))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._epochs_done += 1
        self._advance(self._epochs_done)
        optimizer = getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)
        if optimizer.use_ema:  # its averages will take the weights' place
            for kernel, mask in self._masks.values():
                _zero_outside(optimizer._model_variables_moving_average[optimizer._get_variable_index(kernel)], mask)

    def on_train_end(self, logs: Any = None) -> None:
        if not self._is_ready:
            return
        if any(kernel.numpy()[..., ~mask.numpy()].any() for kernel, mask in self._masks.values()):
            _warn("another callback has restored weights from before the last pruning; have it wait for end_epoch")
        elif self.progress < 1:
            _warn(f"fit ended {self.progress:.0%} of the way through the schedule")

    def _schedule_from(self, first_epoch: int, epochs: int) -> Schedule:
        start = first_epoch if self._start is None else self._start
        if self._end is not None:
            return Schedule(start, self._end, self._updates)
        if start >= epochs:
            raise ValueError(f"start_epoch must be less than fit's epochs, {epochs}, got {start}")
        return Schedule(start, start + (epochs - start) * 2 / 3, self._updates)

    def _get_ready(self) -> None:
        """Takes the model as it is now: layers may have been unfrozen, and blocks that are zero stay so."""
        model = self.model
        if not model.built:
            raise ValueError(f"model {model.name!r} has no input shape yet: begin it with keras.Input")
        # Nothing is rebuilt, so a Functional subclass with a training step of its own will do.
        graph = Graph(
            keras.Model(model.inputs, model.outputs, name=model.name) if isinstance(model, keras.Function) else model
        )
        excluded = read_exclusions(graph, self._exclude)
        found = find_convolutions(graph, excluded)
        trainable = [layer for layer in found if layer not in excluded and kernel_of(layer).trainable]
        self._fused = fused = [each for each in trainable if isinstance(each, SPARSE) and each.channel_map.density == 1]
        if fused:
            _warn(
                f"only stock layers are pruned, so {len(fused)} block-sparse ones stay dense, such as "
                f"{fused[0].name!r}; prune before sparsify(fuse=True), or densify the model first"
            )
        self._layers = [layer for layer in trainable if found[layer] is None]
        self._kept = GradualMasks(self._pruning, list(map(read_kernel, self._layers)))
        self._masks = {
            index: (kernel_of(self._layers[index]), tf.Variable(self._mask_of(index), trainable=False))
            for index in self._kept.masks
        }
        self._apply_masks = tf.function(self._zero_pruned_blocks, autograph=False)
        self._is_ready, self.progress = True, 0.0

    def _advance(self, epochs_done: float) -> None:
        assert self._schedule is not None
        self._apply_masks()
        if (due := self._schedule.progress(epochs_done)) <= self.progress:
            return
        self._kept.update(list(map(read_kernel, self._layers)), due)
        if self.progress == 0 and self._kept.gains_nothing and not self._fused:
            _warn("no trainable layer would gain; sparsify's report at the same density and block has the reasons")
        self.progress = due
        for index, (_, mask) in self._masks.items():
            mask.assign(self._mask_of(index))
        self._apply_masks()

    def _mask_of(self, index: int) -> Any:
        return in_layout_of(self._layers[index], self._kept.masks[index])

    def _zero_pruned_blocks(self) -> None:
        for kernel, mask in self._masks.values():
            _zero_outside(kernel, mask)


def _zero_outside(variable: keras.Variable, mask: tf.Variable) -> None:
    variable.assign(tf.where(mask, tf.convert_to_tensor(variable), tf.zeros((), variable.dtype)))


def _warn(message: str) -> None:
    warnings.warn(f"GradualPruning: {message}", stacklevel=2)
