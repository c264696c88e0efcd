"""The call descriptor: its size, strides, checks and allocator, and what the core makes of its weights."""

import ctypes
from functools import partial

import numpy as np
import pytest

from blocksparse.core import CorePlan
from blocksparse.core._c_api import Allocator, Call, core, make_call, scratch_bytes
from blocksparse.lut import ChannelMap
from tests import folding
from tests.cases import DTYPES, PASSES, make_plan
from tests.oracle import answer

LAYER = make_plan(ChannelMap.banded(6, 10, 2), (3, 2), (5, 4))
RNG = np.random.default_rng(0)
# Small whole numbers, whose sums are exact.
IMAGES, WEIGHTS = (RNG.integers(-2, 3, shape).astype(np.float32) for shape in ((2, 5, 4, 6), LAYER.weight_count))
WANTED = answer(LAYER, "fprop", IMAGES, WEIGHTS)
THREE_RESULTS = np.zeros((3, *WANTED.shape[1:]), "f4")


def call_of(pass_name="fprop", channels_last=True, **arrays):
    """With the arrays' own strides. It holds them, so that its addresses stay valid."""
    call = make_call(pass_name, channels_last)
    call.arrays = arrays
    for name, array in arrays.items():
        call.set_tensor(name, array.dtype, array.shape, array.ctypes.data)
        if not array.flags.c_contiguous:
            tensor = getattr(call, name)
            tensor.has_strides, tensor.strides = True, tuple(stride // array.itemsize for stride in array.strides)
    return call


def good_call(**changes):
    return call_of(**{"source": IMAGES, "operand": WEIGHTS, "result": np.full(WANTED.shape, np.nan, "f4")} | changes)


def execute(call, layer=LAYER):
    plan = CorePlan(layer)
    core().bs_run(plan.handle, call)
    return call.arrays["result"]


def run(layer, pass_name, source, operand, epsilon=0, prepared=None, **vectors):
    result = np.full(CorePlan(layer).shapes(pass_name, len(source))[2], np.nan, source.dtype)
    call = call_of(pass_name, source=source, operand=operand, result=result, **vectors)
    call.epsilon, call.prepared = epsilon, prepared and prepared.handle
    return execute(call, layer)


def test_fields_beyond_the_structs_size_count_as_zero():
    call = good_call(bias=np.ones(10, np.float32))
    call.activation, call.backend, call.struct_size = 99, 99, Call.vectors.offset
    np.testing.assert_array_equal(execute(call), WANTED)


@pytest.mark.parametrize("pass_name", PASSES)
@pytest.mark.parametrize("listed_last", [True, False])
@pytest.mark.parametrize("stored_last", [True, False])
def test_strides_give_the_order_in_memory(pass_name, listed_last, stored_last):
    def viewed(array):
        if array.ndim == 1:
            return array
        stored = array if stored_last else np.moveaxis(np.moveaxis(array, -1, 1).copy(), 1, -1)
        return stored if listed_last else np.moveaxis(stored, -1, 1)

    *inputs, shape = CorePlan(LAYER).shapes(pass_name, 2)
    source, operand = (RNG.integers(-2, 3, own).astype(np.float64) for own in inputs)
    arrays = {"source": source, "operand": operand, "result": np.full(shape, np.nan)}
    got = execute(call_of(pass_name, listed_last, **{name: viewed(array) for name, array in arrays.items()}))
    np.testing.assert_allclose(got, viewed(answer(LAYER, pass_name, source, operand)), atol=1e-12)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"source": np.zeros((2, 5, 8, 6), "f4")[:, :, ::2]}, r"input must be contiguous, .* \(240, 48, 12, 1\)"),
        ({"source": np.moveaxis(np.zeros((2, 6, 5, 4), "f4"), 1, -1)}, "must lie in memory as the other images do"),
        ({"operand": WEIGHTS[::-1]}, "filter must be contiguous"),
        ({"operand": WEIGHTS.astype("f8")}, "filter must be float32, as input is, got float64"),
        ({"result": np.zeros((3, 5, 4, 10), "f4")}, r"the result must have shape \(2, 5, 4, 10\)"),
        ({"residual": np.zeros((1, 5, 4, 10), "f4")}, r"residual must have shape \(2, 5, 4, 10\)"),
        ({"residual": np.zeros((2, 5, 4, 10), "f2")}, "residual must be float32"),
        ({"scale": np.zeros(6, "f4")}, "scale must be a vector of 10 elements"),
        ({"gamma": np.zeros(10, "f4"), "mean": np.zeros(10, "f4")}, "needs both its mean and its variance"),
        ({"result": THREE_RESULTS[:2], "residual": THREE_RESULTS[1:]}, "must not overlap residual"),
        (
            {"pass_name": "updat", "operand": WANTED.astype("f4"), "result": WEIGHTS.copy(), "bias": np.zeros(10)},
            "updat takes no epilogue",
        ),
    ],
)
def test_bad_tensors_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        execute(good_call(**changes))


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("struct_size", 8, "struct_size must be from"),
        ("struct_size", ctypes.sizeof(Call) + 8, "struct_size must be from"),
        ("pass_", 3, "pass must be from 0 to 2"),
        ("axes", 2, "axes must be from 0 to 1"),
        ("activation", 7, "activation must be from 0 to 6"),
        ("backend", 2, "there is no back end 2"),
        pytest.param("scratch", IMAGES.ctypes.data, "bytes of scratch, got 0", id="scratch without a size"),
        ("source.given", 0, "the call lacks its input"),
        ("source.dtype", 4, "input has no valid dtype"),
        ("source.rank", 9, "input cannot have rank 9"),
        ("source.rank", -1, "input must have a known shape"),
        ("source.shape", (-2, 5, 4, 6), "cannot have a negative size"),
        ("source.shape", (2**62, 5, 4, 6), "must have at most"),
        ("source.data", None, "input has a null pointer"),
        pytest.param("source.data", IMAGES.ctypes.data + 1, "not aligned", id="odd address"),
        ("threads.count", -1, "must not be negative"),
        ("threads.count", 2, "no submit function"),
        ("allocator.allocate", 1, "needs both its functions"),
    ],
)
def test_bad_fields_are_refused(path, value, message):
    call, (owner, _, name) = good_call(), path.rpartition(".")
    setattr(getattr(call, owner) if owner else call, name, value)
    with pytest.raises(ValueError, match=message):
        execute(call)


