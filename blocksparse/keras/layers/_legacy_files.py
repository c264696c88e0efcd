"""Finds the blocks of a kernel that comes from a file in Keras's legacy `.h5` format.

Keras reads such a file without a word to the layers, and assigns bare arrays. But the file is open meanwhile, and it
holds the model's configuration, which has the maps.
"""

import hashlib
import json
from collections import defaultdict
from functools import lru_cache
from typing import Any

import h5py  # type: ignore[import-untyped]
import numpy as np

from ...lut import ChannelMap
from ._kernel_layout import Blocks


def blocks_of(kernel: Any) -> set[Blocks]:
    """Those of each layer that has exactly these weights in an open file."""
    files = (h5py.File(own) for own in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE))
    legacy = (file for file in files if "model_config" in file.attrs and "model_weights" in file)
    return {blocks for file in legacy for blocks in _kernels_in(file, file.id.fileno).get(_digest(kernel), ())}


@lru_cache(1)
def _index_of(opening: Any) -> dict[bytes, set[Blocks]]:
    """Filled once for each opening of a file. A cache that held the file itself would keep it open."""
    return {}


def _kernels_in(file: Any, opening: Any) -> dict[bytes, set[Blocks]]:
    if index := _index_of(opening):
        return index
    layers: dict[str, set[Blocks]] = defaultdict(set)

    def note_layer(config: dict[str, Any]) -> dict[str, Any]:
        if {"name", "channel_map", "kernel_size"} <= config.keys():
            own, is_transposed = ChannelMap.from_config(config["channel_map"]), "output_padding" in config
            layers[config["name"]].add(Blocks.of(own.transposed() if is_transposed else own, config["kernel_size"]))
        return config

    def note_kernel(path: str, weight: Any) -> None:
        *_, layer, name = f"/{path}".split("/")
        if name == "kernel" and layer in layers and isinstance(weight, h5py.Dataset):
            index.setdefault(_digest(weight), set()).update(layers[layer])

    json.loads(file.attrs["model_config"], object_hook=note_layer)
    file["model_weights"].visititems(note_kernel)
    return index


def _digest(weight: Any) -> bytes:
    return hashlib.sha256(np.asarray(weight).tobytes()).digest()
