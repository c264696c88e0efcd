"""The passes on a GPU, in memory and on a stream that PyCUDA owns."""

import importlib
import statistics
import threading
from contextlib import ExitStack
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..lut import Plan
from ..lut.integers import integer
from ._c_api import DTYPES
from ._cuda import device_ordinal
from ._plan import CorePlan

Array = NDArray[Any]

_this_thread = threading.local()


class Timing(NamedTuple):
    """A pass's result, and the time between the events around each repeat.

    >>> Timing(np.zeros(1), [3.0, 1.0, 2.0]).median_seconds
    2.0
    """

    result: Array
    seconds: list[float]

    @property
    def median_seconds(self) -> float:
        return statistics.median(self.seconds)


class Runner:
    """One plan on one GPU. It works in the primary context, as the core and the frameworks do.

    >>> from blocksparse.lut import ChannelMap, Window
    >>> runner = Runner(Plan(ChannelMap.depthwise(1), Window(2).on(3)))  # doctest: +SKIP
    >>> runner.run("fprop", np.ones((1, 3, 1)), np.array([1.0, 2.0])).ravel()  # doctest: +SKIP
    array([3., 3.])
    """

    def __init__(self, plan: Plan, device: int = 0) -> None:
        self._plan = CorePlan(plan)
        self._driver = _import_driver()
        # The core asks first: it names a missing or stub driver, on which PyCUDA may crash.
        self._device = device_ordinal(device)
        _primary_context(self._driver, self._device)

    def run(self, pass_name: str, source: Array, operand: Array, **options: Any) -> Array:
        """As `CorePlan.run`, with keywords such as `bias` and `activation`, but without `out` and `stream`."""
        return self._repeat(0, pass_name, source=source, operand=operand, **options).result

    def time(self, pass_name: str, source: Array, operand: Array, *, repeats: int = 20, **options: Any) -> Timing:
        """Times `repeats` calls after one that warms up. They share their arrays, so small ones stay in cache."""
        repeats = integer("repeats", repeats, 1, 100_000)
        return self._repeat(repeats, pass_name, source=source, operand=operand, **options)

    def _repeat(self, repeats: int, pass_name: str, **arguments: Any) -> Timing:
        optional = (name for name in ("scale", "bias", "residual") if arguments.get(name) is not None)
        arrays = {name: _dense(name, arguments[name]) for name in ("source", "operand", *optional)}
        batch = len(source) if (source := arrays["source"]).ndim else 1
        result = np.empty(self._plan.shapes(pass_name, batch, arguments.get("channels_last", True))[2], source.dtype)
        with ExitStack() as cleanup:
            context = _primary_context(self._driver, self._device)
            context.push()
            cleanup.callback(context.pop)
            out = _Buffer(self._driver, result, cleanup)
            for name, host in arrays.items():
                arguments[name] = _Buffer(self._driver, host, cleanup)
                arguments[name].upload()
            # It blocks on the default stream, so it follows the uploads.
            stream = self._driver.Stream()
            launch = self._plan.bind(pass_name, out=out, stream=stream.handle, **arguments)
            cleanup.callback(stream.synchronize)
            cleanup.callback(launch.close)
            # Nothing waits between the repeats, so the GPU need not wait for Python either.
            events = [self._driver.Event() for _ in range(repeats + 1)]
            for event in events:
                launch()
                event.record(stream)
            stream.synchronize()
            out.download()
            return Timing(result, [end.time_since(start) / 1e3 for start, end in pairwise(events)])


class _Buffer:
    """Device memory to match a host array, until `cleanup` ends. PyCUDA refuses to allocate no bytes."""

    def __init__(self, driver: Any, host: Array, cleanup: ExitStack) -> None:
        self._driver = driver
        self._bytes = host.reshape(-1).view(np.uint8)  # bfloat16 lacks the buffer protocol
        self._memory = driver.mem_alloc(host.nbytes) if host.nbytes else None
        if self._memory is not None:
            cleanup.callback(self._memory.free)
        address = 0 if self._memory is None else int(self._memory)
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": host.shape,
            "typestr": host.dtype.str,
            "data": (address, False),
        }

    def upload(self) -> None:
        if self._memory is not None:
            self._driver.memcpy_htod(self._memory, self._bytes)

    def download(self) -> None:
        if self._memory is not None:
            self._driver.memcpy_dtoh(self._bytes, self._memory)


def _dense(name: str, array: Array) -> Array:
    if not isinstance(array, np.ndarray) or isinstance(array, np.ma.MaskedArray):
        raise TypeError(f"{name} must be a NumPy array without a mask, got {type(array).__name__}")
    if array.dtype.name not in DTYPES:
        raise ValueError(f"the dtype of {name} must be one of {', '.join(DTYPES)}, got {array.dtype}")
    return np.asarray(array, order="C")


def _import_driver() -> Any:
    try:
        return importlib.import_module("pycuda.driver")
    except ImportError as problem:
        raise ImportError(
            f"the runner needs PyCUDA and an NVIDIA driver: {problem}. To install PyCUDA, run "
            "`pip install '.[pycuda]'` in blocksparse's source folder"
        ) from problem


def _primary_context(driver: Any, ordinal: int) -> Any:
    """Retained for good, since plans keep their tables in it.

    Each thread has its own handle: PyCUDA leaks what is freed on another thread than the one that made the handle.
    """
    contexts = vars(_this_thread)
    if (key := f"{id(driver)}:{ordinal}") not in contexts:
        driver.init()
        contexts[key] = driver, driver.Device(ordinal).retain_primary_context()
    return contexts[key][1]
