"""Oversized and damaged input is refused before anything large is allocated."""

import subprocess
import sys
from pathlib import Path

import pytest

# The cap on processor time only keeps a failure from hanging.
UNDER_A_CAP = """
import re, resource, sys
exec(sys.argv[1])
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + int(sys.argv.pop(2)),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (300,) * 2)
for code, message in zip(sys.argv[2::2], sys.argv[3::2]):
    try:
        eval(code)
        print(code, "was accepted")
    except Exception as error:
        if not isinstance(error, REFUSALS) or not re.search(message, str(error)):
            print(code, "gave", repr(error))
"""

PLANNER = """
from blocksparse.lut import ChannelMap, Plan, Window
REFUSALS, ONE = ValueError, [([0], [0])]
SAVED = ChannelMap(ONE, 2**22).to_config()
"""
PLANNER_CASES = {
    "ChannelMap([(range(2**40), [0])])": "block 0 must have 1 to",
    "ChannelMap([([2**40], [0])])": "block 0: each input",
    "ChannelMap([(range(2**22), range(2**22))])": "pairs, and the limit",
    "ChannelMap([(range(2**22), [0])] * 400)": "channels in all",
    "ChannelMap.from_config(SAVED | {'blocks': [[{'range': [0, 4_000_000, 1]}, [0]]] * 30})": "channels in all",
    "ChannelMap.grouped(2**40, 8, 2)": "in_channels",
    "ChannelMap.depthwise(2**22, 2**22)": "multiplier",
    "ChannelMap.random(2**22, 2**22, 1, 0.5)": "pairs, and the limit",
    "ChannelMap.random(2**16, 2**16, 1, 0.4)": "channels in all",
    "ChannelMap.banded(2**22, 2**22, 2**21, 1)": "pairs, and the limit",
    "ChannelMap.small_world(2**15, 2**15, 1, 2**15)": "channels in all",
    "Plan(ONE, Window(2**30).on(2**30))": "taps",
    "Plan(ONE, Window((1, 1)).on((2**30, 2**30)))": "positions",
    "Plan(ONE, Window(1, padding=[(2**40, 0)]).on(5))": "padding",
    "Plan(ONE, Window(1, 2**30).on(2**31 - 1))": "a stride must be at most",
    "Plan(ChannelMap.grouped(2**15, 2**15, 1), Window(3).on(5))": "weights, and the limit",
}

C_API = """
import ctypes, numpy as np
from blocksparse.core._c_api import Bytes, ConvolutionSpec, bytes_of, core
from blocksparse.core import CorePlan
from blocksparse.lut.layouts import LAYOUTS
from tests.cuda.routed import routed
from tests.derived import derived_image_tables
from tests.tables import without_checksum
REFUSALS, PLAN = ValueError, routed()
PARTS, CORE_PLAN = [PLAN.channel_bytes, PLAN.image_bytes, PLAN.route_bytes], CorePlan(PLAN)

def create(parts=PARTS, more=(0, 0, 0)):
    tables = [Bytes(bytes_of(part).data, len(part) + extra) for part, extra in zip(parts, more)]
    core().bs_convolution_create(ConvolutionSpec(*tables), ctypes.c_void_p())

def damage(part, table, value, word=None):
    words = np.frombuffer(without_checksum(PARTS[part]), np.uint32).copy()
    entry = 3 + 4 * words[3::4].tolist().index(LAYOUTS[table].number)
    words[entry + 2 if word is None else words[entry + 1] + word] = value  # its rows, or one of its words
    create([words.tobytes() if index == part else own for index, own in enumerate(PARTS)])

def derive(*axes):
    derived_image_tables(PARTS[0], [(1, 1, 1, 1, 1, 0)] * (3 - len(axes)) + list(axes))
"""
C_API_CASES = {
    "create(more=(2**40, 0, 0))": "tables cannot have",
    "create(more=(0, 2**40, 0))": "tables cannot have",
    "create(more=(0, 0, 2**40))": "tables cannot have",
    "damage(0, 'ck_lut', 2**31)": "cut short",
    "damage(0, 'sizes', 2**31 - 1, 0)": "in_channels",
    "damage(1, 'mpq_tiles', 2**32 - 1)": "cut short",
    "damage(1, 'mpq_axes', 2**31 - 1, 0)": "positions",
    "damage(1, 'mpq_axes', 2**31 - 1, 2)": "taps",
    "damage(2, 'cudnn_blocks', 2**30)": "cut short",
    "damage(2, 'cudnn_calls', 2**31 - 1, 1)": "cudnn_calls row 0",
    "derive((2**31 - 1, 2, 1, 2**30, 1, 0))": "stride",
    "derive((9, 9, 2**30, 1, 1, 0))": "weights",
    "derive((9, 9, 2**24, 1, 1, 0))": "weights",
    "derive(*[(2**30, 2**30, 1, 1, 1, 0)] * 2)": "positions",
    "core().bs_run(CORE_PLAN.handle, CORE_PLAN._describe('fprop', 'float32', True, 2**60))": "at most .* elements",
}

TENSORFLOW = """
import dataclasses, tensorflow as tf
from blocksparse import BlocksparseConv, ChannelMap, layers
REFUSALS, ONE = (ValueError, tf.errors.InvalidArgumentError), [([0], [0])]
IMAGE, KERNEL = tf.ones([1, 4, 4, 1]), tf.ones([1])
LAYER = layers.BlocksparseConv(ONE, 1)
LAYER(IMAGE)

def raw(**changes):
    return dataclasses.replace(LAYER._op.any_size, **changes)
"""
TENSORFLOW_CASES = {
    "BlocksparseConv(ONE, (3, 3), (2**30, 2**30))": "positions",
    "layers.BlocksparseConv(ChannelMap.grouped(2**15, 2**15, 1), 3).build((1, 8, 2**15))": "weights, and the limit",
    "layers.BlocksparseConv(ONE, 1, padding=2**29)(IMAGE)": "positions",
    "raw(explicit_paddings=[0, 0] + [2**29] * 4).fprop(IMAGE, KERNEL)": "positions|elements",
    "raw(strides=[1, 1, 2**29]).bprop(tf.ones([1, 4, 1]), KERNEL, [2**31 - 1])": "stride",
    "raw(route_tables=b'BSLT' + bytes([1, 0, 0, 0, 255, 255, 255, 255])).fprop(IMAGE, KERNEL)": "damaged plan",
}


@pytest.mark.parametrize(
    ("setup", "cases"),
    [(PLANNER, PLANNER_CASES), (C_API, C_API_CASES), (TENSORFLOW, TENSORFLOW_CASES)],
    ids=["planner", "C API", "TensorFlow"],
)
def test_refusals_need_no_more_than_256_mib(setup, cases):
    assert surprises(setup, cases, 2**28) == ""


def test_the_largest_maps_fit_in_2_gib():
    maps = "random(8192, 8192, 1, 0.25)", "depthwise(2**22)", "banded(2**22, 2**22, 2)", "shuffled(2**22, 2**22, 2**21)"
    cases = {f"ChannelMap.{own}": "" for own in maps}
    assert surprises(PLANNER, cases, 2**31).splitlines() == [f"{code} was accepted" for code in cases]


def surprises(setup, cases, spare_bytes):
    arguments = [setup, str(spare_bytes), *(text for case in cases.items() for text in case)]
    command = [sys.executable, "-c", UNDER_A_CAP, *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
