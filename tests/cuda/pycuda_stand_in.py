"""The part of pycuda.driver that the runner uses, on the host shim. It refuses what PyCUDA refuses."""

import ctypes
import threading

from blocksparse.core._c_api import CudaContext, core
from tests.cuda.shim import Shim

MILLISECONDS_PER_LAUNCH = 0.25


class LogicError(Exception):
    pass


class Driver:
    def __init__(self):
        self.is_initialized = False
        self.contexts = []  # the stack of current ones
        self.leaks = 0
        self.Device = lambda ordinal: _Device(self, ordinal)
        self.Stream = lambda flags=0: _Stream(self)
        self.Event = lambda flags=0: _Event(self)

    def init(self, flags=0):
        self.is_initialized = True

    def current(self):
        if not self.contexts:
            raise LogicError("no currently active context")
        return CudaContext(device=self.contexts[-1].ordinal)

    def mem_alloc(self, size):
        if size == 0:
            raise LogicError("cuMemAlloc failed: invalid argument")
        return _Allocation(self.current(), size)

    def memcpy_htod(self, dest, src):
        core().bs_cuda_copy(self.current(), int(dest), bytes(memoryview(src)), memoryview(src).nbytes)

    def memcpy_dtoh(self, dest, src):
        target = (ctypes.c_char * memoryview(dest).nbytes).from_buffer(dest)
        core().bs_cuda_copy(self.current(), target, int(src), len(target))


class _Device:
    def __init__(self, driver, ordinal):
        if not driver.is_initialized:
            raise LogicError("cuDeviceGet failed: initialization error")
        self.retain_primary_context = lambda: _Context(driver, ordinal)


class _Context:
    def __init__(self, driver, ordinal):
        self.ordinal, self.thread = ordinal, threading.current_thread()
        self.push = lambda: driver.contexts.append(self)
        self.pop = lambda: driver.contexts.pop()


class _Allocation:
    def __init__(self, context, size):
        self._context, self._address = context, ctypes.c_void_p()
        core().bs_cuda_allocate(context, size, self._address)

    def __int__(self):
        return self._address.value

    def free(self):
        core().bs_cuda_free(self._context, self._address)


class _InContext:
    """To free one, PyCUDA makes its context current, which it refuses on any thread but the context's own."""

    def __init__(self, driver):
        driver.current()
        self._driver, self._context = driver, driver.contexts[-1]

    def __del__(self):
        is_current = self._driver.contexts[-1:] == [self._context]
        self._driver.leaks += not is_current and threading.current_thread() is not self._context.thread


class _Stream(_InContext):
    handle = 0x5000

    def __init__(self, driver):
        super().__init__(driver)
        self.pending = []

    def synchronize(self):
        for event in self.pending:
            event.is_done = True


class _Event(_InContext):
    """Its clock counts launches, so that times are exact."""

    def __init__(self, driver):
        super().__init__(driver)
        self.is_done = False

    def record(self, stream):
        self._launches = Shim()["launches"]
        stream.pending.append(self)
        return self

    def time_since(self, start):
        if not (self.is_done and start.is_done):
            raise LogicError("cuEventElapsedTime failed: device not ready")
        return (self._launches - start._launches) * MILLISECONDS_PER_LAUNCH
