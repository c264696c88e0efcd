"""What it costs to plan a large layer."""

import statistics
import time
from typing import NamedTuple

from blocksparse.lut import ChannelMap, Plan, Window


class PlanCost(NamedTuple):
    name: str
    seconds: float
    size_bytes: int


def measure() -> list[PlanCost]:
    few, many = ChannelMap.grouped(128, 128, 4), ChannelMap.random(2048, 2048, block=(8, 8), density=0.25, seed=0)
    return [
        PlanCost("4 blocks, 3x3x3 filter, 64x64x64 image", *_cost(few, (3, 3, 3), (64, 64, 64))),
        PlanCost("16,384 blocks of 8x8, 3x3 filter, 512x512 image", *_cost(many, (3, 3), (512, 512))),
    ]


def _cost(channel_map: ChannelMap, filter_size: tuple[int, ...], image_size: tuple[int, ...]) -> tuple[float, int]:
    def once() -> tuple[float, int]:
        # Tables are remembered for as long as an equal map that was planned lives, so each trial's map dies with it.
        fresh = ChannelMap(channel_map)
        start = time.perf_counter()
        plan = Plan(fresh, Window(filter_size, padding="same").on(image_size))
        size = len(plan.channel_bytes) + len(plan.image_bytes)
        return time.perf_counter() - start, size

    trials = [once() for _ in range(3)]
    return statistics.median(seconds for seconds, _ in trials), trials[0][1]
