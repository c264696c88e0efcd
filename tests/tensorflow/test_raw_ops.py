"""The three compiled ops: values, gradients of any order, shape inference, and what they do with bad calls."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from blocksparse.lut import Plan, Window
from blocksparse.tensorflow import Convolution, gradients
from blocksparse.tensorflow.library import raw_ops
from tests.tensorflow import oracle
from tests.tensorflow.oracle import BAD_INPUT, RAGGED, Case, assert_all_close, normal, value_and_gradients

LAYOUTS = ["channels_last", "channels_first"]
SMALL = Case(RAGGED, 2, (4, 5), (2, 3), (2, 1), (1, 2), ((1, 0), (2, 1)))  # the output is 2×4
IMAGES, KERNEL, GRADIENT = np.zeros((2, 4, 5, 6)), np.zeros(78), np.zeros((2, 2, 4, 6))


def convolution_of(case, planned=True, data_format="channels_last"):
    window = Window(case.filter_size, case.strides, case.dilations, case.padding)
    if planned:
        return Convolution.for_plan(Plan(case.channel_map, window.on(case.image_size)), data_format)
    return Convolution.for_any_size(case.channel_map, window, data_format)


def in_layout(data_format, function):
    """Lets a function of images in `data_format` take and give channels last."""
    if data_format == "channels_last":
        return function
    return lambda images, *rest: oracle.to_channels_last(function(oracle.to_channels_first(images), *rest))


def without_shapes(function, *arguments):
    specs = [tf.TensorSpec(None, tf.as_dtype(argument.dtype)) for argument in arguments]
    return tf.function(function, input_signature=specs, autograph=False)


@oracle.quick(60)
@given(oracle.cases(), st.booleans(), st.sampled_from(LAYOUTS), st.booleans())
def test_fprop_and_its_gradients_match_stock_ops(case, planned, data_format, fused):
    convolution = convolution_of(case, planned, data_format)
    arguments = [case.images(), case.kernel()]
    if fused:
        arguments.append(normal(case.channel_map.out_channels))
    ours = in_layout(
        data_format, lambda *tensors: convolution.fprop(*tensors, activation="relu" if fused else "linear")
    )
    stock = (lambda x, w, b: tf.nn.relu(case.expected(x, w) + b)) if fused else case.expected
    assert_all_close(value_and_gradients(ours, *arguments), value_and_gradients(stock, *arguments))


@oracle.quick(25)
@given(oracle.cases(), st.booleans(), st.sampled_from(LAYOUTS))
def test_bprop_serves_as_a_transposed_convolution_with_bias_and_relu(case, planned, data_format):
    convolution = convolution_of(case, planned, data_format)
    images = tf.constant(case.images())

    def stock(inputs, kernel, bias):
        with tf.GradientTape() as tape:
            tape.watch(images)
            outputs = case.expected(images, kernel)
        return tf.nn.relu(tape.gradient(outputs, images, inputs) + bias)

    ours = in_layout(data_format, lambda x, w, b: convolution.bprop(x, w, case.image_size, b, "relu"))
    arguments = normal(*case.expected(images, case.kernel()).shape), case.kernel(), normal(images.shape[-1])
    assert_all_close(value_and_gradients(ours, *arguments), value_and_gradients(stock, *arguments))


@pytest.mark.parametrize("data_format", LAYOUTS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(tf.float32, 1e-4), (tf.float16, 2**-10), (tf.bfloat16, 2**-7)])
def test_narrow_dtypes_round_once_in_every_result(dtype, tolerance, data_format):
    case = Case(RAGGED, 3, (24, 21), (3, 3), (1, 1), (1, 1), "same")
    narrow = [tf.cast(value, dtype) for value in (case.images(), case.kernel(), normal(6))]
    ours = value_and_gradients(in_layout(data_format, convolution_of(case, True, data_format).fprop), *narrow)
    stock = value_and_gradients(lambda x, w, b: case.expected(x, w) + b, *(tf.cast(t, tf.float64) for t in narrow))
    assert [result.dtype for result in ours] == [dtype] * 4
    assert_all_close(ours, stock, tolerance)


@pytest.mark.parametrize("order", [1, 2, 3])
def test_gradients_of_any_order_match_finite_differences(order):
    case = Case(RAGGED, 1, (4,), (2,), (2,), (1,), ((1, 0),))
    convolution = convolution_of(case)

    def derivative(function):
        def flat_gradient(*tensors):
            with tf.GradientTape() as tape:
                tape.watch(tensors)
                loss = tf.reduce_sum(tf.sin(function(*tensors)))
            return tf.concat([tf.reshape(gradient, [-1]) for gradient in tape.gradient(loss, tensors)], 0)

        return flat_gradient

    function = lambda *tensors: convolution.fprop(*tensors, activation="relu")  # noqa: E731
    for _ in range(order - 1):
        function = derivative(function)
    point = [tf.constant(value / 3) for value in (case.images(), case.kernel(), normal(6))]
    ours, differences = tf.test.compute_gradient(tf.function(function, autograph=False), point, delta=1e-6)
    assert all(np.abs(jacobian).max() > 0.1 for jacobian in ours)
    assert_all_close(ours, differences, 1e-6)


def test_forward_mode_differentiation():
    images, kernel, tangent = tf.constant(SMALL.images()), SMALL.kernel(), normal(2, 4, 5, 6, seed=1)
    with tf.autodiff.ForwardAccumulator(images, tf.constant(tangent)) as accumulator:
        outputs = convolution_of(SMALL).fprop(images, tf.constant(kernel))
    assert_all_close([accumulator.jvp(outputs)], [SMALL.expected(tangent, kernel)])


@pytest.mark.parametrize("data_format", LAYOUTS)
def test_a_graph_that_knows_no_shapes_has_the_same_gradients(data_format):
    arguments = SMALL.images(), SMALL.kernel(), normal(6)
    ours = in_layout(data_format, without_shapes(convolution_of(SMALL, False, data_format).fprop, *arguments))
    stock = value_and_gradients(lambda x, w, b: SMALL.expected(x, w) + b, *arguments)
    assert_all_close(value_and_gradients(ours, *arguments), stock)


@pytest.mark.parametrize("data_format", LAYOUTS)
@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
@pytest.mark.parametrize("limit", [0, 2**20], ids=["large", "small"])
def test_the_bias_gradient_sums_in_float32_at_any_size(monkeypatch, limit, dtype, data_format):
    monkeypatch.setattr(gradients, "_BIAS_ADD_GRAD_LIMIT", limit)
    case = Case(oracle.full(1, 4), 2, (64, 64), (1, 1), (1, 1), (1, 1), "same")
    arguments = [tf.ones(shape, dtype) for shape in ((2, 64, 64, 1), 4, 4)]
    fprop = in_layout(data_format, convolution_of(case, True, data_format).fprop)

    def bias_gradient(images, kernel, bias):
        with tf.GradientTape() as tape:
            tape.watch(bias)
            outputs = fprop(images, kernel, bias)
        return tape.gradient(outputs, bias)

    specs = [tf.TensorSpec([None] * argument.shape.rank, dtype) for argument in arguments]
    for function in (bias_gradient, tf.function(bias_gradient, input_signature=specs, autograph=False)):
        assert_all_close([function(*arguments)], [[8192] * 4])


def test_a_tape_runs_only_the_passes_that_it_needs(monkeypatch):
    monkeypatch.delattr(Convolution, "bprop")
    kernel = tf.Variable(SMALL.kernel())
    with tf.GradientTape() as tape:
        outputs = convolution_of(SMALL).fprop(tf.constant(SMALL.images()), kernel.read_value())
    gradient = tape.gradient(outputs, kernel, tf.constant(oracle.output_gradient(outputs.shape)))
    assert_all_close([gradient], value_and_gradients(SMALL.expected, SMALL.images(), SMALL.kernel())[2:])


def test_threads_share_an_op_over_more_sizes_than_it_caches():
    cases = [replace(SMALL, image_size=(4, width)) for width in range(3, 43)]
    expected = [case.expected(case.images(), SMALL.kernel()) for case in cases]
    function = without_shapes(convolution_of(SMALL, planned=False).fprop, IMAGES, KERNEL).get_concrete_function()
    order = np.random.default_rng(0).integers(len(cases), size=400)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda i: function(tf.constant(cases[i].images()), tf.constant(SMALL.kernel())), order)
    assert_all_close(results, [expected[i] for i in order])


@pytest.mark.parametrize(
    ("data_format", "input_shape", "output_shape"),
    [
        ("channels_last", [2, 4, 5, 6], [2, 2, 4, 4]),
        ("channels_last", [None, 9, None, None], [None, 5, None, 4]),
        ("channels_first", [3, 6, None, 7], [3, 4, None, 6]),
        ("channels_last", None, None),
    ],
)
def test_shape_inference_keeps_what_is_known(data_format, input_shape, output_shape):
    convolution = convolution_of(replace(SMALL, channel_map=oracle.full(6, 4)), False, data_format)
    with tf.Graph().as_default():
        images, kernel = (tf.compat.v1.placeholder(tf.float32, shape) for shape in (input_shape, None))
        outputs = convolution.fprop(images, kernel)
        image_gradient, kernel_gradient = tf.gradients(outputs, [images, kernel])
    assert outputs.shape == tf.TensorShape(output_shape)
    assert image_gradient.shape.rank == images.shape.rank
    assert kernel_gradient.shape == [144]


MISMATCHES = [
    ("fprop", (np.zeros((2, 4, 5, 7)), KERNEL), "input must have 6 channels on axis 3, got 7"),
    ("fprop", (np.zeros((2, 6)), KERNEL), "rank 3 to 5, got rank 2"),
    ("fprop", (np.zeros((2, 1, 1, 4, 5, 6)), KERNEL), "rank 3 to 5, got rank 6"),
    ("fprop", (np.zeros((2, 0, 5, 6)), KERNEL), r"1 to 2147483647 positions an axis .* got size \(1, 0, 5\)"),
    ("fprop", (np.zeros((2, 4, 1, 6)), KERNEL), r"spans 5 positions, .* size 1 with padding \(2, 1\)"),
    ("fprop", (IMAGES, np.zeros(77)), r"filter must be a vector of 78 elements, got shape \(77\)"),
    ("fprop", (IMAGES, np.zeros((13, 6))), r"filter must be a vector of 78 elements, got shape \(13, 6\)"),
    ("fprop", (IMAGES, KERNEL, np.zeros(5)), r"bias must be a vector of 6 elements, got shape \(5\)"),
    ("bprop", (GRADIENT, KERNEL, np.array([4, 6])), r"must have image size \(2, 5\) .* got \(2, 4\)"),
    ("bprop", (GRADIENT, KERNEL, np.array([1, 4, 5])), "must have rank 5 .* got rank 4"),
    ("bprop", (GRADIENT, KERNEL, np.array([1, 1, 4, 5])), "image_size must .* 1 to 3 numbers"),
    ("bprop", (GRADIENT, KERNEL, np.array([4, 2**62])), f"1 to 2147483647 positions an axis .* {2**62}"),
    ("bprop", (GRADIENT, KERNEL, np.array([4, -7])), "-7"),
    ("bprop", (GRADIENT, KERNEL, np.array([4, 5]), np.zeros(7)), "bias must be a vector of 6 elements"),
    ("updat", (IMAGES, np.zeros((3, 2, 4, 6))), "the input's batch size, 2, got 3"),
    ("updat", (IMAGES, np.zeros((2, 2, 4, 5))), "output_gradient must have 6 channels on axis 3, got 5"),
    ("updat", (IMAGES, np.zeros((2, 3, 4, 6))), r"must have image size \(2, 4\) .* got \(3, 4\)"),
]


@pytest.mark.parametrize(("name", "arguments", "message"), MISMATCHES)
def test_mismatched_tensors_fail_while_tracing_or_else_at_run_time(name, arguments, message):
    run = getattr(convolution_of(SMALL, planned=False), name)
    with tf.Graph().as_default(), pytest.raises(ValueError, match=message):
        run(*map(tf.constant, arguments))
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        without_shapes(run, *arguments)(*arguments)


def test_an_unknown_size_is_no_image_size_at_run_time():
    with pytest.raises(tf.errors.InvalidArgumentError, match="image_size must hold positive numbers, got -1"):
        convolution_of(SMALL, planned=False).bprop(GRADIENT, KERNEL, [4, -1])


def test_a_plan_takes_only_its_own_image_size():
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"must have size \(4, 5\), .* got \(4, 6\)"):
        convolution_of(SMALL).fprop(np.zeros((2, 4, 6, 6)), KERNEL)


def test_an_axis_that_the_output_needs_cannot_be_left_out():
    convolution = convolution_of(replace(SMALL, padding=((3, 3), (2, 1))), planned=False)
    with pytest.raises(tf.errors.InvalidArgumentError, match="must have rank 4 or more, got rank 3"):
        convolution.fprop(np.zeros((2, 5, 6)), KERNEL)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"strides": [1, 0, 1]}, r"strides must hold 3 numbers from 1 .* got \(1, 0, 1\)"),
        ({"strides": [1, 2**62, 1]}, "strides must hold 3 numbers from 1 to 2147483647"),
        ({"dilations": [1, 1]}, "dilations must hold 3 numbers"),
        ({"dilations": [1, 1, 2**31 - 1]}, "over 4294967295 positions"),
        ({"filter_size": [2**30] * 3}, "at most 2147483647 taps"),
        ({"filter_size": [2**10] * 3}, "at most 2147483647 weights"),
        ({"explicit_paddings": [0, 0]}, "must hold 6 numbers with padding EXPLICIT, got 2"),
        ({"padding": "SAME"}, "must hold 0 numbers with padding SAME, got 6"),
        ({"explicit_paddings": [0, 0, 2**40, 0, 0, 0]}, "the padding must be within"),
        ({"explicit_paddings": [0, 0, 0, 2**63 - 1, 0, 0]}, "the padding must be within"),
        ({"explicit_paddings": [0, 0, 0, 2**40, 0, 0]}, "the output image must have 1 to"),
        ({"explicit_paddings": [0, 0, 0, 2**30, 0, 2**30]}, "at most 4294967296 in all"),
    ],
)
def test_absurd_attributes_are_errors(changes, message):
    convolution = replace(convolution_of(SMALL, planned=False), **changes)
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        convolution.fprop(IMAGES, KERNEL)
    with tf.Graph().as_default(), pytest.raises(ValueError, match=message):
        convolution.fprop(IMAGES, KERNEL)


def test_a_result_too_large_to_index_is_an_error():
    convolution = convolution_of(replace(SMALL, padding=((0, 2**16), (0, 2**16))), planned=False)
    with tf.Graph().as_default(), pytest.raises(ValueError, match="the result must have at most"):
        convolution.fprop(tf.compat.v1.placeholder(tf.float64, [2**40, 4, 5, 6]), KERNEL)


def test_two_biases_are_an_error():
    with pytest.raises(tf.errors.InvalidArgumentError, match="bias must list 0 or 1 tensors, got 2"):
        raw_ops.blocksparse_fprop(IMAGES, KERNEL, [np.zeros(6)] * 2, **convolution_of(SMALL).attributes())


def test_image_tables_of_another_window_are_an_error():
    other = convolution_of(replace(SMALL, filter_size=(3, 2)))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"image_tables must be those of filter size \(1, 2, 3\)"):
        replace(convolution_of(SMALL), image_tables=other.image_tables).fprop(IMAGES, KERNEL)


TABLES = [(True, "channel_tables"), (True, "image_tables"), (False, "channel_tables")]


@pytest.mark.parametrize(("planned", "name"), TABLES)
def test_tables_cut_short_are_errors(planned, name):
    convolution = convolution_of(SMALL, planned)
    tables = getattr(convolution, name)
    for length in (1, 4, 16, len(tables) // 8 * 4, len(tables) - 4, len(tables) - 1):
        with pytest.raises(BAD_INPUT):
            replace(convolution, **{name: tables[:length]}).fprop(IMAGES, KERNEL)


@pytest.mark.parametrize(("planned", "name"), TABLES)
def test_a_word_out_of_range_is_an_error_or_harmless(planned, name):
    convolution, rejected = convolution_of(SMALL, planned), 0
    expected = SMALL.expected(SMALL.images(), SMALL.kernel())
    words = np.frombuffer(getattr(convolution, name), np.uint32)
    for index in range(len(words)):
        damaged = words.copy()
        damaged[index] = 0x7FFF7FF0
        try:
            outputs = replace(convolution, **{name: damaged.tobytes()}).fprop(SMALL.images(), SMALL.kernel())
        except tf.errors.InvalidArgumentError:
            rejected += 1
        else:
            assert_all_close([outputs], [expected])
    assert rejected > len(words) / 2
