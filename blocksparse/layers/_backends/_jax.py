"""The layers on JAX."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ...core._epilogue import Epilogue
from ...jax._primitive import convolve
from ._common import LayerOp, finish


class Op(LayerOp):
    def start(self, data_format: str) -> None:
        self._spec = self.spec_for_any_size(data_format)

    def __call__(self, images: Any, kernel: Any, epilogue: Epilogue, size: Any, prepare: bool) -> Any:
        """One custom call, unless JAX asks for a derivative, which then comes from the stock ops."""
        pass_name, image_size = ("bprop", size) if self.is_transposed else ("fprop", ())
        bare = replace(epilogue, vectors={}, residual=None)  # a custom derivative must not close over tracers

        def whole(images: Any, kernel: Any, vectors: Any, residual: Any) -> Any:
            return convolve(
                self._spec,
                pass_name,
                images,
                kernel,
                image_size,
                replace(bare, vectors=vectors, residual=residual),
                prepare,
            )

        def apart(images: Any, kernel: Any, vectors: Any, residual: Any) -> Any:
            sums = convolve(self._spec, pass_name, images, kernel.astype(images.dtype), image_size, prepare=False)
            return finish(sums, replace(bare, vectors=vectors, residual=residual), self.channels_last)

        fused = jax.custom_jvp(whole)
        fused.defjvp(lambda primals, tangents: jax.jvp(apart, primals, tangents))
        return fused(images, kernel, dict(epilogue.vectors), epilogue.residual)

    @staticmethod
    def gradients(function: Any, arrays: Any) -> Any:
        return list(map(np.asarray, jax.grad(function)(list(map(jax.numpy.asarray, arrays)))))

    @staticmethod
    def compiled(function: Any) -> Any:
        return jax.jit(function)
