"""All that the benchmark asks of the GPU, so that a test can put the host in its place."""

import argparse
import importlib
import statistics
import sys
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

import torch

from blocksparse.core import _c_api, cuda_status

Tensor = Any
Results = TypeVar("Results")

_TIMED_SECONDS = 0.03
_FEWEST_REPLAYS, _MOST_REPLAYS = 3, 50


class Device:
    """The first GPU. All work goes to one stream, which is not the default one, since that cannot be captured."""

    place = "cuda"
    copy_bytes = 1 << 30
    matrix_size = 8192

    def __init__(self) -> None:
        if not torch.cuda.is_available():
            raise RuntimeError(f"PyTorch {torch.__version__} sees no GPU")
        torch.backends.cudnn.benchmark = True
        self.stream = torch.cuda.Stream()
        torch.cuda.set_stream(self.stream)
        properties = torch.cuda.get_device_properties(0)
        self.name: str = properties.name
        self.cache_bytes: int = properties.L2_cache_size

    def versions(self) -> dict[str, str]:
        return {"torch": str(torch.__version__), "cudnn": str(torch.backends.cudnn.version())}

    def empty(self, shape: Sequence[int], dtype: str) -> Tensor:
        """A tensor that the core can use."""
        return torch.empty(tuple(shape), dtype=getattr(torch, dtype), device=self.place)

    def for_core(self, tensor: Tensor) -> Any:
        return tensor

    def capture(self, work: Callable[[], Results]) -> tuple[Callable[[], None], Results]:
        """Records work that has run before. Each replay writes the results again."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self.stream):
            results = work()
        return graph.replay, results

    def seconds(self, replay: Callable[[], None]) -> float:
        """The median time of a replay."""
        (estimate,) = self._intervals(replay, 1)
        count = min(max(int(_TIMED_SECONDS / max(estimate, 1e-6)), _FEWEST_REPLAYS), _MOST_REPLAYS)
        return statistics.median(self._intervals(replay, count))

    def _intervals(self, replay: Callable[[], None], count: int) -> list[float]:
        """The first replay is not timed: it keeps the GPU busy while the next ones are queued."""
        events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
        for event in events:
            replay()
            event.record(self.stream)
        events[-1].synchronize()
        return [start.elapsed_time(end) / 1e3 for start, end in pairwise(events)]


def add_device_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--core-library", type=Path, metavar="FILE", help="another build of the core")
    parser.add_argument("--device", metavar="MODULE", help="a module whose class Device stands in for the GPU")


def start_device(options: argparse.Namespace) -> Device:
    if options.core_library:
        _c_api.CORE_LIBRARY = options.core_library.resolve()
    try:
        if problem := cuda_status().problem:
            raise RuntimeError(problem)
        device: Device = importlib.import_module(options.device).Device() if options.device else Device()
    except (ImportError, RuntimeError) as problem:
        sys.exit(f"Cannot start: {problem}")
    return device
