import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from blocksparse import ChannelMap
from blocksparse.core import _c_api
from blocksparse.jax import conv

from .ends import OVERLAPPING

X, KERNELS = np.random.default_rng(0).normal(size=(4, 5, 4, 7)), np.random.default_rng(1).normal(size=(4, 13 * 6))


def convolve(x, kernel):
    return conv(x, kernel, OVERLAPPING, (3, 2), (2, 1), "same")


gradients = jax.grad(lambda x, kernel: jnp.sin(convolve(x, kernel)).sum(), (0, 1))


def assert_close(got, wanted):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4, rtol=1e-4, strict=True), got, wanted)


def test_derivatives_of_the_second_order():
    with jax.enable_x64():
        check_grads(jax.jit(convolve), (X, KERNELS[0]), order=2)


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)])
@pytest.mark.parametrize("function", [convolve, gradients])
def test_vmap(function, axes):
    stacks = X[:, None], KERNELS
    each = [
        function(*(own[0 if axis is None else index] for own, axis in zip(stacks, axes, strict=True)))
        for index in range(4)
    ]
    mapped = jax.jit(jax.vmap(function, axes))(
        *(own[0] if axis is None else own for own, axis in zip(stacks, axes, strict=True))
    )
    assert_close(mapped, jax.tree.map(lambda *parts: jnp.stack(parts), *each))


def test_compiled_code_never_serves_stale_weights():
    compiled = jax.jit(convolve)
    once = compiled(X, KERNELS[0])
    assert_close(compiled(X, 2 * KERNELS[0]), 2 * once)


@pytest.mark.parametrize(
    ("precision", "allow_tf32"), [("highest", False), ("float32", False), ("F32_F32_F32", False), ("high", True)]
)
def test_the_precision_is_read_while_tracing_and_holds_for_the_derivatives(precision, allow_tf32):
    def loss(x, kernel):
        with jax.default_matmul_precision(precision):
            return jnp.sin(convolve(x, kernel)).sum()

    with jax.default_matmul_precision("highest" if allow_tf32 else "default"):
        text = jax.jit(jax.grad(loss, (0, 1))).lower(X, KERNELS[0]).as_text()
    assert re.findall(r"allow_tf32 = (\w+)", text) == [str(allow_tf32).lower()] * 3


def test_any_operand_may_be_split_over_any_axis():
    command = [sys.executable, "-m", "tests.frontends.jax_meshes", _c_api.CORE_LIBRARY]
    settings = {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    subprocess.run(command, env=os.environ | settings, check=True)


@pytest.mark.parametrize(
    ("channel_map", "geometry"),
    [(OVERLAPPING, ((2, 1), "same")), (OVERLAPPING, (1, ((2, -1), (0, 1)), (1, 2))), (ChannelMap.depthwise(7, 2), ())],
)
def test_an_export_needs_none_of_our_kernels(channel_map, geometry):
    def loss(x, kernel):
        y = conv(x, kernel, channel_map, (3, 2), *geometry)
        return jnp.sin(y).sum(), y

    function = jax.jit(jax.grad(loss, (0, 1), has_aux=True))
    x, kernel = jnp.asarray(X), jnp.asarray(KERNELS.ravel()[: 6 * len(ChannelMap.of(channel_map).pair_channels()[0])])
    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 5, 4, 7"), x.dtype)
    wanted, exported = function(x, kernel), jax.export.export(function)(any_batch, kernel)
    assert "@blocksparse" not in exported.mlir_module() and "@blocksparse" in function.lower(x, kernel).as_text()
    assert_close(exported.call(x, kernel), wanted)
