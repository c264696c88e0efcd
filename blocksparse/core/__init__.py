"""The three passes without a framework, on NumPy's arrays, or any with DLPack or `__cuda_array_interface__`.

>>> import numpy as np
>>> from blocksparse.lut import ChannelMap, Plan, Window
>>> plan = CorePlan(Plan(ChannelMap.depthwise(1), Window(2).on(3)))
>>> plan.run("fprop", np.ones((1, 3, 1)), np.array([1.0, 2.0])).ravel()
array([3., 3.])
>>> plan.explain_cuda("fprop", batch=1, dtype="float64").kernel
'fma'
"""

from ._bound_pass import BoundPass
from ._c_api import UnavailableError
from ._cpu import available_isas, current_isa, force_cpu_algorithm, force_isa
from ._cuda import (
    H100,
    CudaChoice,
    CudaDevice,
    CudaStatus,
    CudaTrial,
    cuda_architectures,
    cuda_device,
    cuda_kernels,
    cuda_status,
    force_cuda_kernel,
    last_cuda_choice,
    last_cuda_trials,
)
from ._cudnn import CudnnReport, cudnn_version, last_cudnn_report
from ._device_array import DeviceArray
from ._int8 import Int8Convolution, Quantized, available_int8_isas, force_int8_isa, from_quads, to_quads
from ._plan import CorePlan, PreparedWeights

__all__ = [
    "H100",
    "BoundPass",
    "CorePlan",
    "CudaChoice",
    "CudaDevice",
    "CudaStatus",
    "CudaTrial",
    "CudnnReport",
    "DeviceArray",
    "Int8Convolution",
    "PreparedWeights",
    "Quantized",
    "UnavailableError",
    "available_int8_isas",
    "available_isas",
    "cuda_architectures",
    "cuda_device",
    "cuda_kernels",
    "cuda_status",
    "cudnn_version",
    "current_isa",
    "force_cpu_algorithm",
    "force_cuda_kernel",
    "force_int8_isa",
    "force_isa",
    "from_quads",
    "last_cuda_choice",
    "last_cuda_trials",
    "last_cudnn_report",
    "to_quads",
]
