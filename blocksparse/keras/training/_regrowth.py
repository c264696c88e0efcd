"""Moving the blocks of block-sparse layers during `fit`."""

import itertools
import math
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from numbers import Real
from typing import Any

import keras
import numpy as np

from ...graph._cost import cost
from ...lut import ChannelMap
from ...lut.integers import integer
from ...pruning import Schedule
from ...pruning._regrowth import carried, grid_of, regrown
from .._private import has_wrapped_steps, in_mode, layers_within, optimizer_state_of, reset_steps, wrap_steps
from ..backends import op_class
from ..conversion._stock import SPARSE, read_exclusions

MOST_DENSE_WEIGHTS = 2**26  # each update holds the dense kernel and its gradient
# How Keras's optimizers end the names of the state that says how large a weight's gradients are.
_GRADIENT_SIZES = ("_velocity", "_velocity_hat", "_norm", "_accumulator", "_accumulated_grad", "_accumulated_delta_var")


class PruneAndRegrow(keras.callbacks.Callback):
    """Trains a model of block-sparse layers, and now and then moves their weakest blocks to where they are missed most.

    Each layer keeps its number of weights, so every step is as fast as the last. An update takes the gradient of the
    dense kernels for one batch. New blocks start at zero, and the optimizer's state follows those that stay.

    Args:
        fraction: The share of a layer's blocks that the first update moves. It falls to zero on a cosine.
        start_epoch: Updates begin once this many epochs are done. The default is 0.
        end_epoch: They end once this many are done. The default is an eighth of the way from there.
        updates: How many there are, evenly spaced in between.
        exclude: Layers whose blocks stay, or their names.

    Attributes:
        moved: For each update so far, the share of the weights that moved.

    >>> from blocksparse.layers import BlocksparseConv
    >>> first = ChannelMap.random(32, 32, 8, density=0.5)
    >>> model = keras.Sequential([keras.Input((8, 32)), BlocksparseConv(first, 1)])
    >>> model.compile("adam", "mse")
    >>> data = np.random.default_rng(0).standard_normal((256, 8, 32))
    >>> _ = model.fit(data, data, epochs=2, verbose=0, callbacks=[PruneAndRegrow(updates=3)])
    >>> model.layers[0].channel_map != first, model.layers[0].channel_map.density
    (True, 0.5)
    """

    def __init__(
        self,
        fraction: float = 0.15,
        *,
        start_epoch: int = 0,
        end_epoch: int | None = None,
        updates: int = 8,
        exclude: Any = None,
    ) -> None:
        super().__init__()
        share: Any = fraction
        if isinstance(share, bool) or not isinstance(share, Real) or not 0 < float(share) <= 1:
            raise ValueError(f"fraction must be a number above 0 and at most 1, got {fraction!r}")
        self._fraction, self._exclude, self._updates = float(share), exclude, integer("updates", updates, 1)
        self._start = integer("start_epoch", start_epoch, 0)
        self._end = None if end_epoch is None else integer("end_epoch", end_epoch, self._start + 1)
        self._is_ready, self._progress = False, 0.0
        self.moved: list[float] = []

    def set_model(self, model: keras.Model) -> None:
        """From here on restored weights bring their own blocks, as those of `EarlyStopping` or a backup do."""
        super().set_model(model)
        for layer in (ours := _sparse_layers(model)):
            if not _obstacle(layer, ours):
                layer._stored_kernel.move_blocks = partial(_take_blocks, weakref.ref(model), weakref.ref(layer))

    def on_train_begin(self, logs: Any = None) -> None:
        self._is_ready = False
        self._batch: Any = None  # for the update that is due

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        """Blocks move only here, so validation and checkpoints never meet a block that has had no step."""
        if not self._is_ready:  # only now, since other callbacks restore weights as training begins
            self._get_ready()
        elif not has_wrapped_steps(self._unsynced_model):  # restored weights brought other blocks
            self._trace_anew(self.model)
        if self._batch is not None:
            self._update(self.model, self._batch)
        steps = self.params.get("steps")
        due = self._schedule.progress(self._epoch + ((batch + 1) / steps if steps else 0))
        self._batch, self._wants_batch = None, self._progress < due
        self._earlier_progress, self._progress = self._progress, due

    def on_train_end(self, logs: Any = None) -> None:
        reset_steps(self.model)

    def _get_ready(self) -> None:
        model, epochs = self.model, self.params["epochs"]
        if not model.built:
            raise ValueError(f"model {model.name!r} is not built: begin it with keras.Input, or call it once")
        if model.loss is None and type(model).compute_loss is keras.Model.compute_loss and not model.losses:
            raise ValueError("PruneAndRegrow needs the model's loss: give compile one, or define compute_loss")
        if getattr(getattr(model, "distribute_strategy", None), "num_replicas_in_sync", 1) > 1:
            raise ValueError("PruneAndRegrow runs on one replica only")
        if keras.config.backend() == "jax" and model.steps_per_execution > 1:
            raise ValueError("on JAX, PruneAndRegrow needs steps_per_execution=1")
        if self._end is None and self._start >= epochs:
            raise ValueError(f"start_epoch must be less than fit's epochs, {epochs}, got {self._start}")
        end = self._end or self._start + (epochs - self._start) / 8
        self._schedule = Schedule(self._start, end, self._updates)
        self._progress = self._schedule.progress(self._epoch)

        excluded, self._tiles = read_exclusions(model, self._exclude), {}
        for layer in (ours := _sparse_layers(model)):
            if layer not in excluded and _could_gain(layer):
                if obstacle := _obstacle(layer, ours):
                    raise ValueError(f"the blocks of layer {layer.name!r} cannot move, since {obstacle}; exclude it")
                self._tiles[layer] = grid_of(layer._kernel_map())
        if not self._tiles:
            raise ValueError(
                "PruneAndRegrow found no trainable layer with blocks to move; start from sparsify(model, density), "
                "or ChannelMap.random"
            )
        self._unsynced_model = model  # on JAX, `self.model` fetches the weights
        self._trace_anew(model)
        self._is_ready = True

    def _trace_anew(self, model: keras.Model) -> None:
        for layer in self._tiles:
            layer._op.forget_traces()
        # Other callbacks may evaluate and predict between moves.
        wrap_steps(model, self._step, self._following_moves)

    def _step(self, function: Callable[..., Any], *arguments: Any) -> Any:
        *state, source = arguments
        if self._wants_batch:
            if not (batches := list(itertools.islice(source, self._unsynced_model.steps_per_execution))):
                raise StopIteration
            self._batch, source = batches[-1], iter(batches)
        return self._following_moves(function, *state, source)

    def _following_moves(self, function: Callable[..., Any], *arguments: Any) -> Any:
        for layer in self._tiles:
            layer._op.follows_moves = True
        try:
            return function(*arguments)
        finally:
            for layer in self._tiles:
                layer._op.follows_moves = False

    def _update(self, model: keras.Model, batch: Any) -> None:
        share, moved = self._fraction * (1 + math.cos(math.pi * self._earlier_progress)) / 2, 0
        wholes = [ChannelMap.grouped(len(tiles.inputs), len(tiles.outputs), 1) for tiles in self._tiles.values()]
        kernels = [
            carried(layer.kernel.numpy(), layer._kernel_map(), whole)
            for layer, whole in zip(self._tiles, wholes, strict=True)
        ]
        gradients = op_class().gradients(partial(_dense_loss, model, list(self._tiles), wholes, batch), kernels)
        for (layer, tiles), *dense in zip(self._tiles.items(), kernels, gradients, strict=True):
            shape, old = (len(tiles.outputs), len(tiles.inputs), -1), layer._kernel_map()
            energies = (np.square(own.reshape(shape), dtype=np.float64).sum(axis=2).T for own in dense)
            if (new := regrown(old, tiles, next(energies), next(energies), share)) is not old:
                moved += int(np.sum(carried(np.ones(layer._kernel_layout.size), old, new) == 0))
                kernel = carried(layer.kernel.numpy(), old, new)
                _move(layer, new, model.optimizer)
                layer._assign_kernel(kernel)
        self.moved.append(float(moved / sum(layer._kernel_layout.size for layer in self._tiles)))
        if not op_class().can_follow_moves:
            self._trace_anew(model)


