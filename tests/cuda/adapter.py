"""Runs NumPy arrays through the C API's CUDA calls, so that the checks written for the CPU serve a GPU too."""

import ctypes

import numpy as np
import pytest

from blocksparse.core import CorePlan, DeviceArray, cuda_device
from blocksparse.core._c_api import CudaContext, Tensors, core, make_call
from tests.cases import DTYPES, check_pass

# Both factors of a product are rounded to 11 digits.
TF32_TERM_ERROR = (1 + 2**-11) ** 2 - 1


def on_kernels(*names):
    """Narrows the `kernel` fixture to some kernels."""
    return pytest.mark.parametrize("kernel", names, indirect=True)


class Memory:
    """Device memory that starts `skew` bytes into an allocation and ends with it."""

    def __init__(self, size, skew=0):
        self._owner = DeviceArray([skew + size], np.uint8)
        self.address, self.size = self._owner.__cuda_array_interface__["data"][0] + skew, size

    @classmethod
    def holding(cls, array, skew=0):
        memory = cls(array.nbytes, skew)
        memory.write(array)
        return memory

    def write(self, array, at=0):
        array = np.ascontiguousarray(array)
        core().bs_cuda_copy(CudaContext(), self.address + at, array.ctypes.data, array.nbytes)

    def read_into(self, array, at=0):
        core().bs_cuda_copy(CudaContext(), array.ctypes.data, self.address + at, array.nbytes)
        return array


class GpuPlan(CorePlan):
    """Results and scratch start as NaN. `skews` misaligns the source, the operand and the result by some elements."""

    def __init__(self, plan, allow_tf32=False, skews=(0, 0, 0)):
        super().__init__(plan)
        self.context, self.skews = CudaContext(allow_tf32=allow_tf32), skews

    def scratch_bytes(self, call):
        size = ctypes.c_size_t()
        core().bs_cuda_scratch_bytes(self.handle, call, self.context, size)
        return size.value

    def queue(self, call, source, operand, result, scratch, bias=None):
        addresses = (memory and memory.address for memory in (source, operand, bias, result, scratch))
        core().bs_cuda_run(self.handle, call, Tensors(*addresses, scratch.size), self.context)

    def run(self, pass_name, source, operand, *, bias=None, relu=False, channels_last=True, out=None):
        call = make_call(pass_name, source.dtype, channels_last, len(source), relu)
        *shapes, result_shape = self.shapes(pass_name, len(source), channels_last)
        assert [source.shape, operand.shape] == shapes
        out = np.full(result_shape, np.nan, source.dtype) if out is None else out
        tensors = [Memory.holding(a, n * a.itemsize) for a, n in zip((source, operand, out), self.skews, strict=True)]
        # Skewed by one, scratch has no bytes to spare once the core has aligned it.
        scratch = Memory.holding(np.full(self.scratch_bytes(call), 0xFF, np.uint8), skew=1)
        self.queue(call, *tensors, scratch, None if bias is None else Memory.holding(bias))
        return tensors[2].read_into(out)

    def choice(self, pass_name, dtype, batch, channels_last=True):
        options = {"channels_last": channels_last, "allow_tf32": self.context.allow_tf32, "device": cuda_device()}
        return self.explain_cuda(pass_name, batch=batch, dtype=dtype, **options)

    def check(self, pass_name, rng, dtype="float16", batch=2, channels_last=True, fused=True):
        """`check_pass`, with the bound of tf32 only where the kernel has it."""
        is_tf32 = dtype == "float32" and self.choice(pass_name, dtype, batch, channels_last).kernel != "fma"
        return check_pass(
            self, pass_name, rng, dtype, batch, channels_last, fused, term_error=is_tf32 * TF32_TERM_ERROR
        )

    def run_random(self, pass_name, dtype="float16", batch=2, channels_last=True):
        """The bytes of the result, for the same data each time."""
        rng, shapes = np.random.default_rng(0), self.shapes(pass_name, batch, channels_last)[:2]
        arrays = (rng.standard_normal(shape).astype(DTYPES[dtype]) for shape in shapes)
        return self.run(pass_name, *arrays, channels_last=channels_last).tobytes()
