"""A pass as the XLA custom call of src/xla/handlers.h, which runs on each device's own part of the batch."""

import ctypes
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning

from ..core import _c_api, cuda_architectures
from ..core._algorithms import ALGORITHMS
from ..core._cudnn_options import PREFERENCES
from ..core._epilogue import ACTIVATION_NAMES
from ..core._remedies import rebuild_command
from ..core._spec import Spec
from ..lut import ChannelMap

_TARGET = "blocksparse_convolution"


@dataclass(frozen=True)
class Pass:
    """All of a call but its tensors, whose names are those of a call's fields."""

    spec: Spec
    name: str
    image_size: tuple[int, ...]
    tensor_names: tuple[str, ...]
    activation: str
    negative_slope: float
    epsilon: float
    prepare: bool
    allow_tf32: bool
    token: bytes  # of a `Slot` that stands for the channel tables, or empty
    # An export needs these two: the map of the spec, and the epilogue as stock operations.
    channel_map: ChannelMap
    finish: Callable[..., Any] | None

    def has_batch(self, tensor_name: str) -> bool:
        return tensor_name in ("source", "residual") or (tensor_name == "operand" and self.name == "updat")


def custom_call(own: Pass, result_shape: tuple[int, ...], *tensors: Any) -> Any:
    """Left to itself, XLA would gather the whole batch on every device."""
    on_one_device = partial(_call, own, result_shape)
    glue()
    if jax.device_count() == 1 or jax.sharding.get_abstract_mesh().manual_axes:
        return on_one_device(*tensors)

    def partition(mesh: Any, types: Any, _: Any) -> tuple[Any, ...]:
        if mesh.empty:  # JAX names none if no argument of the program is split. Each device then does all of the pass
            mesh, batch_axes = jax.sharding.Mesh(np.array(list(types[0].sharding.device_set)), ("devices",)), None
        else:
            batch_axes = next(iter(types[0].sharding.spec), None)
        split, whole = (jax.NamedSharding(mesh, spec) for spec in (jax.P(batch_axes), jax.P()))

        def on_a_shard(*shards: Any) -> Any:
            result = on_one_device(*shards)
            return jax.lax.psum(result, batch_axes) if own.name == "updat" and batch_axes else result

        shardings = tuple(split if own.has_batch(name) else whole for name in own.tensor_names)
        return mesh, on_a_shard, whole if own.name == "updat" else split, shardings

    # Shardy's rule names each axis. Only the batch is shared between tensors, and only it may be split.
    ranks = [*(tensor.ndim for tensor in tensors), len(result_shape)]
    batched = [*map(own.has_batch, own.tensor_names), own.name != "updat"]
    axes = [
        [f"t{index}a{axis}" if axis or not batched[index] else "n" for axis in range(rank)]
        for index, rank in enumerate(ranks)
    ]
    partitioned: Any = custom_partitioning(lambda *arrays: on_one_device(*arrays))
    partitioned.def_partition(
        partition,
        sharding_rule=f"{', '.join(map(' '.join, axes[:-1]))} -> {' '.join(axes[-1])}",
        need_replication_factors=tuple(name for names in axes for name in names if name != "n"),
        reduction_factors=("n",) if own.name == "updat" else (),
    )
    return partitioned(*tensors)


def _call(own: Pass, result_shape: tuple[int, ...], *tensors: Any) -> Any:
    spec, source = own.spec, tensors[0]
    shape = result_shape if own.name == "updat" else (source.shape[0], *result_shape[1:])
    codes = {
        "pass": _c_api.PASSES.index(own.name),
        "axes": spec.channels_last,
        "activation": ACTIVATION_NAMES.index(own.activation),
        "algorithm": ALGORITHMS.index(spec.algorithm),
        "cudnn_prefer": PREFERENCES.index(spec.cudnn_prefer),
        "vectors": sum(1 << place for place, name in enumerate(_c_api.VECTORS) if name in own.tensor_names),
    }
    attributes = {
        **{name: getattr(spec, name) for name in ("channel_tables", "image_tables", "route_tables")},
        **({"channel_tables": own.token, "route_tables": b""} if own.token else {}),
        **{name: np.array(getattr(spec, name), np.int64) for name in ("filter_size", "strides", "dilations")},
        **{name: np.int32(code) for name, code in codes.items()},
        "padding": np.array(spec.explicit_paddings, np.int64),
        "epsilon": np.float64(own.epsilon),
        "slope": np.float64(own.negative_slope),
        "workspace_byte_limit": np.int64(spec.workspace_byte_limit),
        "allow_tf32": own.allow_tf32,
        "deterministic": _wants_determinism(),
        "prepare": own.prepare,
    }
    return jax.ffi.ffi_call(_TARGET, _like(source, shape))(*tensors, **attributes)


def _like(source: Any, shape: tuple[int, ...]) -> Any:
    own = jax.typeof(source)
    return own.update(shape=shape, sharding=own.sharding.update(spec=jax.P(*[None] * len(shape))))


def _wants_determinism() -> bool:
    flag = r"--xla_gpu_(deterministic_ops|exclude_nondeterministic_ops)(=true)?(\s|$)"
    return bool(re.search(flag, os.environ.get("XLA_FLAGS", "")))


@cache
def glue() -> ctypes.CDLL:
    """The library of the handlers, which are then registered."""
    jax.devices()  # starts the back ends. Before that JAX queues handlers ahead of their types, and then fails
    _c_api.core()  # the handlers share this copy of the core
    if not (path := _c_api.CORE_LIBRARY.with_name("libblocksparse_jax.so")).exists():
        raise ImportError(f"blocksparse was built without jaxlib installed. Rebuild it:\n  {rebuild_command()}")
    library = ctypes.CDLL(str(path))
    for platform in ["cpu", *["CUDA"] * bool(cuda_architectures())]:
        addresses = (ctypes.c_void_p * 4)()
        library.bs_xla_handlers(platform == "CUDA", addresses)
        type_id, type_info, instantiate, execute = map(jax.ffi.pycapsule, addresses)
        jax.ffi.register_ffi_type(f"{_TARGET}_{platform}", {"type_id": type_id, "type_info": type_info}, platform)
        jax.ffi.register_ffi_target(_TARGET, {"instantiate": instantiate, "execute": execute}, platform)
    return library
