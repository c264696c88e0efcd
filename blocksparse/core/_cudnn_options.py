"""The arguments that steer cuDNN's choice of algorithm, shared by the op objects and the layers."""

from typing import Any

from ..lut.integers import integer

PREFERENCES = ("fastest", "autotune", "limited_workspace", "no_workspace")
DEFAULT_PREFERENCE = "fastest"
DEFAULT_WORKSPACE_BYTE_LIMIT = 512 * 2**20


def read_preference(cudnn_prefer: Any) -> str:
    if not isinstance(cudnn_prefer, str) or cudnn_prefer not in PREFERENCES:
        raise ValueError(f"cudnn_prefer must be one of {PREFERENCES}, got {cudnn_prefer!r}")
    return cudnn_prefer


def read_workspace_byte_limit(workspace_byte_limit: Any) -> int:
    return integer("workspace_byte_limit", workspace_byte_limit, 0, 2**63 - 1)
