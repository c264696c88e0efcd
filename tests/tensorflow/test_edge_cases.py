"""Faults that users of other convolution libraries have met. Mismatched tensors and damaged plans have their tests
beside those of the raw ops, the op object and the layer."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import blocksparse
from blocksparse import ChannelMap
from blocksparse.layers import BlocksparseConv, BlocksparseConvTranspose
from tests.tensorflow import oracle
from tests.tensorflow.oracle import BAD_INPUT, assert_all_close, full, normal, value_and_gradients


@pytest.fixture(params=["traced", "any_size"])
def run(request):
    """Runs a layer with a given flat kernel, on Python's tables or on those that the core derives.

    Gives the output, the input's gradient and the kernel's gradient.
    """

    def run(channel_map, kernel_size, images, kernel, **options):
        images = tf.constant(images)
        layer = BlocksparseConv(channel_map, kernel_size, use_bias=False, dtype=images.dtype.name, **options)
        layer.build((None,) * images.shape.rank)
        layer.kernel.assign(np.broadcast_to(kernel, layer.kernel.shape))
        function = tf.function(layer, autograph=False) if request.param == "traced" else layer
        with tf.GradientTape() as tape:
            tape.watch(images)
            outputs = function(images)
        seed = tf.cast(oracle.output_gradient(outputs.shape), outputs.dtype)
        return [result.numpy() for result in (outputs, *tape.gradient(outputs, [images, layer.kernel], seed))]

    return run


def stock(channel_map, images, kernel, filter_size, strides, dilations, padding):
    def convolve(x, w):
        return oracle.convolve(x, oracle.dense_kernel(channel_map, filter_size, w), strides, dilations, padding)

    return value_and_gradients(convolve, images, kernel)


def test_empty_batch(run):
    outputs, image_gradient, kernel_gradient = run(full(5, 3), (5, 6), np.zeros((0, 6, 8, 5)), 1.0)
    assert (outputs.shape, image_gradient.shape) == ((0, 2, 3, 3), (0, 6, 8, 5))
    np.testing.assert_array_equal(kernel_gradient, np.zeros(450))


def test_filter_larger_than_the_image(run):
    with pytest.raises(BAD_INPUT, match="must fit in the image"):
        run(full(1, 1), 3, np.ones((1, 2, 2, 1)), 1.0)
    with pytest.raises(ValueError, match="must fit in the image"):
        blocksparse.BlocksparseConv(full(1, 1), (3, 3), (2, 2), padding="VALID")


def test_stride_beyond_the_filter(run):
    outputs, *_ = run(full(1, 1), 1, np.arange(1.0, 17).reshape(1, 4, 4, 1), 1.0, strides=2, padding="same")
    assert outputs.ravel().tolist() == [1, 3, 9, 11]


def test_the_two_same_rules(run):
    outputs, *_ = run(full(1, 1), 3, np.ones((1, 2, 2, 1)), np.arange(9.0), strides=2, padding="same")
    op = blocksparse.BlocksparseConv(full(1, 1), (3, 3), (2, 2), strides=(2, 2))
    assert (outputs.item(), op(np.arange(9.0), np.ones((1, 1, 2, 2))).numpy().item()) == (8, 24)


def test_negative_padding_crops(run):
    outputs, *_ = run(full(1, 1), 1, np.arange(1.0, 13).reshape(1, 2, 6, 1), 1.0, padding=((0, 0), (-5, 1)))
    assert outputs[0, ..., 0].tolist() == [[6, 0], [12, 0]]


def test_negative_padding_leaves_nothing(run):
    with pytest.raises(BAD_INPUT, match="must fit in the image"):
        run(full(4, 4), (17, 13), np.ones((1, 16, 7, 4)), 3.0, strides=(25, 24), padding=(-4, -4))
    arguments = {"BCK": full(4, 4), "TRS": (17, 13), "DHW": (16, 7), "strides": (25, 24), "padding": (-4, -4)}
    with pytest.raises(ValueError, match="must fit in the image"):
        blocksparse.BlocksparseConv(**arguments)
    op = blocksparse.BlocksparseConv(**arguments, MPQ=(1, 1))
    assert op(np.full(op.sizeF, 3.0), np.ones((1, 4, 16, 7))).numpy().ravel().tolist() == [432] * 4


def test_stride_with_dilation(run):
    images, kernel = normal(1, 8, 8, 3), normal(108)
    results = run(full(3, 4), 3, images, kernel, strides=2, dilation_rate=2)
    assert results[0].shape == (1, 2, 2, 4)
    assert_all_close(results, stock(full(3, 4), images, kernel, (3, 3), (2, 2), (2, 2), [(0, 0)] * 2))


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_groups_with_stride(run, rank):
    def separately(images, kernel):
        halves = zip(tf.split(images, 2, -1), tf.split(kernel, 2), strict=True)
        geometry = (2,) * rank, (1,) * rank, [(0, 0)] * rank
        return tf.concat(
            [oracle.convolve(x, oracle.dense_kernel(full(2, 8), (3,) * rank, w), *geometry) for x, w in halves], -1
        )

    images, kernel = normal(2, *[8] * rank, 4), normal(32 * 3**rank)
    results = run(ChannelMap.grouped(4, 16, 2), 3, images, kernel, strides=2)
    assert_all_close(results, value_and_gradients(separately, images, kernel))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strides": 0}, "strides .* got 0"),
        ({"strides": 2**62}, f"strides .* got {2**62}"),
        ({"dilation_rate": 2**31 - 1}, "dilations .* limit"),
        ({"padding": 2**40}, f"padding .* got {2**40}"),
        ({"padding": 2**31 - 1}, "2147483647"),
        ({"strides": 2.5}, "strides .* got 2.5"),
    ],
    ids=str,
)
def test_absurd_geometry_is_an_error(run, options, message):
    with pytest.raises(BAD_INPUT, match=message):
        run(full(1, 1), 3, np.ones((1, 4, 4, 1)), 1.0, **options)


@pytest.mark.parametrize(
    ("kernel", "options", "expected"),
    [
        ([1, 10], {"strides": 2**31 - 1}, [21]),
        ([10], {"dilation_rate": 2**31 - 1}, [10, 20, 30, 40]),
        ([1, 10, 100], {"dilation_rate": 2**30 - 1, "padding": "same"}, [10, 20, 30, 40]),
        ([1, 10], {"strides": 2**31 - 1, "padding": 2**31 - 1}, [0, 21, 0]),
    ],
)
def test_extreme_geometry_gives_the_right_value(run, kernel, options, expected):
    outputs, *_ = run(full(1, 1), len(kernel), np.arange(1.0, 5).reshape(1, 4, 1), np.float64(kernel), **options)
    assert outputs.ravel().tolist() == expected


def test_half_precision_sums(run):
    outputs, *_ = run(full(512, 1), 1, np.full((1, 1, 1, 512), 256, np.float16), np.repeat([1.0, -1.0], 256))
    assert outputs.item() == 0


@pytest.mark.parametrize("activation", [None, "relu"])
def test_nan_reaches_what_depends_on_it_and_no_other_sample(run, activation):
    images = np.ones((3, 6, 6, 3), np.float32)
    images[1, 2, 3, 0] = images[..., 2] = np.nan
    channel_map = ChannelMap([([0], [0]), ([1], [1])], in_channels=3)
    outputs, *_ = run(channel_map, 3, images, 1.0, padding="same", activation=activation)
    assert np.isnan(outputs[1, 1:4, 2:5, 0]).all()
    assert np.isfinite(outputs[[0, 2]]).all() and np.isfinite(outputs[..., 1]).all()


def test_channels_in_no_block(run):
    images = np.ones((2, 5, 3))
    images[..., 1] = np.nan
    outputs, image_gradient, kernel_gradient = run(ChannelMap([([0, 2], [1])], 3, 3), 3, images, 1.0)
    assert (outputs == [0, 6, 0]).all() and (image_gradient[..., 1] == 0).all() and np.isfinite(kernel_gradient).all()


def test_stale_scratch_memory(run):
    images = normal(2, 9, 11, 6).astype(np.float32)
    clean = run(oracle.RAGGED, 3, images, 1.0, padding="same")
    run(oracle.RAGGED, 3, images * np.nan, np.nan, padding="same")
    for again, before in zip(run(oracle.RAGGED, 3, images, 1.0, padding="same"), clean, strict=True):
        assert np.isfinite(again).all() and again.tobytes() == before.tobytes()


def test_an_image_of_more_than_65536_tiles(run):
    images = np.random.default_rng(0).integers(-8, 8, (1, 3000, 3000, 1)).astype(np.float32)
    outputs, image_gradient, _ = run(full(1, 1), (1, 2), images, [1.0, 16.0])
    np.testing.assert_array_equal(outputs, images[:, :, :-1] + 16 * images[:, :, 1:])
    seed = np.pad(oracle.output_gradient(outputs.shape), [(0, 0), (0, 0), (1, 1), (0, 0)])
    np.testing.assert_array_equal(image_gradient, seed[:, :, 1:] + 16 * seed[:, :, :-1])


@pytest.mark.parametrize(("inputs", "size"), [(70_000, 1), (900, 7)])
def test_a_filter_index_past_16_bits(run, inputs, size):
    images, kernel = normal(1, size + 1, size + 1, inputs), normal(2 * inputs * size**2)

    def dense(x, w):
        return tf.nn.conv2d(x, tf.transpose(tf.reshape(w, (2, inputs, size, size)), (2, 3, 1, 0)), 1, "VALID")

    assert_all_close(run(full(inputs, 2), size, images, kernel), value_and_gradients(dense, images, kernel), 1e-9)


@pytest.mark.parametrize("transposed", [False, True])
def test_75_rounds_of_convolve_and_upsample_hold_only_small_tables(transposed):
    channel_map, model = ChannelMap.grouped(8, 8, 2), keras.Sequential([keras.Input((64, 64, 8))])
    mean, quarter = keras.initializers.Constant(1 / 16), keras.initializers.Constant(1 / 4)
    for _ in range(75):
        model.add(BlocksparseConv(channel_map, 2, strides=2, kernel_initializer=mean), rebuild=False)
        learned = BlocksparseConvTranspose(channel_map, 2, strides=2, kernel_initializer=quarter)
        model.add(learned if transposed else keras.layers.UpSampling2D(), rebuild=False)
    model.build((None, 64, 64, 8))
    function = tf.function(model, autograph=False).get_concrete_function(tf.TensorSpec((1, 64, 64, 8)))
    assert function.graph.as_graph_def().ByteSize() < 2**20
    np.testing.assert_array_equal(function(tf.ones((1, 64, 64, 8))), 1)


@pytest.mark.parametrize(
    "blocks",
    [[([0], [0]), block] for block in (([], [1]), ([-1], [1]), ([0.5], [1]), ([1, 1], [1]))] + [[]],
    ids=str,
)
def test_bad_maps_name_the_block(blocks):
    for construct in (lambda: BlocksparseConv(blocks, 3), lambda: blocksparse.BlocksparseConv(blocks, (3,), (8,))):
        with pytest.raises(ValueError, match="block 1" if blocks else "block"):
            construct()


@pytest.mark.large
@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
@pytest.mark.parametrize("height", [8192, 8193])
def test_2_to_the_31_elements(height, data_format):
    positions, last = height * 8192, data_format == "channels_last"
    marks = {(0, 0): 2.0, (positions - 1, 31): 3.0}  # (position, channel): the first element and the last
    images = tf.scatter_nd(
        tf.constant([[0], [32 * positions - 1]], tf.int64),
        tf.constant(list(marks.values()), tf.float16),
        tf.constant([32 * positions], tf.int64),
    )
    images = tf.reshape(images, (1, height, 8192, 32) if last else (1, 32, height, 8192))
    layer = BlocksparseConv(full(32, 1), 1, data_format=data_format, dtype="float16")
    layer.build(images.shape)
    layer.kernel.assign(np.arange(1, 33))
    with tf.GradientTape() as tape:
        tape.watch(images)
        outputs = layer(images)
    image_gradient, kernel_gradient, bias_gradient = tape.gradient(outputs, [images, *layer.weights], outputs)

    values = outputs.numpy().ravel()
    assert (values[0], values[-1], np.count_nonzero(values)) == (2, 96, 2)
    assert (kernel_gradient.numpy().tolist(), bias_gradient.numpy().tolist()) == ([4, *[0] * 30, 288], [98])
    values = np.asarray(memoryview(image_gradient)).reshape(-1)
    assert (values[0], values[-1], np.count_nonzero(values.view(np.int16))) == (2, 96 * 32, 64)
