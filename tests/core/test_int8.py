"""The int8 kernels against an integer reference, on every instruction set that the build can run."""

import dataclasses
import zlib

import numpy as np
import pytest

from blocksparse import core
from blocksparse.core import Int8Convolution, Quantized, _c_api, from_quads, to_quads
from blocksparse.core._int8 import _tensor, core_window
from blocksparse.lut import QuadBlocks, Window
from tests.guarded import guarded
from tests.int8_oracle import activate, dequantize, quantize, sums_of
from tests.oracle import ACTIVATIONS


def pytest_generate_tests(metafunc):
    if "int8_isa" in metafunc.fixturenames:  # not at import, which comes before --core-library has taken effect
        metafunc.parametrize("int8_isa", core.available_int8_isas(), indirect=True)


@pytest.fixture
def int8_isa(request):
    core.force_int8_isa(request.param)
    yield request.param
    core.force_int8_isa(None)


def random_window(rng):
    rank = rng.choice([1, 2, 2, 2, 3])
    while True:
        size = rng.choice([1, 1, 2, 3, 3, 3, 5] if rank < 3 else [1, 2, 3], rank)
        strides, dilations = rng.choice([1, 1, 1, 2, 2, 3], rank), rng.choice([1, 1, 1, 2, 5], rank)
        padding = ["valid", "same", "half", "half", rng.integers(-1, 5, (rank, 2))][rng.integers(5)]
        image = tuple(rng.integers(1, {1: 150, 2: 17, 3: 6}[rank], rank).tolist())
        try:
            window = Window(size, strides, dilations, padding)
            window.on(image)
        except ValueError:  # the filter does not fit
            continue
        if all(
            length + min(before, 0) + min(after, 0) > 0
            for length, (before, after) in zip(image, window.padding_on(image), strict=True)
        ):
            return window, image


