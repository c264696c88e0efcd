"""The counts behind `make gpu-floors`, on cases that can be worked out by hand."""

import ctypes

import pytest

from benchmarks.gpu.work import RESULTS, least_bytes
from benchmarks.layers import Layer
from blocksparse.core import _c_api, last_cuda_choice
from blocksparse.lut import ChannelMap
from tools.gpu_floors.bounds import count_launches
from tools.gpu_floors.machine_code import Kernel

LISTING = """
        /*0000*/    LDG.E R0, desc[UR4][R2.64] ;
.L_x_0:
        /*0010*/    LDSM.16.M88.4 R4, [R1] ;
        /*0020*/    HMMA.16816.F32 R8, R4, R2, R8 ;
        /*0030*/    @P0 BRA `(.L_x_1) ;
        /*0040*/    IADD3 R1, R1, 0x10, RZ ;
        /*0050*/    HMMA.16816.F32 R8, R4, R2, R8 ;
.L_x_1:
        /*0060*/    @P1 BRA `(.L_x_0) ;
        /*0070*/    STG.E desc[UR4][R2.64], R8 ;
        /*0080*/    EXIT ;
.L_x_2:
        /*0090*/    BRA `(.L_x_2);
"""


@pytest.mark.parametrize(
    ("opcode", "times", "length"), [("HMMA", 1, 4), ("HMMA", 2, 6), ("HMMA", 3, 10), ("STG", 1, 7)]
)
def test_a_round_is_the_shortest_loop_with_its_instructions(opcode, times, length):
    assert Kernel(LISTING).round_length(opcode, times) == length


@pytest.mark.parametrize(
    ("size", "step", "conflicts"),
    [(4, 4, 0), (4, 0, 0), (4, 8, 1), (4, 128, 31), (16, 16, 0), (16, 144, 0), (16, 128, 28)],
)
def test_bank_conflicts(size, step, conflicts, shim):
    addresses = (ctypes.c_size_t * 32)(*(1024 + lane * step for lane in range(32)))
    assert _c_api.core().bs_shim_bank_conflicts(addresses, size) == conflicts


@pytest.mark.parametrize("result", RESULTS["step"])
@pytest.mark.parametrize(
    "layer",
    [
        Layer("persistent", ChannelMap.grouped(64, 64, 4), (3, 3), (14, 16)),
        Layer("persistent", ChannelMap.random(64, 64, 16, 0.5), (3, 3), (19, 23), stride=2),
        Layer("depthwise", ChannelMap.depthwise(144), (3, 3), (14, 9)),
    ],
)
def test_each_byte_moves_once_and_no_bank_is_in_conflict(layer, result, shim):
    shim.set(multiprocessors=2)
    launches, least = count_launches(layer, 8, result), least_bytes(layer, 8, result)
    assert f" on {layer.name}:" in last_cuda_choice()
    assert least <= 32 * sum(launch["memory_sectors"] for launch in launches) < 1.15 * least
    assert not any(launch["bank_conflicts"] for launch in launches)


def test_a_layer_that_fills_its_tiles_issues_only_useful_products(shim):
    layer = Layer("whole", ChannelMap.grouped(64, 64, 2), (3, 3), (56, 16))
    shim.set(multiprocessors=2)
    *_, launch = count_launches(layer, 4, "y")
    rounds = [row for own in launch["multiprocessors"] for scheduler in own["schedulers"] for row in scheduler]
    assert sum(products * times for products, *_, times in rounds) * 2 * 16 * 8 * 16 == 4 * layer.flops
