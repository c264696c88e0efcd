"""Runs NumPy arrays through the C API's CUDA calls, so that the checks written for the CPU serve a GPU too."""

import numpy as np
import pytest

from blocksparse.core import CorePlan, DeviceArray, cuda_device
from blocksparse.core._c_api import ACTIVATIONS, CUDA, CudaContext, core, scratch_bytes
from tests.cases import DTYPES, check_pass

# Both factors of a product are rounded to 11 digits.
TF32_TERM_ERROR = (1 + 2**-11) ** 2 - 1


def overlap_error(plan, pass_name, dtype):
    """The persistent kernel adds the weights of blocks that overlap, and rounds their sum."""
    pairs = set(zip(*plan.channel_map.pair_channels(), strict=True))
    is_rounded = pass_name != "updat" and len(pairs) < plan.channel_map.pair_count
    return is_rounded * {"float16": 2**-11, "bfloat16": 2**-8}[dtype]


def on_kernels(*names):
    """Narrows the `kernel` fixture to some kernels."""
    return pytest.mark.parametrize("kernel", names, indirect=True)


class OnDevice(CorePlan):
    """Moves NumPy arrays to the GPU and back, through the public interface."""

    def run(self, pass_name, source, operand, *, out, **options):
        def moved(value):
            return DeviceArray.from_numpy(value) if isinstance(value, np.ndarray) else value

        options = {name: moved(value) for name, value in options.items()}
        out[...] = super().run(pass_name, moved(source), moved(operand), out=moved(out), **options).numpy()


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
    """Results and scratch start as NaN.

    `skews` misaligns the source, the operand and the result by some elements, and `epilogue_skew` the other tensors.
    """

    def __init__(self, plan, allow_tf32=False, skews=(0, 0, 0), epilogue_skew=0):
        super().__init__(plan)
        self.context, self.skews, self.epilogue_skew = CudaContext(allow_tf32=allow_tf32), skews, epilogue_skew

    def call(self, pass_name, dtype, channels_last, batch):
        """A call on the GPU. `queue` gives its tensors their addresses."""
        call = self._describe(pass_name, dtype, channels_last, batch)
        call.backend = CUDA
        return call

    def scratch_bytes(self, call):
        call.cuda = self.context
        return scratch_bytes(self.handle, call)

    def queue(self, call, source, operand, result, scratch):
        call.source.data, call.operand.data, call.result.data = source.address, operand.address, result.address
        call.cuda, call.scratch, call.scratch_bytes = self.context, scratch.address if scratch.size else 0, scratch.size
        core().bs_run(self.handle, call)

    def run(self, pass_name, source, operand, *, channels_last=True, out=None, prepared=None, **epilogue):
        """`epilogue` takes the keywords of `CorePlan.run`, and also a batch norm's vectors and `epsilon`."""
        call = self.call(pass_name, source.dtype, channels_last, len(source))
        call.set_tensor("operand", operand.dtype, operand.shape)
        call.activation = ACTIVATIONS.index(epilogue.pop("activation", None))
        call.slope, call.epsilon = epilogue.pop("negative_slope", 0.2), epilogue.pop("epsilon", 0)
        call.prepared = prepared and prepared.handle
        parts = {
            name: Memory.holding(a, self.epilogue_skew * a.itemsize) for name, a in epilogue.items() if a is not None
        }
        for name, memory in parts.items():
            call.set_tensor(name, epilogue[name].dtype, epilogue[name].shape, memory.address)
        *shapes, result_shape = self.shapes(pass_name, len(source), channels_last)
        assert [source.shape, operand.shape] == shapes
        out = np.full(result_shape, np.nan, source.dtype) if out is None else out
        tensors = [Memory.holding(a, n * a.itemsize) for a, n in zip((source, operand, out), self.skews, strict=True)]
        # Skewed by one, scratch has no bytes to spare once the core has aligned it.
        scratch = Memory.holding(np.full(self.scratch_bytes(call), 0xFF, np.uint8), skew=1)
        self.queue(call, *tensors, scratch)
        return tensors[2].read_into(out)

    def choice(self, pass_name, dtype, batch, channels_last=True):
        options = {"channels_last": channels_last, "allow_tf32": self.context.allow_tf32, "device": cuda_device()}
        return self.explain_cuda(pass_name, batch=batch, dtype=dtype, **options)

    def check(self, pass_name, rng, dtype="float16", batch=2, channels_last=True, fused=True):
        """`check_pass`, with the bounds of tf32 and of overlaps only where the kernel has them."""
        kernel = self.choice(pass_name, dtype, batch, channels_last).kernel if batch else None
        error = TF32_TERM_ERROR if dtype == "float32" and kernel and kernel.startswith("mma") else 0
        error += overlap_error(self.plan, pass_name, dtype) if kernel == "persistent" else 0
        return check_pass(self, pass_name, rng, dtype, batch, channels_last, fused, term_error=error)

    def run_random(self, pass_name, dtype="float16", batch=2, channels_last=True):
        """The bytes of the result, for the same data each time."""
        rng, shapes = np.random.default_rng(0), self.shapes(pass_name, batch, channels_last)[:2]
        arrays = (rng.standard_normal(shape).astype(DTYPES[dtype]) for shape in shapes)
        return self.run(pass_name, *arrays, channels_last=channels_last).tobytes()
