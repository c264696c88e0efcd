"""`blocksparse.BlocksparseConv`: its attributes, its call and its NumPy references."""

import logging

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given

from blocksparse import BlocksparseConv, ChannelMap
from blocksparse.core import cuda_architectures
from tests.tensorflow import oracle
from tests.tensorflow.oracle import BAD_INPUT, RAGGED, assert_all_close, normal, value_and_gradients

PAIRS = ChannelMap.grouped(4, 6, groups=2)


def blocks_of(op, flat):
    pieces = np.split(flat, op.channel_map.pair_offsets[1:-1] * op.trs)
    return [piece.reshape(op.f_shape(block)) for block, piece in enumerate(pieces)]


@oracle.quick(30)
@given(oracle.cases(symmetric=True))
def test_the_op_and_its_references_match_stock_ops(case):
    padding = [before for before, _ in case.padding]
    op = BlocksparseConv(
        case.channel_map, case.filter_size, case.image_size, None, case.strides, case.dilations, padding
    )
    F, I = case.kernel(), oracle.to_channels_first(case.images()).numpy()

    def stock(kernel, images):
        return oracle.to_channels_first(case.expected(oracle.to_channels_last(images), kernel))

    expected = value_and_gradients(stock, F, I)
    assert_all_close(value_and_gradients(op, F, I), expected)
    blocks, E = blocks_of(op, F), oracle.output_gradient(expected[0].shape)
    references = op.fprop_test(blocks, I, alpha=2), op.updat_test(E, I, alpha=2), op.bprop_test(blocks, E, alpha=2)
    assert_all_close(references, [2 * value for value in expected])


def test_attributes():
    op = BlocksparseConv(RAGGED, (2, 3), (7, 9), strides=(2, 3), dilates=(3, 2), padding=(1, 2))
    assert (op.TRS, op.DHW, op.MPQ) == ([1, 2, 3], [1, 7, 9], [1, 3, 3])
    assert (op.strides, op.dilates, op.padding) == ([1, 2, 3], [1, 3, 2], [0, 1, 2])
    assert (op.C, op.K, op.blocks, op.trs, op.sizeF, op.flops, op.normSize) == (6, 6, 3, 6, 78, 1404, 6)
    assert (op.overlapC, op.overlapK, op.fixed_block_size) == (True, True, False)
    assert (op.i_shape(2), op.o_shape(2)) == ([2, 6, 1, 7, 9], [2, 6, 1, 3, 3])
    assert (op.f_shape(), op.f_shape(1)) == ([78], [3, 2, 2, 3])
    assert RAGGED.blocks == op.BCK
    tables = "fprop_grid", "bprop_grid", "updat_grid", "ck_lut", "mpq_lut", "dhw_lut", "norm_lut", "magic_trs"
    assert all(getattr(op, name).size for name in tables)


def test_same_pads_both_sides_so_an_even_filter_grows_the_output():
    op = BlocksparseConv(PAIRS, (4, 3), (8, 8), dilates=(1, 2))
    assert (op.padding, op.MPQ) == ([0, 2, 2], [1, 9, 8])


def test_a_lone_number_stands_for_every_axis_in_use():
    op = BlocksparseConv(PAIRS, (3, 3), (9, 9), strides=2, dilates=2, padding=1)
    assert (op.strides, op.dilates, op.padding) == ([1, 2, 2], [1, 2, 2], [0, 1, 1])


@pytest.mark.parametrize("length", [2, 9])
def test_a_given_output_size_crops_or_reads_zeros(length):
    op = BlocksparseConv(PAIRS, (3,), (10,), MPQ=(length,), strides=(2,))
    F, I = normal(op.sizeF), normal(2, 4, 10)

    def stock(kernel, images):
        dense = oracle.dense_kernel(PAIRS, (3,), kernel)
        outputs = oracle.convolve(oracle.to_channels_last(images), dense, (2,), (1,), ((1, 20),))
        return oracle.to_channels_first(outputs[:, :length])

    assert_all_close(value_and_gradients(op, F, I), value_and_gradients(stock, F, I))


@pytest.mark.parametrize("image", [(7,), (1, 7), (1, 1, 7)])
def test_the_result_has_the_rank_and_dtype_of_the_input(image):
    op = BlocksparseConv(PAIRS, (3, 3), (7,))
    F, I = normal(*op.f_shape()), normal(2, 4, *image).astype(np.float32)
    outputs, kernel_gradient, _ = value_and_gradients(op, F, I)
    assert (outputs.shape, outputs.dtype) == ((2, 6, *image), tf.float32)
    assert (kernel_gradient.shape, kernel_gradient.dtype) == (F.shape, tf.float64)
    assert_all_close([outputs], [op.fprop_test(F, I)], 1e-5)


