"""Filters that a transform would spoil, masked ones and those of one sign, get plain sums. No others do."""

import numpy as np
import pytest

from blocksparse.core import CorePlan, PreparedWeights
from blocksparse.lut import ChannelMap
from tests.cases import DTYPES, make_plan
from tests.core.algorithms import on_algorithms
from tests.oracle import answer

WINOGRAD = ("winograd-1d", "winograd-2d")
GROUPS = ChannelMap.grouped(32, 32, 2)
each_direction = pytest.mark.parametrize("pass_name", ["fprop", "bprop"])


def centred(channel_map=GROUPS, taps=3, size=(12, 12), **options):
    return CorePlan(make_plan(channel_map, (taps,) * len(size), size, "half", **options))


def random_arrays(plan, pass_name, dtype="float32"):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(DTYPES[dtype]) for shape in plan.shapes(pass_name, 2)[:2]]


def speckled(images):
    return np.abs(images) * (np.random.default_rng(1).random(images.shape) < 0.004)


def channels_of(plan, pass_name):
    """The source and the result of each pair, in the filter's order."""
    return plan.plan.channel_map.pair_channels()[:: 1 if pass_name == "fprop" else -1]


def is_transformed(plan, pass_name, *arrays, **options):
    got, plain = plan.run(pass_name, *arrays, **options), plan.run(pass_name, *arrays, algorithm="direct")
    return bool((np.abs(got - plain) > 0).any())


def raster_mask(plan, kind):
    """Pairs by taps. In the centre, a pair's colours decide, as in PixelCNN."""
    inputs, outputs = (channels[:, None] for channels in plan.plan.channel_map.pair_channels())
    after_centre = np.arange(taps := plan.plan.geometry.taps) - taps // 2
    centre = {"A": False, "B": True, "A by colour": inputs % 3 < outputs % 3}.get(kind, inputs % 3 <= outputs % 3)
    spared = {"some outputs": outputs != 5, "some inputs": inputs % 4 == 0}.get(kind, False)
    return np.broadcast_to((after_centre < 0) | (after_centre == 0) & centre | spared, (len(inputs), taps))


@on_algorithms(None, *WINOGRAD)
@each_direction
@pytest.mark.parametrize("kind", ["A", "B", "A by colour", "B by colour", "some outputs", "some inputs"])
def test_what_a_mask_hides_moves_no_bit(pass_name, kind):
    for taps, size, dtype in (3, (12, 12), "float32"), (5, (12, 12), "bfloat16"), (3, (3, 12, 6), "float32"):
        plan = centred(taps=taps, size=size)
        source, weights = random_arrays(plan, pass_name, dtype)
        weights[~raster_mask(plan, kind).ravel()] = 0
        later = np.zeros(source.shape, bool)
        middle, half = np.prod(size) // 2 + 3, later.reshape(2, -1, 32)
        half[:, slice(middle, None) if pass_name == "fprop" else slice(middle)] = True
        if kind.startswith("some") and (kind == "some inputs") == (pass_name == "fprop"):
            later &= np.arange(32) % 4 != 0 if pass_name == "fprop" else np.arange(32) == 5
        spared = answer(plan.plan, pass_name, later * 1.0, (weights != 0) * 1.0) == 0
        spoilt = np.where(later, 1e8, source).astype(source.dtype)
        for prepared in None, PreparedWeights():
            clean, got = (plan.run(pass_name, own, weights, prepared=prepared) for own in (source, spoilt))
            np.testing.assert_array_equal(got[spared], clean[spared])


@on_algorithms(*WINOGRAD)
@pytest.mark.parametrize("tap", range(9))
def test_a_single_masked_tap_counts(tap):
    plan = centred()
    source, weights = random_arrays(plan, "fprop")
    weights[tap::9] = -0.0
    assert not is_transformed(plan, "fprop", source, weights)


@on_algorithms(None, *WINOGRAD)
@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_rows_that_the_loss_leaves_out_stay_out_of_the_gradient_of_a_masked_filter(channels_last, is_mirrored):
    plan = centred()
    images, gradient = random_arrays(plan, "updat")
    spoilt, step = images.copy(), -1 if is_mirrored else 1
    spoilt[1, ::step][7:], gradient[1, ::step][7:] = 1e8, 0
    as_laid_out = np.asarray if channels_last else lambda own: np.ascontiguousarray(np.moveaxis(own, -1, 1))
    clean, got = (
        plan.run("updat", as_laid_out(own), as_laid_out(gradient), channels_last=channels_last).reshape(-1, 3, 3)
        for own in (images, spoilt)
    )
    np.testing.assert_array_equal(got[:, ::step][:, :2], clean[:, ::step][:, :2])


