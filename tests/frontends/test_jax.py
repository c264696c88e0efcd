import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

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


def check_sharding():
    wanted = gradients(X, KERNELS[0])
    mesh = jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Auto,))
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("batch")))
    compiled = jax.jit(gradients).lower(x, KERNELS[0]).compile()
    assert "all-gather" not in compiled.as_text()
    assert_close(compiled(x, KERNELS[0]), wanted)
    by_hand = jax.shard_map(
        gradients, mesh=mesh, in_specs=(jax.P("batch"), jax.P()), out_specs=(jax.P("batch"), jax.P())
    )
    assert_close(jax.jit(by_hand)(x, KERNELS[0]), wanted)


def test_a_sharded_batch():
    script = (
        "import pathlib, sys; from blocksparse import core; core._c_api.CORE_LIBRARY = pathlib.Path(sys.argv[1]); "
        f"import {__name__} as own; own.check_sharding()"
    )
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", script, _c_api.CORE_LIBRARY], env=environment, check=True)
