"""Fuzzes the plan validator. Whatever it accepts runs on the CPU and on the shim, where the sanitizers watch."""

import copy
import ctypes
import math
import random
import re
from collections import Counter
from unittest import mock

import numpy as np
import pytest

from blocksparse.core import CorePlan, _c_api
from blocksparse.core._c_api import Bytes, ConvolutionSpec, PlanInfo, core
from blocksparse.lut import CudnnRule, Plan
from tests.cases import PASSES, random_geometry, random_map
from tests.cuda.routed import RoutedPlan, routed
from tests.guarded import guarded
from tests.tables import without_checksum

PARTS = ("channel_bytes", "image_bytes", "route_bytes")
EXTREMES = [
    n % 2**32 for bits in (0, 6, 7, 15, 16, 22, 24, 29, 30, 31, 32) for n in (2**bits - 1, 2**bits, 2**bits + 1)
]
MOST_ELEMENTS = 20_000


def small_plans(rng, count):
    plans = [routed()]
    while len(plans) < count:
        plan = Plan(random_map(rng), random_geometry(rng), CudnnRule(2, int(rng.choice([2, 4, 8])), 1))
        positions = max(map(math.prod, (plan.geometry.input_size, plan.geometry.output_size)))
        if plan.route_bytes and plan.weight_count * positions < 50_000 and len(plan.channel_bytes) < 4000:
            plans.append(plan)
    return plans


def some_word(words, choose):
    """Every table and the directory are equally likely, however small."""
    if choose.random() < 0.9 and len(words) > 7:
        entry = 3 + 4 * choose.randrange(max(min(int(words[2]), (len(words) - 3) // 4), 1))
        _, first, rows, columns = words[entry : entry + 4].tolist()
        return (first + choose.randrange(max(rows * columns, 1))) % len(words)
    return choose.randrange(min(len(words), 60))


def mutate(part, other, choose):
    words = np.frombuffer(part[: len(part) // 4 * 4].ljust(4, b"\0"), np.uint32).copy()
    at, elsewhere = some_word(words, choose), some_word(words, choose)
    old = int(words[at])
    nudged = (old + choose.choice([-2, -1, 1, 2, -(2**16), 2**16])) % 2**32
    match choose.randrange(9):
        case 0:
            words[at] = choose.choice(EXTREMES)
        case 1:
            words[at] = old ^ 1 << choose.randrange(32)
        case 2 | 3:
            words[at] = nudged
        case 4:
            elsewhere = min(at + choose.randint(1, 6), len(words) - 1)
            words[[at, elsewhere]] = words[[elsewhere, at]]
        case 5:
            words[at] = words[elsewhere]
        case 6:  # sizes that several tables repeat must change together to get past the first checks
            words[3:][words[3:] == old] = choose.choice([nudged, choose.choice(EXTREMES)])
        case 7:
            return part[: 4 * at] + other[4 * at :] if choose.random() < 0.5 else other
        case 8:
            return part[: 4 * at + choose.choice([0, 0, 1])] + part[4 * at + 4 :] * choose.randrange(2)
    return words.tobytes()


class Validator:
    """Hands the core bytes that end at an unmapped page."""

    def __init__(self):
        self._arenas = [guarded(np.zeros(1 << 16, np.uint8)) for _ in PARTS]

    def sizes_if_accepted(self, parts):
        arguments, handle, info = [], ctypes.c_void_p(), PlanInfo()
        for arena, part in zip(self._arenas, parts, strict=True):
            start = arena.ctypes.data + arena.size - len(part)
            ctypes.memmove(start, part, len(part))
            arguments.append(Bytes(start, len(part)))
        try:
            core().bs_convolution_create(ConvolutionSpec(*arguments), handle)
            core().bs_plan_describe(handle, None, info)
            sizes = *info.filter_size, *info.input_size, *info.output_size
            return [info.in_channels, info.out_channels, info.pairs, *sizes]
        except ValueError:
            return None
        finally:
            core().bs_convolution_destroy(handle)


def shapes_of(sizes, pass_name, channels_last):
    """By the core's own account, since a mutant may have other sizes than its parent."""
    images = [
        (1, *size, count) if channels_last else (1, count, *size)
        for count, size in ((sizes[0], sizes[6:9]), (sizes[1], sizes[9:]))
    ]
    weights = (sizes[2] * math.prod(sizes[3:6]),)
    orders = (images[0], weights, images[1]), (images[1], weights, images[0]), (*images, weights)
    return orders[PASSES.index(pass_name)]


def run(parent, parts, sizes, choose):
    """Every result must be written, from nothing but the tensors."""
    pass_name, channels_last = choose.choice(PASSES), choose.random() < 0.5
    shapes, dtype = shapes_of(sizes, pass_name, channels_last), choose.choice([np.float16, np.float32])
    if max(map(math.prod, shapes)) > MOST_ELEMENTS:
        return "too large to run"
    mutant = copy.copy(parent)
    vars(mutant).update(zip(PARTS, parts, strict=True))
    make = choose.choice([CorePlan, RoutedPlan])
    with mock.patch.object(_c_api, "ConvolutionSpec", lambda *tables: ConvolutionSpec(*tables[:3])):
        plan = make(mutant)  # without its parent's window, which it need not fit
    plan.shapes = lambda *_: shapes
    source, operand, out = (
        guarded(np.full(s, value, dtype)) for s, value in zip(shapes, (0.25, 0.25, np.nan), strict=True)
    )
    try:
        plan.run(pass_name, source, operand, channels_last=channels_last, out=out)
    except ValueError as error:
        assert make is RoutedPlan and re.match("damaged plan: .*(bsr|sorted)", str(error))
        return "refused for its BSR tables"
    assert np.isfinite(out).all()
    return "ran on the CPU" if make is CorePlan else "ran on the shim"


def fuzz(seed, attempts):
    choose, validator, counts = random.Random(seed), Validator(), Counter()
    parents = small_plans(np.random.default_rng(seed), 12)
    corpus = [tuple(without_checksum(getattr(plan, name)) for name in PARTS) for plan in parents]
    for _ in range(attempts):
        # Accepted mutants breed too, so damage piles up.
        parent = corpus[choose.randrange(len(parents) if choose.random() < 0.3 else len(corpus))]
        parts, which = list(parent), choose.randrange(len(PARTS))
        for _ in range(choose.choice([1, 1, 2, 4])):
            parts[which] = mutate(parts[which], choose.choice(corpus)[which], choose)
        if parts[which] == parent[which]:
            continue
        sizes = validator.sizes_if_accepted(parts)
        counts[f"{PARTS[which]} {'accepted' if sizes else 'refused'}"] += 1
        if sizes:
            counts[run(parents[0], parts, sizes, choose)] += 1
            corpus.append(tuple(parts))
    print(dict(sorted(counts.items())))
    assert all(counts[f"{part} {verdict}"] for part in PARTS for verdict in ("accepted", "refused"))
    assert counts["ran on the CPU"] and counts["ran on the shim"]


def test_a_short_run(shim):
    fuzz(0, 2000)


@pytest.mark.large
@pytest.mark.parametrize("seed", range(1, 11))
def test_a_long_run(shim, seed):
    fuzz(seed, 10_000)