def test_runs_in_a_function_and_in_a_session():
    op = BlocksparseConv(RAGGED, (3,), (8,), strides=(2,))
    F, I = normal(op.sizeF), normal(3, 6, 8)
    expected = value_and_gradients(op, F, I)
    assert_all_close(value_and_gradients(tf.function(lambda f, i: op(f, i)), F, I), expected)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        kernel, images = (tf.compat.v1.placeholder(tf.float64, shape) for shape in (None, [None] * 3))
        outputs = op(kernel, images)
        assert outputs.shape.as_list() == [None, 6, 4]
        gradients = tf.gradients(outputs, [kernel, images], tf.constant(oracle.output_gradient((3, 6, 4))))
        assert_all_close(session.run([outputs, *gradients], {kernel: F, images: I}), expected)


def test_gradients_match_finite_differences():
    op = BlocksparseConv(RAGGED, (2, 2), (3, 4), strides=(1, 2))
    point = [tf.constant(normal(*shape)) for shape in (op.f_shape(), op.i_shape(1))]
    assert_all_close(*tf.test.compute_gradient(op, point), 1e-9)


@pytest.mark.parametrize(
    ("weights", "shape", "static", "at_run_time"),
    [
        (35, (2, 4, 8), "36 elements, got 35", r"36 elements, got shape \(35\)"),
        (36, (2, 5, 8), r"\(N, 4, 1, 1, 8\).* got \(2, 5, 8\)", "4 channels on axis 1, got 5"),
        (36, (2, 4, 9), r"\(N, 4, 1, 1, 8\).* got \(2, 4, 9\)", r"size \(8\), .* got \(9\)"),
        (36, (2, 4, 2, 8), r"\(N, 4, 1, 1, 8\).* got \(2, 4, 2, 8\)", r"size \(1, 8\), .* got \(2, 8\)"),
        (36, (4, 8), r"\(N, 4, 1, 1, 8\).* got \(4, 8\)", "rank 3 to 5, got rank 2"),
    ],
)
def test_mismatched_tensors_give_the_expected_and_the_actual(weights, shape, static, at_run_time):
    op, F, I = BlocksparseConv(PAIRS, (3,), (8,)), tf.zeros(weights), tf.zeros(shape)
    with pytest.raises(ValueError, match=static):
        op(F, I)
    with pytest.raises(tf.errors.InvalidArgumentError, match=at_run_time):
        tf.function(lambda f, i: op(f, i), input_signature=[tf.TensorSpec(None)] * 2)(F, I)


def test_other_bad_tensors():
    op = BlocksparseConv(PAIRS, (2, 3), (8,))
    with pytest.raises(ValueError, match="I must be float32, float16, bfloat16 or float64, got int32"):
        op(tf.zeros(op.sizeF), tf.zeros(op.i_shape(1), tf.int32))
    with pytest.raises(ValueError, match=r"enough axes for a result of image size \(1, 2, 8\)"):
        op(tf.zeros(op.sizeF), tf.zeros((1, 4, 8)))
    with pytest.raises(ValueError, match="each of 2 blocks, got 1"):
        op.collapse_filter([np.zeros(op.f_shape(0))])
    with pytest.raises(ValueError, match=r"block 1 must have shape \[3, 2, 2, 3\], got \[5\]"):
        op.collapse_filter([np.zeros(op.f_shape(0)), np.zeros(5)])
    with pytest.raises(ValueError, match="E must have the batch size of I, 1, got 2"):
        op.updat_test(np.zeros(op.o_shape(2)), np.zeros(op.i_shape(1)))


@pytest.mark.parametrize(
    "argument",
    [
        {"TRS": (1, 1, 1, 1)},
        {"DHW": (2.5,)},
        {"MPQ": (0,)},
        {"strides": (0,)},
        {"dilates": (-1,)},
        {"padding": "FULL"},
        {"padding": (2**40,)},
        {"cudnn_prefer": "quickest"},
        {"workspace_byte_limit": -1},
    ],
    ids=str,
)
def test_a_bad_argument_is_named(argument):
    with pytest.raises(BAD_INPUT, match=next(iter(argument))):
        BlocksparseConv(PAIRS, **{"TRS": (3,), "DHW": (8,)} | argument)


def test_debug_logs_the_plan_and_each_kernel_once(caplog):
    with caplog.at_level(logging.INFO, "blocksparse"):
        for debug in (False, True):
            op = BlocksparseConv(PAIRS, (3,), (8,), debug=debug)
            for _ in range(2):
                op(tf.zeros(op.sizeF), tf.zeros(op.i_shape(2)))
    plan, routes, *kernels = (record.message for record in caplog.records if record.name == "blocksparse")
    assert "2 blocks" in plan and "fprop_grid" in plan and "own kernels" in routes
    gpu = ", GPU" if tf.config.get_visible_devices("GPU") else ", if there were an H100"
    assert [line.split(" on ")[0] for line in kernels] == [
        f"batch 2, float32{device}: {name}"
        for device in (["", gpu] if cuda_architectures() else [""])
        for name in ("fprop", "bprop", "updat")
    ]
