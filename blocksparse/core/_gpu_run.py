"""Runs a call on a GPU, and turns what the core warns of into Python's warnings."""

import ctypes
import threading
import warnings

from ._c_api import Call, core


class _Heard(threading.local):
    def __init__(self) -> None:
        self.messages: list[bytes] = []


_heard = _Heard()
# It only takes notes, since a warning that a filter turns into an exception could not cross the core.
_listen = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p)(lambda _, message: _heard.messages.append(message))
_LISTEN = ctypes.cast(_listen, ctypes.c_void_p).value


def run_on_gpu(convolution: ctypes.c_void_p, call: Call) -> list[str]:
    """Returns the warnings, for `warn_of` once the caller has finished its own work."""
    call.warn, _heard.messages = _LISTEN, []
    core().bs_run(convolution, call)
    return [message.decode(errors="replace") for message in _heard.messages]


def warn_of(messages: list[str]) -> None:
    for message in messages:
        warnings.warn(message, RuntimeWarning, stacklevel=3)
