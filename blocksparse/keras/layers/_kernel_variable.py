"""A flat kernel's variable, and the arrays that it hands out. Both know which blocks the weights belong to.

A stock model's `get_weights` and `set_weights` ask nothing of its layers: they call each variable's `numpy` and
`assign`. So it is the variable that labels an array, and checks the label of one that it is given. A copy that has
lost its label is known by its values, within the process.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import keras
import numpy as np

from ...lut import ChannelMap
from . import _legacy_files
from ._kernel_layout import Blocks, KernelLayout

_VERSION = 1  # of a pickled array


class KernelArray(np.ndarray):
    """Copies, pickles and arithmetic keep the label. `np.asarray` drops it, and so does a change of the last axis."""

    blocks: frozenset[Blocks]  # several, if kernels of different maps were mixed

    def __array_finalize__(self, source: Any) -> None:
        self.blocks = _labels_for(self, [source])

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        result = _labelled_call(getattr(ufunc, method), args, kwargs)
        (target, *others) = kwargs.get("out") or [None]
        if isinstance(target, KernelArray) and not others:
            target.blocks = getattr(result, "blocks", frozenset())
            return target
        return result if target is None or others else target

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _labelled_call(lambda *a, **k: np.empty(0).__array_function__(function, (), a, k), args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return unpickle, (_VERSION, np.asarray(self), list(map(tuple, self.blocks)))

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def unpickle(version: int, values: Any, blocks: list[Any]) -> KernelArray:
    if version != _VERSION:
        raise ValueError("a pickled kernel is damaged, or of a later release; upgrade blocksparse")
    return _labelled(values, frozenset(Blocks(*own) for own in blocks))


def _labelled(values: Any, blocks: frozenset[Blocks]) -> KernelArray:
    array: KernelArray = np.asarray(values).view(KernelArray)
    array.blocks = blocks
    return array


def _labels_for(result: Any, sources: list[Any]) -> frozenset[Blocks]:
    alike = (own for own in sources if isinstance(own, KernelArray) and own.shape[-1:] == result.shape[-1:])
    return frozenset().union(*(own.blocks for own in alike))


def _labelled_call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    sources = []

    def plain(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(plain, value))
        sources.append(value)
        return np.asarray(value) if isinstance(value, KernelArray) else value

    result = function(*plain(args), **{name: plain(value) for name, value in kwargs.items()})
    blocks = _labels_for(result, sources) if type(result) is np.ndarray else None
    return _labelled(result, blocks) if blocks else result


@lru_cache(2**14)
def _owners_by_hash(values: int) -> set[int | None]:
    return set()


def _owners_of(kernel: Any) -> set[int | None]:
    """The hashes of the blocks that have lately had exactly these weights. None stands for any blocks."""
    return _owners_by_hash(hash(kernel.tobytes()))


class KernelVariable(keras.Variable):
    kernel_layout: KernelLayout
    # Set where the blocks may move. It gives the layer another map of the same size, whose weights are about to come.
    move_blocks: Callable[[ChannelMap, bool], None] | None = None

    def numpy(self) -> KernelArray:
        values, blocks = super().numpy(), self.kernel_layout.blocks
        _owners_of(values).add(hash(blocks) if (values != values[0]).any() else None)
        return _labelled(values, frozenset([blocks]))

    def assign(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | KernelVariable) and tuple(value.shape) == tuple(self.shape):
            self._check(value)
        return super().assign(np.asarray(value) if isinstance(value, KernelArray) else value)

    def take_blocks(self, blocks: Blocks, moves_optimizer_state: bool) -> bool:
        """Returns whether it could."""
        if self.move_blocks is None or blocks.sizes != self.kernel_layout.blocks.sizes:
            return False
        self.move_blocks(blocks.channel_map, moves_optimizer_state)
        return True

    def _check(self, value: Any) -> None:
        own = self.kernel_layout.blocks
        if isinstance(value, KernelVariable):
            theirs = {value.kernel_layout.blocks}
        elif isinstance(value, KernelArray):
            theirs = set(value.blocks)
        elif own in (theirs := _legacy_files.blocks_of(value)):
            return
        elif not theirs:
            if not (owners := _owners_of(value)):
                owners.add(None)  # the user's own, who may give them to other layers too
            if owners.isdisjoint((None, hash(own))):
                raise self._mismatch()
        if len(theirs) > 1:
            raise ValueError(
                f"the weights given to {self.path!r} mix kernels of different channel maps. Combine the layers' "
                "dense_kernel() instead, and give that to set_dense_kernel"
            )
        if theirs - {own} and not self.take_blocks(theirs.pop(), moves_optimizer_state=True):
            raise self._mismatch()

    def _mismatch(self) -> ValueError:
        return ValueError(
            f"the weights given to {self.path!r} belong to another channel map or kernel size: sparsify and "
            "PruneAndRegrow choose blocks by the weights. Give them to a keras.models.clone_model of their own model, "
            "or open its file with load_model. To use them on these blocks anyway, pass a tensor in place of the array"
        )
