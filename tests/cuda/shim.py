"""The hooks of the host shim (tests/shim/README.md)."""

import ctypes
from contextlib import contextmanager

from blocksparse.core._c_api import CudaContext, core

# As in tests/shim/device.h.
FAULTS = (None, "wrong values", "unwritten", "no launch", "lost arrival", "write outside", "lost context")


class Shim:
    """The simulated GPU of the core under test: `shim.set(architecture=75)`, `shim["launches"]`."""

    @staticmethod
    def is_loaded():
        return hasattr(core(), "bs_shim_get")

    def set(self, **settings):
        for name, value in settings.items():
            assert core().bs_shim_set(name.encode(), ctypes.c_int64(value)) == 0, name

    def __getitem__(self, name):
        get = core().bs_shim_get
        get.restype = ctypes.c_int64
        value = get(name.encode())
        assert value >= 0, name
        return value

    @contextmanager
    def capture(self):
        """The work runs all the same, and is added to the graph. Nothing may ruin the capture, not even in silence."""
        ruined = self["ruined_captures"]
        self.set(capturing=1)
        try:
            yield
        finally:
            self.set(capturing=0)
        assert self["ruined_captures"] == ruined

    def replay_graph(self):
        assert core().bs_shim_replay_graph() == 0

    def reset(self):
        """Also destroys the graph, and has the core release what that kept."""
        core().bs_shim_reset()
        core().bs_cuda_synchronize(CudaContext())
