"""The layers on JAX."""

import gc
import math
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.backend import get_backend

from ...core._epilogue import Epilogue
from ...jax._custom_call import glue
from ...jax._primitive import convolve, is_tf32_allowed
from ._common import LayerOp, finish


class Op(LayerOp):
    _has_fixed_traces = False

    def __call__(self, images: Any, kernel: Any, epilogue: Epilogue, size: Any, prepare: bool) -> Any:
        """One custom call, unless JAX asks for a derivative, which then comes from the stock ops."""
        pass_name, image_size = ("bprop", size) if self.is_transposed else ("fprop", ())
        bare = replace(epilogue, vectors={}, residual=None)  # a custom derivative must not close over tracers
        token = self.token(glue()) if self.follows_moves else b""
        self._has_fixed_traces |= not token and any(isinstance(own, jax.core.Tracer) for own in (images, kernel))
        run = partial(
            convolve, self.spec, pass_name, token=token, channel_map=self.kernel_map, allow_tf32=is_tf32_allowed()
        )

        def whole(images: Any, kernel: Any, vectors: Any, residual: Any) -> Any:
            epilogue = replace(bare, vectors=vectors, residual=residual)
            return run(images, kernel, image_size, epilogue, prepare, finish=finish)

        def apart(images: Any, kernel: Any, vectors: Any, residual: Any) -> Any:
            sums = run(images, kernel.astype(images.dtype), image_size, prepare=False)
            return finish(sums, replace(bare, vectors=vectors, residual=residual), self.channels_last)

        fused = jax.custom_jvp(whole)
        fused.defjvp(lambda primals, tangents: jax.jvp(apart, primals, tangents))
        return fused(images, kernel, dict(epilogue.vectors), epilogue.residual)

    @staticmethod
    def gradients(function: Any, arrays: Any) -> Any:
        return list(map(np.asarray, jax.grad(function)(list(map(jax.numpy.asarray, arrays)))))

    def forget_traces(self) -> None:
        if not self._has_fixed_traces:
            return
        jax.clear_caches()
        size = self.kernel_map.pair_count * math.prod(self.window.filter_size)
        if _compiled_for(size):
            gc.collect()
        if names := _compiled_for(size):
            raise ValueError(
                f"blocks cannot move while {names[0]}, which was compiled ahead of time, holds the old ones. Delete "
                "it, and compile it again after training"
            )
        self._has_fixed_traces = False

    @staticmethod
    def compiled(function: Any) -> Any:
        return jax.jit(function)


def _compiled_for(size: int) -> list[str]:
    """The live executables that convolve, and take a flat kernel of this size as an argument."""
    modules = (module for own in get_backend().live_executables() for module in own.hlo_modules())
    texts = ((module.name, module.to_string()) for module in modules)
    return [name for name, text in texts if "blocksparse_convolution" in text and f"[{size}]" in text.split("\n")[0]]
