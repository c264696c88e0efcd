"""The GPU benchmark's device, played by the shim and by PyTorch on the CPU."""

import ctypes
import math
from types import SimpleNamespace
from unittest import mock

import torch

from benchmarks.gpu import device
from blocksparse.core import DeviceArray

SECONDS_PER_REPLAY = 0.012


class _Event:
    """Its clock counts replays, so that times are exact."""

    replays = 0

    def __init__(self, enable_timing=False):
        assert enable_timing

    def record(self, stream):
        self._replays = _Event.replays

    def synchronize(self):
        pass

    def elapsed_time(self, end_event):
        return (end_event._replays - self._replays) * SECONDS_PER_REPLAY * 1e3


class Device(device.Device):
    place = "cpu"
    copy_bytes = 4096
    matrix_size = 16

    def __init__(self):
        with mock.patch.multiple(
            torch.cuda,
            is_available=lambda: True,
            Stream=lambda: SimpleNamespace(cuda_stream=0x5000),
            set_stream=lambda stream: None,
            get_device_properties=lambda ordinal: SimpleNamespace(name="the host shim", L2_cache_size=1),
        ):
            super().__init__()

    def empty(self, shape, dtype):
        """The shim's memory is the host's, so PyTorch can share it."""
        array = DeviceArray([math.prod(shape) * getattr(torch, dtype).itemsize], "uint8")
        memory = (ctypes.c_char * array.shape[0]).from_address(array.__cuda_array_interface__["data"][0])
        memory.owner = array
        return torch.frombuffer(memory, dtype=getattr(torch, dtype)).view(tuple(shape))

    def for_core(self, tensor):
        """PyTorch's own description, which it gives only for a tensor that says that it is on a GPU."""
        names = ("is_sparse", "requires_grad", "dtype", "shape", "element_size", "is_contiguous", "numel", "data_ptr")
        twin = SimpleNamespace(is_cuda=True, **{name: getattr(tensor, name) for name in names})
        return SimpleNamespace(__cuda_array_interface__=torch.Tensor.__cuda_array_interface__.fget(twin), owner=tensor)

    def capture(self, work):
        with mock.patch.object(torch.cuda, "CUDAGraph"), mock.patch.object(torch.cuda, "graph", autospec=True) as graph:
            graph.return_value = mock.MagicMock(**{"__exit__.return_value": False})
            _, results = super().capture(work)
        written = []

        def replay():
            _Event.replays += 1
            if not written:  # once is enough to check
                written.append(_write(results, work()))

        return replay, results

    def seconds(self, replay):
        with mock.patch.object(torch.cuda, "Event", _Event):
            return super().seconds(replay)


def _write(target, source):
    if isinstance(target, list):
        for pair in zip(target, source, strict=True):
            _write(*pair)
    else:
        target.detach().copy_(source.detach())
