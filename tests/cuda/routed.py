"""Small layers that go to cuDNN all the same, and an allocator that notes and refuses requests."""

import ctypes
import math

import numpy as np

from blocksparse.core import cudnn_version, last_cudnn_report
from blocksparse.core._c_api import Allocator
from blocksparse.core._cudnn import context_with
from blocksparse.lut import Axis, ChannelMap, CudnnRule, Plan, Window
from tests.cases import check_pass
from tests.cuda.adapter import TF32_TERM_ERROR, GpuPlan, Memory
from tests.cuda.shim import Shim

EVERY_BLOCK, FROM_4_CHANNELS = CudnnRule(1, 1, 1), CudnnRule(4, 4, 1)
# Two equal large blocks that overlap, a scattered one, small ones across them, and a channel of each side in none.
MIXED = ChannelMap(
    [
        ([0, 9], [1, 8, 20]),
        (range(8), range(8)),
        (range(21, 0, -3), [19, 2, 11, 7, 5]),
        ([3], [3, 17]),
        (range(4, 12), range(6, 14)),
    ],
    in_channels=24,
    out_channels=24,
)

# Each partial result is rounded before the sum.
_PARTIAL_ERROR = {"float16": 2**-11, "bfloat16": 2**-8, "float32": 0, "float64": 0}
# The real library may use FFT or Winograd, whose errors spread over the whole tensor.
_TRANSFORM_ERROR = {"float16": 2**-9, "bfloat16": 2**-7, "float32": 2**-16, "float64": 2**-40}


def cudnn_tolerance(dtype, allow_tf32):
    """As keywords of `check_pass`."""
    is_real = not Shim.is_loaded()
    error = (_TRANSFORM_ERROR if is_real else _PARTIAL_ERROR)[dtype]
    return {"term_error": error + TF32_TERM_ERROR * (allow_tf32 and dtype == "float32"), "is_normwise": is_real}


def expected_calls(plan, dtype, channels_last):
    """Some releases of cuDNN get volumes in half precision wrong, and must not see them."""
    is_volume = plan.geometry.axes[0] != Axis()
    is_faulty = (
        is_volume and dtype in ("float16", "bfloat16") and not channels_last and 90800 <= cudnn_version() < 91500
    )
    return 0 if is_faulty else len(plan.routing.calls)


def routed(channel_map=MIXED, filter_size=(3, 2), image_size=(5, 6), padding="half", rule=FROM_4_CHANNELS, **window):
    return Plan(channel_map, Window(filter_size, padding=padding, **window).on(image_size), rule)


class ScratchPool:
    """Refuses more than `room` bytes. `requests` holds every size asked for, and `live` what has not come back."""

    def __init__(self, room=math.inf):
        self.room, self.requests, self.live = room, [], {}
        self._functions = (
            ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(self._allocate),
            ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(lambda _, address: self.live.pop(address)),
        )
        self.allocator = Allocator(None, *(ctypes.cast(function, ctypes.c_void_p) for function in self._functions))

    def _allocate(self, _, size):
        self.requests.append(size)
        if size > self.room:
            return None
        memory = Memory.holding(np.full(size, 0xFF, np.uint8), skew=16)
        self.live[memory.address] = memory
        return memory.address


class RoutedPlan(GpuPlan):
    """With a `pool`, the core allocates its own scratch, as it does under TensorFlow."""

    def __init__(
        self, plan, prefer="fastest", limit=2**29, deterministic=False, allow_tf32=False, pool=None, **options
    ):
        super().__init__(plan, **options)
        self.context, self.pool = context_with(allow_tf32, prefer, limit, deterministic), pool
        if pool:
            self.context.scratch = pool.allocator

    def scratch_bytes(self, call):
        return 0 if self.pool else super().scratch_bytes(call)

    def report(self, pass_name="fprop", dtype="float32", batch=2, channels_last=True, fused=True, seed=0):
        """Holds a pass to the float64 answer, and says what became of its routes."""
        rng, tolerance = np.random.default_rng(seed), cudnn_tolerance(dtype, self.context.allow_tf32)
        check_pass(self, pass_name, rng, dtype, batch, channels_last, fused, **tolerance)
        assert not (self.pool and self.pool.live)
        return last_cudnn_report()
