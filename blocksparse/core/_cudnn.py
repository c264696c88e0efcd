"""What the core knows of cuDNN: its version, and what became of a call's routes."""

import ctypes
from typing import NamedTuple

from ._c_api import CudaContext, core
from ._cudnn_options import PREFERENCES, read_preference, read_workspace_byte_limit


class CudnnReport(NamedTuple):
    """`calls` is 0 where our kernels took every block. `workspace_bytes` is cuDNN's own part of `scratch_bytes`.

    `text` names the engines, or says why there are none. `warning` is empty but for a plan's first fallback.
    """

    calls: int
    scratch_bytes: int
    workspace_bytes: int
    text: str
    warning: str


def cudnn_version() -> int:
    """Loads cuDNN, or raises `UnavailableError` with the cause.

    >>> cudnn_version()  # doctest: +SKIP
    92900
    """
    version = ctypes.c_int64()
    core().bs_cudnn_version(version)
    return version.value


def last_cudnn_report() -> CudnnReport:
    """Of this thread's last pass on a GPU.

    >>> ran_on_cudnn = last_cudnn_report().calls > 0
    """
    answer = core().bs_cudnn_last_report().contents
    text, warning = ((string or b"").decode(errors="replace") for string in (answer.text, answer.warning))
    return CudnnReport(answer.cudnn_calls, answer.scratch_bytes, answer.workspace_bytes, text, warning)


def context_with(allow_tf32: bool, cudnn_prefer: str, workspace_byte_limit: int, deterministic: bool) -> CudaContext:
    return CudaContext(
        allow_tf32=bool(allow_tf32),
        cudnn_prefer=PREFERENCES.index(read_preference(cudnn_prefer)),
        workspace_byte_limit=read_workspace_byte_limit(workspace_byte_limit),
        deterministic=bool(deterministic),
    )
