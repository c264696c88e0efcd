"""A validated plan, and the calls that run on it."""

import ctypes
import weakref
from typing import Any

from ..lut import Plan
from ..lut.integers import integer
from . import _c_api
from ._bound_pass import BoundPass
from ._c_api import PASSES, Call, core, make_call
from ._convolution import CoreConvolution
from ._cuda import H100, CudaChoice, CudaDevice
from ._cudnn import context_with
from ._cudnn_options import DEFAULT_PREFERENCE, DEFAULT_WORKSPACE_BYTE_LIMIT
from ._epilogue import DEFAULT_SLOPE
from ._spec import Spec


class PreparedWeights:
    """Keeps what calls make of one filter. Pass it to each of them for as long as the filter's values stay the same.

    >>> PreparedWeights().packings
    0
    """

    def __init__(self) -> None:
        self.handle = ctypes.c_void_p()
        core().bs_prepared_create(self.handle)
        weakref.finalize(self, core().bs_prepared_destroy, self.handle)

    def __reduce__(self) -> Any:
        return type(self), ()  # a copy starts empty

    @property
    def packings(self) -> int:
        """How many times a call has had to pack or fold something."""
        return int(core().bs_prepared_packings(self.handle))


class CorePlan:
    """A plan that the core has validated. Images are (batch, *image, channels), or channels first on request.

    >>> from blocksparse.lut import ChannelMap, Plan, Window
    >>> CorePlan(Plan(ChannelMap.grouped(8, 4, 2), Window(3).on(10))).shapes("fprop", batch=2)
    ((2, 10, 8), (48,), (2, 8, 4))
    """

    def __init__(self, plan: Plan) -> None:
        if not isinstance(plan, Plan):
            raise TypeError(f"plan must be a blocksparse.lut.Plan, got {type(plan).__name__}")
        self.plan, self._convolution = plan, CoreConvolution(Spec.for_plan(plan, "channels_last"))
        self.handle = self._convolution.handle

    def __reduce__(self) -> Any:
        return type(self), (self.plan,)  # a copy of the handle would outlive its plan

    def explain(
        self,
        pass_name: str,
        *,
        batch: int,
        dtype: Any,
        channels_last: bool = True,
        threads: int = 1,
        algorithm: str = "auto",
    ) -> str:
        """One line on the CPU's kernel and tiling."""
        call = self._describe(pass_name, dtype, channels_last, integer("batch", batch, 0, 2**63 - 1), algorithm)
        call.threads.count = threads
        return _c_api.read_text(core().bs_cpu_explain, self.handle, call)

    def _estimated_cycles(self, batch: int) -> float:
        """Of the CPU's forward pass, in float32 and channels last."""
        cycles = ctypes.c_double()
        core().bs_cpu_estimate(self.handle, self._describe("fprop", "float32", True, batch), cycles)
        return cycles.value

    def explain_cuda(
        self,
        pass_name: str,
        *,
        batch: int,
        dtype: Any,
        channels_last: bool = True,
        allow_tf32: bool = False,
        device: CudaDevice = H100,
    ) -> CudaChoice:
        """Which of our kernels the described GPU would get, were cuDNN left out. Needs no GPU, driver or CUDA code."""
        call = self._describe(pass_name, dtype, channels_last, integer("batch", batch, 1, 2**63 - 1))
        call.cuda.allow_tf32, answer = bool(allow_tf32), _c_api.CudaAnswer()
        if not isinstance(device, CudaDevice):
            raise TypeError(f"device must be a CudaDevice, such as H100 or cuda_device(0), got {device!r}")
        core().bs_cuda_explain(self.handle, call, _c_api.CudaDescription(*map(integer, device._fields, device)), answer)
        return CudaChoice(answer.kernel.decode(), answer.text.decode(), answer.flops, answer.bytes)

    def shapes(self, pass_name: str, batch: int, channels_last: bool = True) -> tuple[tuple[int, ...], ...]:
        """The shapes of a pass's source, operand and result."""

        def image(channels: int, size: tuple[int, ...]) -> tuple[int, ...]:
            return (batch, *size, channels) if channels_last else (batch, channels, *size)

        inputs = image(self.plan.channel_map.in_channels, self.plan.geometry.input_size)
        outputs = image(self.plan.channel_map.out_channels, self.plan.geometry.output_size)
        weights = (self.plan.weight_count,)
        orders = (inputs, weights, outputs), (outputs, weights, inputs), (inputs, outputs, weights)
        return orders[_c_api.choice("pass", pass_name, PASSES)]

    def run(self, pass_name: str, source: Any, operand: Any, **options: Any) -> Any:
        """Pass fprop takes (input, filter), bprop (output gradient, filter) and updat (input, output gradient).

        `bind` lists the keywords. Returns `out`, or else a new NumPy array or `DeviceArray`. On a GPU the pass is only
        queued.
        """
        return self.bind(pass_name, source, operand, **options)()

    def bind(
        self,
        pass_name: str,
        source: Any,
        operand: Any,
        *,
        scale: Any = None,
        bias: Any = None,
        residual: Any = None,
        activation: str | None = None,
        negative_slope: float = DEFAULT_SLOPE,
        channels_last: bool = True,
        out: Any = None,
        prepared: PreparedWeights | None = None,
        algorithm: str = "auto",
        threads: int | None = None,
        allow_tf32: bool = False,
        stream: int | None = None,
        cudnn_prefer: str = DEFAULT_PREFERENCE,
        workspace_byte_limit: int = DEFAULT_WORKSPACE_BYTE_LIMIT,
        deterministic: bool = False,
    ) -> BoundPass:
        """Checks a pass of `run` and allocates for it once, for callers that repeat it or capture it in a graph.

        fprop and bprop give `activation(scale * sum + bias + residual)`, and keep what they make of the filter and the
        vectors in `prepared`. `algorithm` is as in the layers, `threads` is for the CPU, and the rest for a GPU.

        `allow_tf32` lets the tensor cores round float32 operands to 10 bits. `stream` is a handle, which must outlive
        the result of this method; the default is the first stream that an array names, or else the default stream.
        Where arrays name other streams, the pass waits for those and they for the pass, but the host for neither.
        docs/internals/cudnn.md explains `cudnn_prefer` and `workspace_byte_limit`; `deterministic` turns timing off.
        """
        call = make_call(pass_name, channels_last, algorithm)
        call.activation, call.slope = _c_api.choice("activation", activation, _c_api.ACTIVATIONS), float(negative_slope)
        call.cuda = context_with(allow_tf32, cudnn_prefer, workspace_byte_limit, deterministic)
        call.prepared = prepared.handle if prepared else None
        optional = {"bias": bias, "scale": scale, "residual": residual, "out": out}
        given = {name: array for name, array in optional.items() if array is not None}
        arrays = {"source": source, "operand": operand} | given
        return BoundPass(self._convolution, call, arrays, prepared, threads, stream)

    def _describe(self, pass_name: str, dtype: Any, channels_last: bool, batch: int, algorithm: str = "auto") -> Call:
        """A call whose tensors have no addresses."""
        call, shapes = make_call(pass_name, channels_last, algorithm), self.shapes(pass_name, batch, channels_last)
        for name, shape in zip(("source", "operand", "result"), shapes, strict=True):
            call.set_tensor(name, dtype, shape)
        return call
