"""A pass as one JAX primitive. It is linear in both its tensors, so each derivative is a pass again."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax._src.dispatch import prim_requires_devices_during_lowering
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ..core._c_api import VECTORS
from ..core._convolution import CoreConvolution, TensorType
from ..core._derivatives import gradient_pass
from ..core._epilogue import Epilogue
from ..core._spec import Spec
from ..lut import ChannelMap
from ._custom_call import Pass, custom_call
from ._stock import in_stock_operations

_pass_p = Primitive("blocksparse_convolution")
_core_convolution = lru_cache(32)(CoreConvolution)
_NO_FINER_THAN_TF32 = (None, "default", "high", "bfloat16", "tensorfloat32", "TF32_TF32_F32", "BF16_BF16_F32")


def is_tf32_allowed() -> bool:
    """Ask while the user's code is traced, as JAX does: a `with` block has ended by the time of a derivative."""
    return jax.config.jax_default_matmul_precision in _NO_FINER_THAN_TF32


def convolve(
    spec: Spec,
    pass_name: str,
    source: Any,
    operand: Any,
    image_size: Sequence[int] = (),
    epilogue: Epilogue | None = None,
    prepare: bool = True,
    token: bytes = b"",
    *,
    channel_map: ChannelMap,
    allow_tf32: bool,
    finish: Callable[..., Any] | None = None,
) -> jax.Array:
    """`image_size` is that of the result of bprop. An epilogue needs `finish`, and a derivative from the caller."""
    epilogue = epilogue or Epilogue()
    vectors = {name: epilogue.vectors[name] for name in VECTORS if name in epilogue.vectors}
    tensors = (
        {"source": source, "operand": operand} | dict(zip(["residual"], epilogue.residuals, strict=False)) | vectors
    )
    numbers = epilogue.activation, float(epilogue.negative_slope), float(epilogue.epsilon)
    own = Pass(
        spec, pass_name, tuple(image_size), tuple(tensors), *numbers, prepare, allow_tf32, token, channel_map, finish
    )
    return _bind(own, *tensors.values())


def _bind(own: Pass, *tensors: Any) -> jax.Array:
    # Explicit mesh axes may split only the batch. JAX transposes a reshard, so a gradient is split as its tensor was.
    is_batched = list(map(own.has_batch, own.tensor_names))
    splits = (_split_of(tensor, 0) for tensor, has_batch in zip(tensors, is_batched, strict=True) if has_batch)
    batch, mesh = next(filter(None, splits), None), _mesh_of(tensors)
    tensors = tuple(_resharded(t, mesh, batch if has else None) for t, has in zip(tensors, is_batched, strict=True))
    # In a shard_map, weights that all devices share must be marked as each one's own, so that their gradients add up.
    varying = [jax.typeof(tensor).manual_axis_type.varying for tensor in tensors]
    missing = [tuple(frozenset().union(*varying) - axes) for axes in varying]
    marked = (jax.lax.pcast(t, axes, to="varying") if axes else t for t, axes in zip(tensors, missing, strict=True))
    result: jax.Array = _pass_p.bind(*marked, own=own)
    return result


def _mesh_of(tensors: Sequence[Any]) -> Any:
    """None unless it has explicit axes, whose splits are part of a tensor's type."""
    meshes = (jax.typeof(tensor).sharding.mesh for tensor in tensors)
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def _split_of(tensor: Any, axis: int) -> Any:
    spec = jax.typeof(tensor).sharding.spec.partitions
    return spec[axis] if axis < len(spec) else None


def _resharded(tensor: Any, mesh: Any, *splits: Any) -> Any:
    """Its first axes are split so, and its others are whole."""
    if mesh is None:
        return tensor
    wanted = jax.P(*splits, *[None] * (jnp.ndim(tensor) - len(splits)))
    return tensor if jax.typeof(tensor).sharding.spec == wanted else _reshard(tensor, jax.NamedSharding(mesh, wanted))


_reshard = jax.jit(jax.sharding.reshard, static_argnums=1)  # outside of jit it would need the mesh's devices


