"""Pruning during `fit`."""

import math
import warnings
from typing import Any

import keras

from ...lut.integers import integer
from ...pruning import GradualMasks, Pruning, Schedule
from .._private import callbacks_beside, optimizer_state_of, resumes_from_backup
from ..backends import op_class
from ..conversion._opening import enclosed
from ..conversion._stock import SPARSE, find_convolutions, in_layout_of, kernel_of, read_exclusions, read_kernel
from ..conversion._structure import Structure
from ._best_epochs import Judges


class GradualPruning(keras.callbacks.Callback):
    """Zeroes the weakest blocks of a model's stock convolutions during `fit`, a few at a time, and holds them at zero.

    Afterwards `sparsify(model)` converts the model without loss. The schedule is Zhu and Gupta's cubic: fast at first,
    when there is much to spare. Frozen layers, and those that `sparsify` cannot convert, are left alone.

    It runs before the other callbacks, wherever it is listed, so they see pruned weights, averaged ones too. A
    run that resumes carries on with its schedule. `EarlyStopping` and `ModelCheckpoint(save_best_only=True)` count only
    what comes at the target density.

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
        self._trial = Pruning(density, block, scope, regroup=False)  # quick, to see at once where pruning will end
        self._start = None if start_epoch is None else integer("start_epoch", start_epoch, 0)
        self._end = None if end_epoch is None else integer("end_epoch", end_epoch, self._start or 0)
        self._updates = integer("updates", updates, 1)
        self.progress = 0.0
        self._schedule: Schedule | None = None
        self._epoch = self._epochs_done = 0  # as `fit` counts them, and over all its calls
        self._is_ready, self._judges = False, Judges()

    def on_train_begin(self, logs: Any = None) -> None:
        """Moves to the head of the callbacks, and leaves `_finish` at their end, since others may restore weights."""
        self._judges.release()
        others = callbacks_beside(self)
        self._is_ready, self._judges = False, Judges(others)
        lists = [own for own in others if isinstance(own, keras.callbacks.CallbackList)]  # they may be nested
        self._is_listed = bool(lists)
        for own in lists:  # each gets a new list, since Keras is going through the old one
            own.callbacks = sorted(own.callbacks, key=lambda other: other is not self and other not in lists)
            if not any(own in outer.callbacks for outer in lists):
                own.callbacks.append(keras.callbacks.LambdaCallback(on_train_end=lambda _: self._finish()))

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch
        self._epochs_done = max(epoch, self._epochs_done)  # a further `fit` may count from 0 again

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if not self._is_ready:  # only now, since other callbacks restore and swap weights as an epoch begins
            self._get_ready()
        self._judges.release()  # so that a step that fails or is interrupted leaves them as they were

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        steps = self.params.get("steps")
        self._advance(self._epochs_done + (min((batch + 1) / steps, 1) if steps else 0))

    def on_test_begin(self, logs: Any = None) -> None:
        if self._is_ready:  # validation is the first sign that an epoch of unknown length has ended
            self._advance(self._epochs_done + 1)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._advance(self._epochs_done + 1)
        self._epochs_done += 1

    def on_train_end(self, logs: Any = None) -> None:
        if not self._is_listed:  # a loop of the user's own calls it directly
            self._finish()

    def _finish(self) -> None:
        self._judges.release()
        if not self._is_ready:
            return
        self._is_ready = False
        pairs = zip(self._kernels, map(keras.ops.convert_to_numpy, self._masks), strict=True)
        if any(kernel.numpy()[..., ~mask].any() for kernel, mask in pairs):
            raise RuntimeError(
                "another callback has restored weights from before GradualPruning's last update, so the model is "
                "denser than the target. Let it keep weights only once this callback's progress is 1"
            )
        if not self._is_at_target:
            _warn(
                f"fit ended {self.progress:.0%} of the way through the schedule, so the model is denser than the "
                "target. Fit again with this callback"
            )

    def _schedule_from(self, start: int) -> Schedule:
        if self._end is not None:
            return Schedule(start, self._end, self._updates)
        if start >= (epochs := self.params["epochs"]):
            raise ValueError(f"start_epoch must be less than fit's epochs, {epochs}, got {start}")
        return Schedule(start, start + (epochs - start) * 2 / 3, self._updates)

    def _first_schedule(self) -> Schedule:
        """A run that resumes in a new process has only its weights to tell when its pruning began."""
        now = self._epochs_done
        if self._start is not None or now == 0:
            return self._schedule_from(self._start or 0)
        done = self._kept.progress_of(list(map(read_kernel, self._layers)))
        if done == 0 and not resumes_from_backup(self.model):
            return self._schedule_from(now)
        # By density, in which the rounding to whole blocks is even.
        schedules = map(self._schedule_from, range(now + 1))
        return min(schedules, key=lambda own: abs((1 - own.progress(now)) ** 3 - (1 - done) ** 3))

    def _get_ready(self) -> None:
        """Takes the model as it is now: layers may have been unfrozen, and blocks that are zero stay so."""
        model = self.model
        if not model.built:
            raise ValueError(f"model {model.name!r} has no input shape yet: begin it with keras.Input, or call it once")
        self._layers = _layers_to_prune(model, self._exclude)
        kernels = list(map(read_kernel, self._layers))
        trial = GradualMasks(self._trial, kernels)
        trial.update(kernels, 1)
        if trial.gains_nothing and self._pruning.density != 1:
            raise ValueError(
                "no trainable layer would gain from GradualPruning; sparsify's report at the same density and block "
                "has the reasons"
            )
        self._kept = GradualMasks(self._pruning, kernels)
        self._is_at_target = all(mask.sum() == trial.masks[index].sum() for index, mask in self._kept.masks.items())
        self._kernels = [kernel_of(self._layers[index]) for index in self._kept.masks]
        self._masks = self._masks_as_tensors()
        self._apply_masks = op_class().as_one_call(self._zero_pruned_blocks)
        self._is_ready, self.progress = True, 0.0
        self._schedule = self._schedule or self._first_schedule()
        if self._epochs_done > self._schedule.start:
            self._update_masks(self._schedule.progress(self._epochs_done))  # before a step fills the zeros
        if not self._is_at_target:
            self._check_that_the_target_is_judged(self._schedule)
            self._judges.forget_earlier_fits()

    def _check_that_the_target_is_judged(self, schedule: Schedule) -> None:
        # Where the number of steps is unknown, an epoch may be scored before its update.
        needed = math.ceil(schedule.end) + (not self.params.get("steps")) - self._epochs_done
        if (keepers := self._judges.keepers) and needed > (left := self.params["epochs"] - self._epoch):
            raise ValueError(
                f"{type(keepers[0]).__name__} would find no best weights at the target density, which takes "
                f"{needed} epochs of the {left} that fit has. Give more epochs, or GradualPruning a lower end_epoch"
            )

    def _advance(self, epochs_done: float) -> None:
        if not self._is_ready:
            self._get_ready()
        assert self._schedule is not None
        self._apply_masks(self._masks)
        if self._update_masks(self._schedule.progress(epochs_done)):
            self._apply_masks(self._masks)
        if self._is_at_target:
            self._judges.release()
        else:
            self._judges.hold()

    def _update_masks(self, due: float) -> bool:
        """Returns whether an update was due."""
        if due <= self.progress:
            return False
        self._kept.update(list(map(read_kernel, self._layers)), due)
        self.progress, self._is_at_target = due, due == 1 or self._kept.is_at_target
        self._masks = self._masks_as_tensors()
        return True

    def _masks_as_tensors(self) -> list[Any]:
        masks = (in_layout_of(self._layers[index], mask) for index, mask in self._kept.masks.items())
        return list(map(keras.ops.convert_to_tensor, masks))

    def _zero_pruned_blocks(self, masks: list[Any]) -> None:
        optimizer = self.model.optimizer  # on JAX, reading `self.model` also brings the weights up to date
        for kernel, mask in zip(self._kernels, masks, strict=True):
            state = optimizer_state_of(kernel, optimizer)
            for variable in (kernel, *(own for own in state if own.name.endswith("_average"))):  # may take its place
                variable.assign(keras.ops.where(mask, variable.value, keras.ops.zeros((), variable.dtype)))


def _layers_to_prune(model: keras.Model, exclude: Any) -> list[keras.Layer]:
    # Nothing is rebuilt, so the graph alone will do, whatever a subclass adds to it.
    if isinstance(model, keras.Function | keras.Sequential):
        structure = Structure(keras.Model(model.inputs, model.outputs, name=model.name), looks_inside=True)
    else:
        structure = Structure(enclosed(model, copies=False), looks_inside=True)
    excluded = read_exclusions(model, exclude)
    found = find_convolutions(structure, excluded)
    trainable = [layer for layer in found if layer not in excluded and kernel_of(layer).trainable]
    for layer in trainable:
        if isinstance(layer, SPARSE) and layer.channel_map.density == 1:
            raise ValueError(
                f"GradualPruning prunes only stock layers, so the block-sparse layer {layer.name!r} would stay dense. "
                "Prune before sparsify(fuse=True), densify the model first, or exclude the layer"
            )
    if skipped := {layer.name: found[layer] for layer in trainable if found[layer] and not isinstance(layer, SPARSE)}:
        _warn(f"these layers stay dense, since sparsify could not convert them: {skipped}")
    return [layer for layer in trainable if found[layer] is None]


def _warn(message: str) -> None:
    warnings.warn(f"GradualPruning: {message}", stacklevel=2)
