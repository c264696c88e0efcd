"""PyTorch's allocator for the core, which would find no room beside the memory that PyTorch keeps in its cache."""

import ctypes
import threading

import torch

from ..core._c_api import Allocator


class _Loans(threading.local):
    def __init__(self) -> None:
        self.tensors: dict[int, torch.Tensor] = {}
        self.interruption: BaseException | None = None


_loans = _Loans()


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
def _allocate(_: int | None, size: int) -> int | None:
    """The core has made the call's device current. PyTorch reuses memory in the order of the current stream."""
    try:
        tensor: torch.Tensor = torch.empty(size, dtype=torch.uint8, device="cuda")
    except torch.OutOfMemoryError:
        return None
    except BaseException as interruption:  # such as Ctrl-C, which cannot cross the core
        _loans.interruption = interruption
        return None
    address: int = tensor.data_ptr()
    _loans.tensors[address] = tensor
    return address


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
def _release(_: int | None, address: int) -> None:
    del _loans.tensors[address]


ALLOCATOR = Allocator(None, *(ctypes.cast(function, ctypes.c_void_p) for function in (_allocate, _release)))


def raise_if_interrupted() -> None:
    """After each call that had the allocator."""
    interruption, _loans.interruption = _loans.interruption, None
    if interruption:
        raise interruption