def test_scratch_comes_from_the_callers_allocator_and_goes_back():
    live, sizes = {}, []

    def allocate(_, size):
        memory = np.full(size, 0xFF, np.uint8)
        live[memory.ctypes.data] = memory
        sizes.append(size)
        return memory.ctypes.data

    def allocator_of(allocate):
        functions = (
            ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(allocate),
            ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(lambda _, address: live.pop(address)),
        )
        return Allocator(None, *(ctypes.cast(function, ctypes.c_void_p) for function in functions)), functions

    call, plan = good_call(scale=np.ones(10, np.float16)), CorePlan(LAYER)
    call.allocator, _functions = allocator_of(allocate)
    np.testing.assert_array_equal(execute(call), WANTED)
    assert not live and sum(sizes) == scratch_bytes(plan.handle, call)
    call.allocator, _functions = allocator_of(lambda *_: None)
    with pytest.raises(MemoryError, match="no room for"):
        execute(call)


@pytest.mark.parametrize("seed", range(16))
def test_a_batch_norm_is_folded_once(seed):
    folding.check_batch_norm(partial(run, folding.LAYER), PASSES[seed // 4 % 2], list(DTYPES)[seed % 4], seed)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_float32_filter_is_rounded_to_the_nearest(dtype):
    folding.check_rounding(lambda layer: CorePlan(layer).run, dtype)


def test_every_word_of_the_weights_changes_their_hash():
    plan, weights, bias, hashes = CorePlan(LAYER), WEIGHTS.copy(), np.zeros(10, np.float32), set()

    def add_hash(**vectors):
        core().bs_hash_weights(plan.handle, good_call(operand=weights, **vectors), value := ctypes.c_uint64())
        hashes.add(value.value)

    for vectors in ({}, {}, {"bias": bias}, {"scale": bias}):
        add_hash(**vectors)
    assert len(hashes) == 3
    for words in (weights.view(np.uint32), bias.view(np.uint32)):
        for index in range(len(words)):
            words[index] ^= 1 << index % 32
            add_hash(bias=bias)
    assert len(hashes) == 3 + len(weights) + len(bias)
