"""`blocksparse.BlocksparseDeconv`: its attributes, its call and its NumPy references."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given

from blocksparse import BlocksparseDeconv, CudnnRule
from tests.tensorflow import oracle
from tests.tensorflow.oracle import BAD_INPUT, assert_all_close, full, normal, value_and_gradients

BLOCKS = [([0, 1], [0, 1, 2]), ([1], [4])]


@oracle.quick(20)
@given(oracle.cases(symmetric=True))
def test_the_op_and_its_references_match_stock_ops(case):
    padding = [before for before, _ in case.padding]
    size = [n * stride + 1 for n, stride in zip(case.image_size, case.strides, strict=True)]
    op = BlocksparseDeconv(
        case.channel_map, case.filter_size, case.image_size, size, case.strides, case.dilations, padding
    )
    F, I = case.kernel(), oracle.to_channels_first(case.images()).numpy()

    def stock(kernel, images):
        return oracle.to_channels_first(oracle.scatter(case, oracle.to_channels_last(images), kernel, padding, size))

    expected = value_and_gradients(stock, F, I)
    assert_all_close(value_and_gradients(op, F, I), expected)
    blocks, E = np.split(F, case.channel_map.pair_offsets[1:-1] * op.trs), oracle.output_gradient(expected[0].shape)
    references = op.fprop_test(blocks, I, alpha=2), op.updat_test(E, I, alpha=2), op.bprop_test(blocks, E, alpha=2)
    assert_all_close(references, [2 * value for value in expected])


def test_attributes_are_those_of_the_convolution_that_runs_the_other_way():
    op = BlocksparseDeconv(BLOCKS, (3, 4), (5, 6), strides=(2, 3))
    assert (op.C, op.K, op.overlapC, op.overlapK) == (5, 2, False, True)
    assert (op.DHW, op.MPQ, op.padding, op.flops) == ([1, 10, 18], [1, 5, 6], [0, 1, 2], 2 * 84 * 30)
    assert (op.i_shape(2), op.o_shape(2), op.f_shape(0)) == ([2, 2, 1, 5, 6], [2, 5, 1, 10, 18], [2, 3, 3, 4])
    assert op.BCK == [[[0, 1, 2], [0, 1]], [[4], [1]]]


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({"padding": "VALID", "dilates": (2, 3)}, [1, 9, 12]),
        ({"strides": (3,)}, [1, 5, 18]),
        ({"strides": (1, 2, 3), "padding": (2,)}, [1, 12, 16]),
        ({"strides": 2, "padding": 1}, [1, 10, 12]),
    ],
)
def test_the_default_size_counts_dilation_and_lines_tuples_up_on_the_right(options, size):
    assert BlocksparseDeconv(BLOCKS, (3, 3), (5, 6), **options).o_shape(1)[2:] == size


@pytest.mark.parametrize("shape", [None, [None] * 4])
def test_an_input_whose_shape_is_known_only_at_run_time(shape):
    op = BlocksparseDeconv(BLOCKS, (3, 3), (4, 5), strides=(2, 2))
    F, I = normal(op.sizeF), normal(2, 2, 4, 5)
    function = tf.function(lambda images: op(F, images), input_signature=[tf.TensorSpec(shape, tf.float64)])
    assert_all_close([function(I)], [op.fprop_test(np.split(F, [54]), I)])
    with pytest.raises(BAD_INPUT, match=r"\(4, 5\).* got \(4, 6\)"):
        function(normal(2, 2, 4, 6))


def test_the_cudnn_options_reach_the_op():
    options = {"cudnn_prefer": "autotune", "workspace_byte_limit": 9, "cudnn_rule": CudnnRule(4, 4, 1)}
    op = BlocksparseDeconv(full(8, 16), (3,), (5,), **options)
    graph = tf.function(lambda: op(tf.ones(op.sizeF), tf.ones(op.i_shape(1)))).get_concrete_function().graph
    (node,) = (node for node in graph.get_operations() if node.type == "BlocksparseFusedBprop")
    assert (node.get_attr("cudnn_prefer"), node.get_attr("workspace_byte_limit")) == (b"autotune", 9)
    assert op.routing.calls and node.get_attr("route_tables")


def test_errors_use_the_names_that_the_caller_used():
    with pytest.raises(ValueError, match=r"DHW\[0\] .* got 0"):
        BlocksparseDeconv(BLOCKS, (3,), (0,))
    with pytest.raises(ValueError, match=r"MPQ\[0\] .* got 0"):
        BlocksparseDeconv(BLOCKS, (3,), (4,), (0,))
    with pytest.raises(ValueError, match=r"padding \[0, 0, 9\] gives an output of size \[1, 1, -12\]"):
        BlocksparseDeconv(BLOCKS, (3,), (4,), padding=9)
    op = BlocksparseDeconv(BLOCKS, (1,), (4,))
    for call, kernel in ((op, np.ones(7)), (op.fprop_test, [np.ones(6), np.ones(1)])):
        with pytest.raises(ValueError, match=r"I must have shape \(N, 2, 1, 1, 4\).* got \(1, 5, 4\)"):
            call(kernel, np.ones((1, 5, 4)))