def _move(layer: keras.Layer, new: ChannelMap, optimizer: Any) -> None:
    """The optimizer's state follows the blocks. The caller assigns the kernel."""
    old = layer._kernel_map()
    layer._move_blocks(new)
    for variable in optimizer_state_of(layer._stored_kernel, optimizer):
        # Adam divides by these. From zero, a new block's steps would be several times too long, and for long.
        values = variable.numpy()
        variable.assign(carried(values, old, new, values.mean() if variable.name.endswith(_GRADIENT_SIZES) else 0))


def _take_blocks(
    find_model: Callable[[], Any], find_layer: Callable[[], Any], new: ChannelMap, moves_optimizer_state: bool
) -> None:
    model = find_model()
    _move(find_layer(), new, getattr(model, "optimizer", None) if moves_optimizer_state else None)
    if model is not None:
        reset_steps(model)


def _dense_loss(
    model: keras.Model, layers: Iterable[keras.Layer], wholes: Iterable[ChannelMap], batch: Any, kernels: list[Any]
) -> Any:
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
    with ExitStack() as stack:
        stack.enter_context(keras.StatelessScope())  # so that statistics and metrics do not count the batch twice
        for layer, whole, kernel in zip(layers, wholes, kernels, strict=True):
            stack.enter_context(layer._standing_in(whole, kernel))
        outputs = model(x, **in_mode(model, True))
        return model.optimizer.scale_loss(model.compute_loss(x, y, outputs, sample_weight))


def _sparse_layers(model: keras.Model) -> list[keras.Layer]:
    return [layer for layer in layers_within(model) if isinstance(layer, SPARSE) and layer.built]


def _could_gain(layer: keras.Layer) -> bool:
    """Not a dense layer, nor a depthwise one, whose kernels need each block where it is."""
    own = layer._kernel_map()
    return bool(layer._stored_kernel.trainable and own.density < 1 and cost(own) < 2 * own.density)


def _obstacle(layer: keras.Layer, others: Iterable[keras.Layer]) -> str | None:
    layout, kernel = layer._kernel_layout, layer._stored_kernel
    if any(own is not layer and own._stored_kernel is kernel for own in others):
        return "another layer has the same kernel"
    if math.prod(layout.dense_shape) > MOST_DENSE_WEIGHTS:
        return f"its dense kernel has over {MOST_DENSE_WEIGHTS} weights"
    if layout.repeats_pairs:
        return "some hold the same pair of channels"
    if any(hasattr(own, "layout") for own in (kernel.regularizer, kernel.constraint)):
        return "its regularizer or constraint depends on where they lie"
    return None
