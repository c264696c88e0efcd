"""Convolves on meshes of four devices, and compares with one device. Arguments: the core, and "all" for every way."""

import contextlib
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from jax.sharding import AxisType

from blocksparse import ChannelMap
from blocksparse.core import _c_api
from blocksparse.jax import conv

_c_api.CORE_LIBRARY = Path(sys.argv[1])
MAP = ChannelMap.of([([0, 2], [1, 3]), ([1, 2, 3], [0, 2])])
X, K = (np.random.default_rng(0).normal(size=shape).astype("float32") for shape in [(4, 4, 6, 4), (4, 20)])
EXPLICIT, AUTO = AxisType.Explicit, AxisType.Auto


def ours(x, kernel):
    return conv(x, kernel, MAP, 2)


def stock(x, kernel):
    dense = jnp.zeros((4, 4, 2)).at[MAP.pair_channels()].add(kernel.reshape(-1, 2))
    return jax.lax.conv_general_dilated(x, dense, (1,), "VALID", dimension_numbers=("NWC", "IOW", "NWC"))


def gradients(function):
    return jax.grad(lambda x, kernel: jnp.sin(function(x, kernel)).sum(), (0, 1))


def second(function):
    return jax.grad(lambda *both: sum(jnp.sin(own).sum() for own in gradients(function)(*both)), (0, 1))


def tangent(function):
    return lambda *both: jax.jvp(gradients(function), both, both)


def mapped(axes, inner=lambda function: function):
    return lambda function: gradients(lambda *both: jax.tree.leaves(jax.vmap(inner(function), axes)(*both))[-1])


def by_hand(function):
    """Over the first axis of the mesh alone."""
    if function is stock:
        return gradients(stock)

    def on_shards(x, kernel):
        return function(x, jax.lax.all_gather(kernel, "a", tiled=True))

    return gradients(jax.shard_map(on_shards, in_specs=P("a"), out_specs=P("a"), axis_names={"a"}))


# A transformation, the inputs, and how they are split.
CASES = [
    (gradients, X[0], K[0], P(), P("a")),
    (gradients, X[0], K[0], P("a"), P("a")),
    (gradients, X[0], K[0], P(("a", "b")), None),
    (gradients, X[0], K[0], None, P(("a", "b"))),
    (gradients, X[0], K[0], P(None, "a", "b"), P("b")),
    (second, X[0], K[0], P("a", None, "b"), P("b")),
    (tangent, X[0], K[0], P("b", "a"), P("a")),
    (mapped((0, None)), X, K[0], P("a", "b"), P("b")),
    (mapped((1, None)), X, K[0], P("a"), P("a")),
    (mapped((None, 0)), X[0], K, P("b"), P("a", "b")),
    (mapped((0, 0)), X, K, P("a", "b"), P("a")),
    (mapped((0, None), gradients), X, K[0], P("a"), P("b")),
    (by_hand, X[0], K[0], P("a"), P("a")),
    (gradients, X[0], K[0], None, None),
    (by_hand, X[0], K[0], P("a", None, "b"), P("a")),
]
# The mesh's axes, whether the function is compiled, and whether the mesh is the current one.
KINDS = [(EXPLICIT, EXPLICIT), (EXPLICIT, AUTO), (AUTO, AUTO)]
WAYS = [(kinds, *way) for kinds in KINDS for way in [(True, True), (True, False), (False, True)]]

for number, (transform, *arrays, x_spec, kernel_spec) in enumerate(CASES):
    wanted = jax.jit(transform(stock))(*arrays)
    for kinds, compiles, is_current in WAYS if sys.argv[2:] else [WAYS[(0, 1, 3, 0, 6)[number % 5]]]:
        mesh = jax.make_mesh((2, 2), ("a", "b"), kinds)
        given = [
            own if spec is None else jax.device_put(own, jax.NamedSharding(mesh, spec))
            for own, spec in zip(arrays, (x_spec, kernel_spec), strict=True)
        ]
        try:
            with jax.set_mesh(mesh) if is_current or transform is by_hand else contextlib.nullcontext():
                got = (jax.jit if compiles else lambda function: function)(transform(ours))(*given)
            for own, right in zip(*map(jax.tree.leaves, (got, wanted)), strict=True):
                np.testing.assert_allclose(own, right, atol=1e-4 * np.abs(right).max(), strict=True)
        except Exception as problem:
            problem.add_note(f"in case {number}, with {kinds}, {compiles=} and {is_current=}")
            raise

for kinds in KINDS[::2]:  # a split batch stays split
    mesh = jax.make_mesh((2, 2), ("a", "b"), kinds)
    x = jax.device_put(X[0], jax.NamedSharding(mesh, P("a")))
    assert "all-gather" not in jax.jit(gradients(ours)).lower(x, K[0]).compile().as_text()

on_shards = jax.shard_map(gradients(ours), mesh=mesh, in_specs=(P("a"), P()), out_specs=(P("a"), P()))
for own, right in zip(jax.jit(on_shards)(x, K[0]), jax.jit(gradients(stock))(X[0], K[0]), strict=True):
    np.testing.assert_allclose(own, right, atol=1e-4 * np.abs(right).max(), strict=True)
