"""The layers on JAX."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from ...core._epilogue import Epilogue
from ...jax._custom_call import glue
from ...jax._primitive import convolve, is_tf32_allowed
from ._common import LayerOp, finish


class Op(LayerOp):
    def start(self, data_format: str) -> None:
        self.spec = self.spec_for_any_size(data_format)

    def __call__(self, images: Any, kernel: Any, epilogue: Epilogue, size: Any, prepare: bool) -> Any:
        """One custom call, unless JAX asks for a derivative, which then comes from the stock ops."""
        pass_name, image_size = ("bprop", size) if self.is_transposed else ("fprop", ())
        bare = replace(epilogue, vectors={}, residual=None)  # a custom derivative must not close over tracers
        token = self.token(glue()) if self.follows_moves else b""
        run = partial(convolve, self.spec, pass_name, token=token, allow_tf32=is_tf32_allowed())

        def whole(images: Any, kernel: Any, vectors: Any, residual: Any) -> Any:
            return run(images, kernel, image_size, replace(bare, vectors=vectors, residual=residual), prepare)

        def apart(images: Any, kernel: Any, vectors: Any, residual: Any) -> Any:
            sums = run(images, kernel.astype(images.dtype), image_size, prepare=False)
            return finish(sums, replace(bare, vectors=vectors, residual=residual), self.channels_last)

        fused = jax.custom_jvp(whole)
        fused.defjvp(lambda primals, tangents: jax.jvp(apart, primals, tangents))
        return fused(images, kernel, dict(epilogue.vectors), epilogue.residual)

    @staticmethod
    def gradients(function: Any, arrays: Any) -> Any:
        return list(map(np.asarray, jax.grad(function)(list(map(jax.numpy.asarray, arrays)))))

    @staticmethod
    def forget_traces() -> None:
        jax.clear_caches()  # a new `jit` of a model's step shares its traces with any old one that is still held

    @staticmethod
    def compiled(function: Any) -> Any:
        return jax.jit(function)
