"""A layer's flat kernel, and all the ways in which Keras and users reach it: as a dense one, through LoRA, in files."""

from typing import Any

import keras
import numpy as np
from keras import ops

from ...lut import ChannelMap
from ...lut.integers import integer
from .._private import AutocastScope, running_layer, unlocked
from ..backends import op_class
from . import _fingerprint
from ._dense_view import DenseView
from ._kernel_layout import Blocks, KernelLayout


class FlatKernelLayer(keras.layers.Layer):
    """A subclass supplies `_kernel_map`, and in `build` sets `_kernel_layout`, `kernel` and `bias`."""

    _kernel_layout: KernelLayout
    bias: keras.Variable | None

    def __init__(self, lora_rank: int | None, lora_alpha: float | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.lora_rank = integer("lora_rank", lora_rank) if lora_rank else None
        self.lora_alpha = self.lora_rank if lora_alpha is None else lora_alpha
        self.lora_enabled = False

    @property
    def kernel(self) -> Any:
        """The flat weights, with any LoRA update added. Its wrapper's `build` and `call` get Keras's layout."""
        if "kernel" not in vars(self):
            raise AttributeError(f"layer {self.name!r} has no kernel yet: call it, or its build method, first")
        if isinstance(asker := running_layer(), keras.layers.Wrapper) and asker.layer is self:
            if self.lora_enabled:
                raise ValueError(f"layer {self.name!r} uses LoRA, so its wrapper cannot change its kernel")
            return DenseView(self._stored_kernel, self._kernel_layout)
        return self._flat_kernel()

    @kernel.setter
    def kernel(self, value: Any) -> None:
        if tuple(value.shape) != (self._kernel_layout.size,):
            raise ValueError(
                f"kernel must be flat, of shape ({self._kernel_layout.size},), got {tuple(value.shape)}; "
                "set_dense_kernel takes Keras's layout"
            )
        self.__dict__["kernel"] = value  # checkpoints know it by this name

    def dense_kernel(self) -> Any:
        """The equivalent kernel in Keras's layout: zero outside the blocks, and their sum where they overlap.

        >>> from blocksparse.layers import BlocksparseConv
        >>> layer = BlocksparseConv(ChannelMap.depthwise(2), 1, kernel_initializer="ones")
        >>> layer.build((None, 8, 2))
        >>> layer.dense_kernel().numpy().tolist()
        [[[1.0, 0.0], [0.0, 1.0]]]
        """
        return self._built_layout().to_dense(ops.convert_to_tensor(self._flat_kernel()))

    def set_dense_kernel(self, kernel: Any, drop: bool = False) -> None:
        """Takes the weights from a kernel in Keras's layout. Blocks that hold the same pair share it equally.

        Weights outside the blocks must be zero, unless `drop` is true.

        >>> from blocksparse.layers import BlocksparseConv
        >>> layer = BlocksparseConv(ChannelMap.depthwise(2), 1)
        >>> layer.build((None, 8, 2))
        >>> layer.set_dense_kernel([[[1, 2], [3, 4]]], drop=True)
        >>> layer.kernel.numpy().tolist()
        [1.0, 4.0]
        """
        layout = self._built_layout()
        dense = ops.convert_to_numpy(kernel) if ops.is_tensor(kernel) else np.asarray(kernel)
        if dense.shape != layout.dense_shape:
            raise ValueError(f"kernel must have shape {layout.dense_shape}, got {dense.shape}")
        if not drop and len(outside := layout.pairs_outside(dense)):
            raise ValueError(
                f"kernel must be zero outside the blocks, but {len(outside)} channel pairs are not, the first at "
                f"kernel[..., {outside[0, 0]}, {outside[0, 1]}]; pass drop=True to discard them"
            )
        self._assign_kernel(layout.to_flat(ops.cast(dense, self._stored_kernel.dtype)))

    def enable_lora(
        self,
        rank: int,
        lora_alpha: float | None = None,
        a_initializer: Any = "he_uniform",
        b_initializer: Any = "zeros",
    ) -> None:
        """As in `Conv2D`: freezes the kernel, and trains an update of low rank, here restricted to the blocks."""
        *filter_and_inputs, outputs = self._built_layout().dense_shape
        rank = integer("rank", rank)
        if self.kernel_constraint is not None:
            raise ValueError(f"layer {self.name!r} cannot use LoRA, since it has a kernel_constraint")
        if self.lora_enabled:
            raise ValueError(f"layer {self.name!r} uses LoRA already")
        options = {"dtype": "float64" if self.variable_dtype == "float64" else "float32"}
        options["regularizer"] = self.kernel_regularizer
        with unlocked(self):
            self.lora_kernel_a = self.add_weight(
                name="lora_kernel_a", shape=(*filter_and_inputs, rank), initializer=a_initializer, **options
            )
            self.lora_kernel_b = self.add_weight(
                name="lora_kernel_b", shape=(rank, outputs), initializer=b_initializer, **options
            )
        self._stored_kernel.trainable = False
        self.lora_enabled, self.lora_rank, self.lora_alpha = True, rank, rank if lora_alpha is None else lora_alpha

    def get_config(self) -> dict[str, Any]:
        lora = {"lora_rank": self.lora_rank, "lora_alpha": self.lora_alpha} if self.lora_rank else {}
        return {**super().get_config(), **lora}

    def save_own_variables(self, store: Any) -> None:
        """As `Conv2D` does, this saves a LoRA update as part of the kernel."""
        if not self.built:
            return
        for number, weight in enumerate(self._saved_weights()):
            store[str(number)] = self._read_kernel() if weight is self._stored_kernel else weight
        store[_fingerprint.KEY] = np.frombuffer(self._fingerprint, np.uint8)
        if self._blocks_may_move:  # then the file lists them
            store[_fingerprint.MAP_KEY] = _fingerprint.write_map(self._kernel_map())

    def load_own_variables(self, store: Any) -> None:
        keys, weights = set(store.keys()), self._saved_weights()
        if _fingerprint.KEY in keys:
            saved = np.asarray(store[_fingerprint.KEY]).tobytes()
            if saved != self._fingerprint and _fingerprint.MAP_KEY in keys and self._blocks_may_move:
                moved = Blocks.of(_fingerprint.read_map(store[_fingerprint.MAP_KEY], self.name), self.kernel_size)
                if saved == _fingerprint.fingerprint(moved):
                    self._stored_kernel.take_blocks(moved, moves_optimizer_state=False)  # the file has that too
            _fingerprint.check(saved, self._fingerprint, self.name)
        if (count := len(keys - {_fingerprint.KEY, _fingerprint.MAP_KEY})) != len(weights):
            state = f"has {len(weights)} weights" if self.built else "is not built"
            raise ValueError(f"layer {self.name!r} {state}, but the file holds {count} weights for it")
        for number, weight in enumerate(weights):
            (self._assign_kernel if weight is self._stored_kernel else weight.assign)(store[str(number)])

    # How tf.train.Checkpoint saves and restores an object's own state. It restores none from a file that has none.
    def _serialize_to_tensors(self) -> dict[str, Any]:
        return {_fingerprint.KEY: _fingerprint.as_tensor(self._fingerprint)}

    def _restore_from_tensors(self, restored_tensors: dict[str, Any]) -> Any:
        return _fingerprint.check_tensor(restored_tensors[_fingerprint.KEY], self._fingerprint, self.name)

    def _copy_trackable_to_cpu(self, object_map: dict[Any, Any]) -> None:
        object_map[self] = self  # for an asynchronous checkpoint; the fingerprint is no variable

    def _kernel_map(self) -> ChannelMap:
        """The map whose inputs and outputs are the last two axes of the dense kernel."""
        raise NotImplementedError

    @property
    def _blocks_may_move(self) -> bool:
        return getattr(self._stored_kernel, "move_blocks", None) is not None

    @property
    def _fingerprint(self) -> bytes:
        return _fingerprint.fingerprint(Blocks.of(self._kernel_map(), self.kernel_size))

    @property
    def _stored_kernel(self) -> Any:
        return vars(self).get("kernel")

    def _flat_kernel(self) -> Any:
        return self._read_kernel() if self.lora_enabled else self._stored_kernel

    def _read_kernel(self) -> Any:
        kernel = read_uncast(self._stored_kernel)
        if not self.lora_enabled:
            return kernel
        update = self._kernel_layout.product_to_flat(read_uncast(self.lora_kernel_a), read_uncast(self.lora_kernel_b))
        return kernel + ops.cast(update * (self.lora_alpha / self.lora_rank), kernel.dtype)  # type: ignore[operator]

    def _assign_kernel(self, flat: Any) -> None:
        """The caller vouches that it belongs to this layer's blocks."""
        self._stored_kernel.assign(ops.convert_to_tensor(flat, self._stored_kernel.dtype))
        self._stored_kernel.assign(op_class().in_own_memory(read_uncast(self._stored_kernel)))
        if self.lora_enabled:
            self.lora_kernel_b.assign(ops.zeros_like(self.lora_kernel_b))

    def _saved_weights(self) -> list[keras.Variable]:
        """In the order of release 0.1.0, which is Keras's: also those that a subclass adds, but none of LoRA's."""
        factors = (self.lora_kernel_a, self.lora_kernel_b) if self.lora_enabled else ()
        own: dict[str, keras.Variable] = {}
        super().save_own_variables(own)
        return [weight for weight in own.values() if not any(weight is factor for factor in factors)]

    def _built_layout(self) -> KernelLayout:
        if self._stored_kernel is None:
            raise ValueError(f"layer {self.name!r} has no kernel yet: call it, or its build method, first")
        return self._kernel_layout


def read_uncast(weight: keras.Variable) -> Any:
    """In the dtype that it is stored in. The op finds prepared weights by their buffers, and a cast makes a new one."""
    with AutocastScope(None):
        return op_class().read(weight)
