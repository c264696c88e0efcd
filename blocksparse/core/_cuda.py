"""What the core knows of CUDA: its build, the devices, and the choice of a kernel."""

import ctypes
from typing import NamedTuple

from ..lut.integers import integer
from ._c_api import CudaDescription, UnavailableError, core


class CudaDevice(NamedTuple):
    """All that the choice of a kernel knows of a GPU.

    >>> CudaDevice(architecture=90, multiprocessors=132, shared_bytes=232448) == H100
    True
    """

    architecture: int
    multiprocessors: int
    shared_bytes: int


H100 = CudaDevice(90, 132, 232448)


class CudaChoice(NamedTuple):
    """A call's kernel. `flops` counts zeros too, and `bytes` all that the blocks move, of which caches serve a part."""

    kernel: str
    text: str
    flops: float
    bytes: float

    def __str__(self) -> str:
        return self.text


class CudaTrial(NamedTuple):
    """A candidate's check against the plain kernel. `fault` is empty if it passed, and `seconds` None if not timed."""

    candidate: str
    seconds: float | None
    fault: str


class CudaStatus(NamedTuple):
    """How many GPUs the core can use, and if none, why."""

    device_count: int
    problem: str


def cuda_status() -> CudaStatus:
    """Asks the driver for its GPUs.

    >>> count, problem = cuda_status()
    >>> (count == 0) == bool(problem)
    True
    """
    count = ctypes.c_int32()
    try:
        core().bs_cuda_device_count(count)
    except RuntimeError as error:
        return CudaStatus(0, str(error))
    return CudaStatus(count.value, "" if count.value else "the driver lists no GPU")


def cuda_device(ordinal: int = 0) -> CudaDevice:
    """Describes a GPU, for `CorePlan.explain_cuda`.

    >>> device = cuda_device(0) if cuda_status().device_count else H100
    """
    description = CudaDescription()
    core().bs_cuda_describe_device(device_ordinal(ordinal), description)
    return CudaDevice(*(getattr(description, name) for name in CudaDevice._fields))


def cuda_architectures() -> list[str]:
    """What the kernels were compiled for, such as ["sm_90", "compute_90"]; empty in a build for the CPU alone.

    >>> has_cuda_code = bool(cuda_architectures())
    """
    return str(core().bs_cuda_architectures().decode()).split()


def cuda_kernels() -> list[str]:
    """The names that `force_cuda_kernel` takes.

    >>> cuda_kernels()[:2]
    ['fma', 'mma8']
    """
    return str(core().bs_cuda_kernels().decode()).split()


def force_cuda_kernel(name: str | None) -> None:
    """Holds the whole process to one kernel. A call that it cannot run raises `UnavailableError`.

    A name such as "mma16:1" also fixes the kernel's candidate, counting from the one that the cost model likes best.

    >>> force_cuda_kernel("fma")
    >>> force_cuda_kernel(None)  # back to the default
    """
    core().bs_cuda_force_kernel(None if name is None else str(name).encode())


def last_cuda_choice() -> str:
    """Describes what ran this thread's last call on our GPU kernels, in the words of `CorePlan.explain_cuda`.

    >>> line = last_cuda_choice()  # empty before the first call
    """
    return str(core().bs_cuda_last_choice().decode())


def last_cuda_trials() -> list[CudaTrial]:
    """The candidates that this thread's last call on a GPU checked. Only the first call of its kind checks any.

    >>> faults = [trial for trial in last_cuda_trials() if trial.fault]
    """
    rows = (line.split("\t", 2) for line in core().bs_cuda_last_trials().decode(errors="replace").splitlines())
    return [CudaTrial(line, int(time) / 1e9 if time else None, fault) for line, time, fault in rows]


def device_ordinal(device: int) -> int:
    count, problem = cuda_status()
    if not count:
        raise UnavailableError(problem)
    return integer("device", device, 0, count - 1)