def _result_type(*tensors: Any, own: Pass) -> Any:
    types = {name: TensorType(t.dtype.name, t.shape) for name, t in zip(own.tensor_names, tensors, strict=True)}
    _, shape = _core_convolution(own.spec).describe(own.name, types, own.image_size)
    sharding = next((own.sharding for own in tensors if not own.sharding.mesh.empty), tensors[0].sharding)
    batch = () if own.name == "updat" else tensors[0].sharding.spec[:1]
    spec = jax.P(*batch, *[None] * (len(shape) - len(batch)))
    return tensors[0].update(shape=shape, weak_type=False, sharding=sharding.update(spec=spec))


@partial(jax.jit, static_argnames="own")
def _run_eagerly(*tensors: Any, own: Pass) -> Any:
    return _pass_p.bind(*tensors, own=own)


def _evaluate(*tensors: Any, own: Pass) -> Any:
    with jax.disable_jit(False):
        return _run_eagerly(*tensors, own=own)


def _lower(context: Any, *values: Any, own: Pass) -> Any:
    is_exported = context.module_context.lowering_parameters.for_export
    call = partial(in_stock_operations if is_exported else custom_call, own, context.avals_out[0].shape)
    return mlir.lower_fun(call, multiple_results=False)(context, *values)


def _push_forward(primals: Sequence[Any], tangents: Sequence[Any], own: Pass) -> tuple[Any, Any]:
    assert len(primals) == 2 and own.activation == "linear", "an epilogue brings its own derivative"
    own = replace(own, prepare=False)  # weights that are trained will not come again
    (source, operand), (of_source, of_operand) = primals, tangents
    pairs = (of_source, operand), (source, of_operand)
    first, *second = (_bind(own, *pair) for pair in pairs if not any(isinstance(part, ad.Zero) for part in pair))
    return _bind(own, *primals), sum(second, first)


def _transpose(cotangent: Any, source: Any, operand: Any, own: Pass) -> list[Any]:
    is_of_source = ad.is_undefined_primal(source)
    name, first, second = gradient_pass(
        own.name, int(not is_of_source), source, operand, ad.instantiate_zeros(cotangent)
    )
    image_size = (
        source.aval.shape[slice(1, -1) if own.spec.channels_last else slice(2, None)] if name == "bprop" else ()
    )
    gradient = _bind(replace(own, name=name, image_size=image_size, prepare=False), first, second)
    return [gradient, None] if is_of_source else [None, gradient]


def _map(tensors: Sequence[Any], axes: Sequence[int | None], own: Pass) -> tuple[Any, int]:
    """The mapped axis of images folds into the batch. Mapped weights, and the filter gradient, need a loop."""
    mapped = {
        index: jnp.moveaxis(t, axis, 0)
        for index, (t, axis) in enumerate(zip(tensors, axes, strict=True))
        if axis is not None
    }
    images = {own.tensor_names.index(name) for name in ("source", "residual") if name in own.tensor_names}
    mesh, outer = _mesh_of(tensors), _split_of(next(iter(mapped.values())), 0)
    inner = {index: _split_of(tensor, 1) for index, tensor in mapped.items()}
    if own.name == "updat" or mapped.keys() != images:

        def one(slices: dict[int, Any]) -> jax.Array:
            return _bind(replace(own, prepare=False), *(dict(enumerate(tensors)) | slices).values())

        whole = {index: _resharded(tensor, mesh, None, inner[index]) for index, tensor in mapped.items()}
        result = jax.lax.map(one, whole)
        return _resharded(result, mesh, outer, _split_of(result, 1)), 0
    # Only the outer of the two axes can be split while they are folded.
    folded = {index: jax.lax.collapse(_resharded(tensor, mesh, outer), 0, 2) for index, tensor in mapped.items()}
    result = _bind(own, *(dict(enumerate(tensors)) | folded).values())
    sharding = mesh and jax.NamedSharding(mesh, jax.P(outer))
    result = jax.lax.reshape(result, (*mapped[0].shape[:2], *result.shape[1:]), out_sharding=sharding)
    return _resharded(result, mesh, outer, inner[0]), 0


_pass_p.def_impl(_evaluate)
_pass_p.def_abstract_eval(_result_type)
mlir.register_lowering(_pass_p, _lower)
prim_requires_devices_during_lowering.add(_pass_p)  # as custom_partitioning does; JAX has no public way
ad.primitive_jvps[_pass_p] = _push_forward
ad.primitive_transposes[_pass_p] = _transpose
batching.primitive_batchers[_pass_p] = _map
