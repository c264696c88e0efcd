"""The hooks of the host shim (tests/shim/README.md)."""

import ctypes

from blocksparse.core._c_api import core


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

    def reset(self):
        core().bs_shim_reset()