def random_layer(rng):
    window, size = random_window(rng)
    groups, inputs, outputs = [
        (1, rng.choice([1, 3, 4, 9, 37, 70]), rng.choice([1, 4, 7, 18])),
        (1, 360 // window.taps + 1, 6),  # several chunks
        (rng.choice([2, 3, 12]), rng.choice([1, 2, 5, 8]), rng.choice([1, 2, 3])),
        (rng.choice([1, 4, 7, 45]), 1, 1),
    ][rng.integers(4)]
    shape = (groups * outputs, inputs, *window.filter_size)
    weights = rng.normal(0, rng.choice([8, 40, 200]), shape).round().clip(-128, 127).astype(np.int8)
    kept = rng.random((shape[0], -(-inputs // 4), *shape[2:])) < rng.choice([0.05, 0.5, 1])
    images = rng.integers(0, 256, (rng.integers(1, 4), groups * inputs, *size), np.uint8)
    return weights * kept.repeat(4, 1)[:, :inputs], int(groups), window, images


def reference(images, weights, groups, window, zero_point):
    return sums_of(
        images, weights, groups, window.strides, window.dilations, window.padding_on(images.shape[2:]), zero_point
    )


def in_quads(images, rng):
    """The spare channels hold anything."""
    spare = rng.integers(0, 256, (len(images), -images.shape[1] % 4, *images.shape[2:]), np.uint8)
    whole = np.concatenate([images, spare], 1)
    return guarded(np.moveaxis(whole.reshape(len(images), -1, 4, *images.shape[2:]), (1, 2), (0, -1)))


def exact_sums(weights, groups, window, images, zero_point, rng, threads=1):
    """Through a float32 result, which holds them exactly up to 2^24, and else rounded once."""
    want = reference(images, weights, groups, window, zero_point)
    layer = Int8Convolution(QuadBlocks.of(weights, groups), window, Quantized(1, zero_point), None)
    out = guarded(np.full(want.shape, np.nan, np.float32))
    np.testing.assert_array_equal(layer.run(in_quads(images, rng), out=out, threads=threads), want.astype(np.float32))


@pytest.mark.parametrize("seed", range(40))
def test_sums_are_exact(int8_isa, seed):
    rng = np.random.default_rng(seed)
    exact_sums(*random_layer(rng), int(rng.choice([0, 128, 255, 17])), rng, threads=int(rng.integers(1, 4)))


@pytest.mark.parametrize("values", [[127], [-128], [-127], [127, -128], [64, 65], [32], [-32, -33], [255], [-255, 254]])
@pytest.mark.parametrize("groups", [1, 48])
def test_sums_never_saturate(int8_isa, values, groups):
    rng = np.random.default_rng(0)
    weights, images = rng.choice(values, (48, 48 // groups, 3, 3)), np.full((1, 48, 3, 4), 255, np.uint8)
    exact_sums(weights, groups, Window((3, 3), padding="same"), images, 0, rng)


def test_the_largest_sum_fits_32_bits():
    weights, images = np.full((1, 65_792, 1), -128), np.full((1, 65_792, 1), 255, np.uint8)
    exact_sums(weights, 1, Window(1), images, 0, np.random.default_rng(0))
    with pytest.raises(ValueError, match="could pass 32 bits"):
        QuadBlocks.of(np.full((1, 65_796, 1), -128))


@pytest.mark.parametrize("seed", range(28))
def test_results_are_within_one_step(int8_isa, seed):
    rng = np.random.default_rng(100 + seed)
    weights, groups, window, images = random_layer(rng)
    source, result, other, inner = (
        Quantized(float(np.float32(rng.uniform(0.02, 0.06))), int(rng.integers(256))) for _ in range(4)
    )
    sums = reference(images, weights, groups, window, source.zero_point)
    along = (-1, *[1] * window.rank)
    scale = (rng.uniform(0.5, 2, len(weights)) * 2 / source.scale / (sums.std() + 1)).astype(np.float32)
    bias, residual = rng.standard_normal(len(weights), np.float32), rng.integers(0, 256, sums.shape, np.uint8)
    rounds, adds, gives_floats = rng.random(3) < (0.5, 0.5, 0.25)
    activation = [*ACTIVATIONS][seed % len(ACTIVATIONS)]
    layer = Int8Convolution(
        QuadBlocks.of(weights, groups),
        window,
        source,
        None if gives_floats else result,
        scale=scale,
        bias=bias,
        sums=inner if rounds else None,
        residual=other if adds else None,
        activation=activation,
        negative_slope=0.3,
    )
    quads = in_quads(residual, rng)
    out = None if gives_floats else quads if adds else guarded(np.full_like(quads, 77))  # the residual is overwritten
    got = layer.run(in_quads(images, rng), quads if adds else None, out=out, threads=2)

    # A value within float32's error of a tie may round either way.
    answers = []
    for nudge in -1e-4, 1e-4:
        values = sums * source.scale * scale.astype(np.float64).reshape(along) + bias.reshape(along)
        values = dequantize(quantize(values + nudge, inner), inner) if rounds else values
        values = activate(values + adds * dequantize(residual, other), activation, 0.3)
        answers += [values] if gives_floats else [quantize(values + own, result) for own in (-1e-4, 1e-4)]
    got = got if gives_floats else from_quads(got, len(weights))
    assert (np.abs(got - np.array(answers)).min(0) <= (1e-4 if gives_floats else 0)).all()


@pytest.mark.parametrize("zero_point", [0, 1, 128])
def test_halves_round_to_even_before_the_zero_point_is_added(int8_isa, zero_point):
    images = np.arange(256, dtype=np.uint8).reshape(1, 1, -1)
    layer = Int8Convolution(
        QuadBlocks.of(np.ones((1, 1, 1), int)), Window(1), Quantized(1, 9), Quantized(2, zero_point)
    )
    assert (from_quads(layer.run(to_quads(images)), 1) == quantize(images - 9.0, (2, zero_point))).all()


def test_huge_values_saturate(int8_isa):
    layer = Int8Convolution(
        QuadBlocks.of(np.array([[[127]], [[-127]]])), Window(1), Quantized(1e15), Quantized(1e-15, 7)
    )
    assert from_quads(layer.run(to_quads(np.array([[[0, 255]]], np.uint8))), 2).tolist() == [[[7, 255], [7, 0]]]


def test_threads_share_the_outputs_of_a_small_image(int8_isa):
    rng = np.random.default_rng(0)
    weights, images = rng.integers(-60, 60, (90, 44, 3, 3)), rng.integers(0, 256, (1, 44, 7, 7), np.uint8)
    layer = Int8Convolution(QuadBlocks.of(weights), window := Window((3, 3), padding="same"), Quantized(1), None)
    assert "1 tiles in 3 tasks on 3 threads" in layer.explain(to_quads(images), threads=3)
    exact_sums(weights, 1, window, images, 3, rng, threads=3)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 7, 5, 9), (3, 8, 70), (0, 3, 2), (1, 3, 130, 131)])
def test_the_layout_in_quads(int8_isa, dtype, shape):
    images = guarded(np.random.default_rng(0).integers(0, 256, shape, np.uint8).view(dtype))
    quads = to_quads(images)
    for channel in range(shape[1]):
        assert (
            quads[channel // 4, ..., channel % 4] == images[:, channel].astype(int) + 128 * (dtype is np.int8)
        ).all()
    np.testing.assert_array_equal(from_quads(guarded(quads), shape[1], dtype), images, strict=True)


@pytest.mark.parametrize("seed", range(8))
def test_max_pool(int8_isa, seed):
    rng = np.random.default_rng(seed)
    window, size = random_window(rng)
    images = rng.integers(0, 256, (2, channels := int(rng.choice([3, 50])), *size), np.uint8)
    picks = np.eye(window.taps, dtype=int).reshape(-1, 1, 1, *window.filter_size).repeat(channels, 1)
    want = np.max([reference(images, pick, channels, window, 0) for pick in picks], 0)
    quads, out = in_quads(images, rng), in_quads(np.full(want.shape, 77, np.uint8), rng)
    _c_api.core().bs_int8_max_pool(core_window(window), _tensor(quads), _tensor(out), _c_api.Threads())
    np.testing.assert_array_equal(from_quads(out, channels), want)


def test_bad_calls_are_refused():
    blocks, quads = QuadBlocks.of(np.ones((5, 6, 3), int)), np.zeros((2, 1, 9, 4), np.uint8)
    layer = Int8Convolution(blocks, Window(3), Quantized(1), Quantized(1), residual=Quantized(1))
    assert layer.run(quads[:, :0].copy()).shape == (2, 0, 7, 4)
    spare = dataclasses.replace(blocks, weights=np.ones_like(blocks.weights))
    for message, call in {
        "6 channels in 2 quads, got 1": lambda: layer.run(quads[:1]),
        "must be uint8": lambda: layer.run(quads.view(np.int8)),
        "must fit in the image": lambda: layer.run(quads[:, :, :2].copy()),
        r"the residual must have the shape \(2, 1, 7, 4\)": lambda: layer.run(quads, quads),
        "must not overlap": lambda: layer.run(quads, out=quads.reshape(-1)[:56].reshape(2, 1, 7, 4)),
        "3 taps, but the window 2": lambda: Int8Convolution(blocks, Window(2), Quantized(1), None),
        "must be a positive number": lambda: Int8Convolution(blocks, Window(3), Quantized(np.nan), None).run(quads),
        "from 0 to 255": lambda: Int8Convolution(blocks, Window(3), Quantized(1, -1), None).run(quads),
        "channels that the input lacks": lambda: Int8Convolution(spare, Window(3), Quantized(1), None).run(quads),
        "this processor runs": lambda: core.force_int8_isa("amx"),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_damaged_tables_are_refused_or_safe():
    rng = np.random.default_rng(0)
    blocks = QuadBlocks.of(rng.integers(-9, 9, (5, 8, 3)) * (rng.random((5, 1, 3)) < 0.6))
    words, quads, accepted = np.frombuffer(blocks.to_bytes(), np.uint32), guarded(np.zeros((2, 1, 9, 4), np.uint8)), 0
    place = int(words[4])  # of the checksum
    for attempt in range(400):
        damaged = words.copy()
        damaged[rng.integers(len(words))] ^= np.uint32(1 << rng.choice([0, 1, 2, 16, 17, 31]))
        if is_sealed := attempt % 4:
            damaged[place] = zlib.crc32(np.delete(damaged, place))

        class Damaged:
            weights, to_bytes = blocks.weights, damaged.tobytes

        try:
            Int8Convolution(Damaged, Window(3), Quantized(1), Quantized(1)).run(quads)
        except ValueError:
            continue
        accepted += 1
        assert is_sealed
    assert 0 < accepted < 100