@on_algorithms(None, *WINOGRAD)
@each_direction
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("signs", [[1] * 32, [-1] * 32, [1, -1] * 16, [0] * 31 + [1]], ids=["+", "-", "+-", "one"])
def test_a_filter_of_one_sign_keeps_signs_and_zeros(pass_name, dtype, signs):
    plan, signs = centred(), np.array(signs)
    source, weights = random_arrays(plan, pass_name, dtype)
    of_weights = np.repeat(signs[channels_of(plan, pass_name)[1]], 9)
    weights = np.where(of_weights, of_weights * (np.abs(weights) + 0.1), weights).astype(weights.dtype)
    source = speckled(source).astype(source.dtype)
    want = np.sign(answer(plan.plan, pass_name, source, weights))[..., signs != 0]
    prepared = PreparedWeights()
    for own in None, prepared, prepared:
        got = plan.run(pass_name, source, weights, prepared=own).astype(float)
        np.testing.assert_array_equal(np.sign(got)[..., signs != 0], want)
    assert prepared.packings == 1


@on_algorithms(*WINOGRAD)
@each_direction
def test_each_call_without_prepared_weights_looks_again(pass_name):
    plan = centred()
    source, weights = random_arrays(plan, pass_name)
    for values, is_mixed in (weights.copy(), True), (np.abs(weights), False), (weights.copy(), True):
        weights[:] = values
        assert is_transformed(plan, pass_name, source, weights) == is_mixed


@on_algorithms(*WINOGRAD)
@each_direction
def test_dead_channels_and_scattered_zeros_keep_the_transform(pass_name):
    plan = centred(ChannelMap.grouped(64, 64, 1))
    source, weights = random_arrays(plan, pass_name)
    sources, results = (np.repeat(own, 9) for own in channels_of(plan, pass_name))
    weights[(sources < 3) | (results < 3) | (np.random.default_rng(2).random(weights.size) < 0.8)] = 0
    assert is_transformed(plan, pass_name, source, weights)


@on_algorithms(None, *WINOGRAD)
def test_a_sample_without_a_gradient_keeps_the_transform():
    plan = centred(size=(28, 28))
    images, gradient = random_arrays(plan, "updat")
    gradient[0] = 0
    assert is_transformed(plan, "updat", images, gradient)


@each_direction
@pytest.mark.parametrize(
    ("algorithm", "size", "options", "channels_last", "dtype"),
    [
        ("winograd-2d", (11, 9), {}, True, "float32"),
        ("winograd-2d", (12, 9), {"strides": 2}, True, "float32"),
        ("winograd-2d", (11, 9), {"dilations": 2}, True, "float16"),
        ("winograd-1d", (11, 9), {}, False, "float32"),
        ("winograd-1d", (3, 9, 5), {}, True, "bfloat16"),
    ],
    indirect=["algorithm"],
)
def test_a_short_filter_of_one_sign_gets_plain_sums_alone(
    isa, algorithm, pass_name, size, options, channels_last, dtype
):
    """As many are by chance, in a finely pruned layer. Its channel follows a wide block's, and two blocks feed it."""
    blocks = [(range(32), range(32)), ([0], [32]), ([31], [32]), ([32], [0]), ([32], [31])]
    plan = centred(ChannelMap(blocks), size=size, **options)
    source, weights = random_arrays(plan, pass_name, dtype)
    is_short = np.repeat(channels_of(plan, pass_name)[1] == 32, plan.plan.geometry.taps)
    weights[is_short] = np.abs(weights[is_short]) + 0.1
    source[..., [0, 31]] = np.abs(source[..., [0, 31]]) * (source[..., [0, 31]] > 2)
    want = answer(plan.plan, pass_name, source, weights)

    def run(**more):
        arrays = {"source": source, **more}
        if not channels_last:
            arrays |= {n: np.ascontiguousarray(np.moveaxis(a, -1, 1)) for n, a in arrays.items() if np.ndim(a) > 1}
        got = plan.run(pass_name, arrays.pop("source"), weights, channels_last=channels_last, threads=3, **arrays)
        return (got if channels_last else np.moveaxis(got, 1, -1)).astype(float)

    got, tolerance = run(), 1e-3 if dtype == "float32" else 2e-2
    np.testing.assert_array_equal(np.sign(got[..., 32]), np.sign(want[..., 32]))
    np.testing.assert_allclose(got, want, tolerance, tolerance)
    if dtype == "float32":  # the others round the difference away
        assert (got != run(algorithm="direct"))[..., :32].any()

    rng = np.random.default_rng(3)
    scale, bias, residual = (rng.standard_normal(own).astype(source.dtype) for own in (33, 33, want.shape))
    want = want * scale.astype(float) + bias.astype(float) + residual.astype(float)
    got = run(scale=scale, bias=bias, residual=residual, activation="leaky_relu")
    np.testing.assert_allclose(got, np.maximum(want, 0.2 * want), tolerance, tolerance)
