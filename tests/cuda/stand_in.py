"""Scripts the stand-in for cuDNN (tests/shim/README.md)."""

import ctypes
from typing import NamedTuple

from blocksparse.core import _c_api
from tests.cuda.shim import Shim

_Watcher = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int64, ctypes.c_void_p)
_FLAGS = (
    "fallback",
    "unbuildable",
    "nondeterministic",
    "tensor_cores",
    "converts_inputs",
    "reduces_precision",
    "fft",
    "winograd",
    "wrong",
)


class Engine(NamedTuple):
    """`microseconds` is the time of a run by the shim's planted clock."""

    workspace_bytes: int = 0
    notes: str = ""
    status: int = 0
    microseconds: int = 0


class _Row(ctypes.Structure):
    _fields_ = (("workspace_bytes", ctypes.c_int64), *((name, ctypes.c_bool) for name in _FLAGS))


def library_path():
    return _c_api.CORE_LIBRARY.resolve().with_name("libcudnn_stand_in.so")


class StandIn:
    """`runs` lists the number of each engine that has run, and `streams` where."""

    def __init__(self):
        self._library, self._watcher = ctypes.CDLL(str(library_path())), _Watcher(self._watch)

    def script(self, *engines):
        self.engines, self.runs, self.streams = list(engines), [], []
        assert all(note in _FLAGS for engine in engines for note in engine.notes.split())
        rows = [_Row(engine.workspace_bytes, *(name in engine.notes.split() for name in _FLAGS)) for engine in engines]
        self._library.stand_in_script((_Row * len(rows))(*rows), ctypes.c_int64(len(rows)), self._watcher)

    def claim_version(self, version):
        self._library.stand_in_claim_version(ctypes.c_int64(version))

    def reset(self):
        self.claim_version(0)
        self._library.stand_in_script(ctypes.byref(_Row()), ctypes.c_int64(1), None)

    def live_descriptors(self):
        return self._library.stand_in_live_descriptors()

    def _watch(self, number, stream):
        self.runs.append(number)
        self.streams.append(stream)
        Shim().set(planted_clock=Shim()["planted_clock"] + self.engines[number].microseconds)
        return self.engines[number].status
