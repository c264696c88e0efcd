"""Ties saved weights to their channel map. A flat kernel of the right length fits any map, rightly or not."""

import hashlib
import json
from typing import Any

import numpy as np

from ...lut import ChannelMap
from ._kernel_layout import Blocks

KEY = "channel_map_fingerprint"  # beside the weights, in a weight file or a checkpoint
MAP_KEY = "moved_channel_map"  # in a weight file, if the blocks may move during training
_VERSION = 1


def fingerprint(blocks: Blocks) -> bytes:
    """A version, and a hash of all that gives each weight its place. Release 0.1.0 saved none."""
    kernel_map, sizes = blocks
    digest = hashlib.sha256()
    for numbers in (sizes, *kernel_map._inputs, *kernel_map._outputs):
        digest.update(np.append(np.size(numbers), numbers).astype("<i4").tobytes())
    return f"{_VERSION}:{digest.hexdigest()}".encode()


def check(saved: bytes, own: bytes, layer_name: str) -> None:
    if not saved.startswith(f"{_VERSION}:".encode()):
        raise ValueError(f"the weights of layer {layer_name!r} are damaged, or of a later release; upgrade blocksparse")
    if saved != own:
        raise ValueError(_mismatch(layer_name))


def write_map(kernel_map: ChannelMap) -> Any:
    return np.frombuffer(json.dumps(kernel_map.to_config()).encode(), np.uint8)


def read_map(saved: Any, layer_name: str) -> ChannelMap:
    try:
        return ChannelMap.from_config(json.loads(np.asarray(saved).tobytes()))
    except ValueError as problem:
        raise ValueError(f"the saved blocks of layer {layer_name!r} are damaged: {problem}") from problem


def as_tensor(own: bytes) -> Any:
    """For TensorFlow's checkpoints, which may be saved and restored by a graph."""
    import tensorflow as tf

    with tf.device("CPU:0"):
        return tf.constant(own)


def check_tensor(saved: Any, own: bytes, layer_name: str) -> Any:
    import tensorflow as tf

    with tf.device("CPU:0"):
        return tf.debugging.Assert(tf.equal(saved, own), [_mismatch(layer_name)])


def _mismatch(layer_name: str) -> str:
    return (
        f"the saved weights of layer {layer_name!r} belong to another channel map or kernel size. Load them into a "
        "model with the same blocks: sparsify and PruneAndRegrow choose them by the weights, and a .keras "
        "file holds both"
    )
