"""What `compile` finds, fuses and leaves alone. Every compiled model is also held to the original's results."""

import math

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto, helper, numpy_helper

import blocksparse.onnx
from blocksparse.onnx._operators import read_conv
from tests.onnx.models import Builder, assert_same_results, compiled, feeds_of, operators, session

IMAGE = [2, 16, 9, 8]
ANY_IMAGE = ["n", 16, "h", "w"]


def reasons(report):
    return [layer.skipped for layer in report.layers]


@pytest.mark.parametrize("opset", [11, 13, 18, 22])
def test_a_whole_chain_becomes_one_node_at_any_size(opset):
    b = Builder(opset=opset, x=ANY_IMAGE)
    y = b.batch_norm(b.conv(b.Pad("x", [0, 0, 2, 1, 0, 0, 0, 1]), pads=[0] * 4))
    y = b.Sub(b.normal(16, 1, 1), b.Div(b.Mul(b.normal(1, 16, 1, 1), y), 3.0))
    model = b.model(b.Clip(b.Add("x", y), 0.0, 6.0))
    fast, report = compiled(model, n=2, h=7, w=9)
    assert operators(fast) == "T CONV T"
    assert report.layers[0].fused == ("padding", "batch norm", "add", "activation")
    for n, h, w in (1, 1, 1), (3, 20, 5), (0, 4, 4):
        assert_same_results(model, fast, feeds_of(model, n=n, h=h, w=w))


SPELLINGS = {
    "silu": [lambda b, x: b.Mul(x, b.Sigmoid(x)), lambda b, x: b.Mul(b.Sigmoid(b.Mul(x, 1.0)), x)],
    "gelu": [
        lambda b, x: b.Gelu(x),
        lambda b, x: b.Mul(b.Mul(x, b.Add(b.Erf(b.Div(x, math.sqrt(2))), 1.0)), 0.5),
        lambda b, x: b.Mul(b.Mul(0.5, x), b.Add(1.0, b.Erf(b.Mul(x, math.sqrt(0.5))))),
        lambda b, x: b.Mul(x, b.Mul(b.Sub(1.0, b.Erf(b.Mul(b.Neg(x), math.sqrt(0.5)))), 0.5)),
    ],
    "hard_silu": [
        lambda b, x: b.HardSwish(x),
        lambda b, x: b.Mul(x, b.HardSigmoid(x, alpha=1 / 6)),
        lambda b, x: b.Div(b.Mul(x, b.Clip(b.Add(x, 3.0), 0.0, 6.0)), 6.0),
        lambda b, x: b.Mul(b.Mul(b.Clip(b.Add(x, 3.0), 0.0, 6.0), 1 / 6), x),
    ],
    "leaky_relu": [lambda b, x: b.LeakyRelu(x, alpha=0.3), lambda b, x: b.PRelu(x, np.float32([0.2]))],
    "relu": [lambda b, x: b.Clip(x, 0.0)],
    "linear": [  # these only look like one of the others
        lambda b, x: b.Gelu(x, approximate="tanh"),
        lambda b, x: b.Mul(x, b.Sigmoid(b.Mul(x, 1.702))),
        lambda b, x: b.Mul(x, b.HardSigmoid(x)),
        lambda b, x: b.Mul("x", b.Sigmoid(x)),
        lambda b, x: b.Clip(x, 0.0, 1.0),
        lambda b, x: b.Clip(x, "", 6.0),
        lambda b, x: b.PRelu(x, b.normal(16, 1, 1)),
    ],
}


@pytest.mark.parametrize(("function", "spell"), [(name, own) for name, all_ in SPELLINGS.items() for own in all_])
def test_activations_are_fused_however_they_are_spelled(function, spell):
    b = Builder(opset=20, x=IMAGE)
    fast, _ = compiled(b.model(spell(b, b.Mul(b.conv("x"), 4.0))))
    (layer,) = (read_conv(node) for node in ir.from_proto(fast).graph if node.op_type == "Conv")
    assert layer.activation == function
    assert (operators(fast) == "T CONV T") == (function != "linear")


@pytest.mark.parametrize("inner", range(5))
def test_a_tensor_inside_a_chain_may_be_an_output(inner):
    b = Builder(x=IMAGE)
    chain = [y := b.conv("x"), y := b.batch_norm(y), y := b.Add(y, "x"), gate := b.Sigmoid(y), b.Mul(y, gate)]
    _, report = compiled(b.model(b.conv(chain[-1]), chain[inner]))
    assert len(report.layers[0].fused) == [0, 1, 2, 2, 3][inner]


@pytest.mark.parametrize("shape", [[2, 16, 1, 1], [1, 16, 9, 8], [9, 8], [], [3, 2, 16, 9, 8], ["n", 16, "h", "w"]])
def test_an_add_that_may_broadcast_is_not_fused(shape):
    b = Builder(x=IMAGE, other=shape)
    _, report = compiled(b.model(b.Relu(b.Add(b.conv("x"), "other"))), n=1, h=9, w=1)
    assert report.layers[0].fused == ()


@pytest.mark.parametrize("shape", [(8,), (9, 1), (2, 1, 1, 1), (16, 9, 8), (1, 1, 1, 1, 1)])
def test_a_constant_along_other_axes_is_no_batch_norm(shape):
    b = Builder(x=IMAGE)
    y = b.Mul(b.conv("x"), b.normal(*shape))
    _, report = compiled(b.model(y if len(shape) > 4 else b.conv(y)))
    assert report.layers[0].fused == ()


def test_strided_branches_of_any_size_share_one_add():
    b = Builder(x=ANY_IMAGE)
    y = b.Add(b.conv(b.conv("x", strides=[2, 2])), b.conv("x", size=1, strides=[2, 2]))
    assert operators(compiled(b.model(y), n=1, h=9, w=6)[0]) == "T CONV CONV CONV T"


@pytest.mark.parametrize("block", [(16, 16), (1, 16), (1, 4), (4, 1), (8, 8), (3, 5), (32, 2)])
def test_blocks_of_any_shape_are_found(block):
    b = Builder(x=[1, 128, 4, 4])
    weights = b.weights(128, 128, 1, 1, density=0.125, block=block)
    _, report = compiled(b.model(b.Conv("x", weights)))
    assert report.layers[0].density == np.mean(weights != 0)


def test_stray_zeros_do_not_split_a_block():
    b = Builder(x=[1, 64, 4, 4])
    weights = b.weights(64, 64, 1, 1, block=(16, 16)) * (b.rng.random((64, 64, 1, 1)) < 0.95)
    assert compiled(b.model(b.Conv("x", weights)))[1].layers[0].density == 0.25


def test_regrouped_outputs_are_put_side_by_side():
    b = Builder(x=[1, 64, 5, 5])
    shuffled = [b.weights(64, 64, 1, 1, block=(4, 16))[b.rng.permutation(64)][:, b.rng.permutation(64)] for _ in "ab"]
    fast, report = compiled(b.model(b.Conv(b.Relu(b.batch_norm(b.Conv("x", shuffled[0]), 64)), shuffled[1])))
    assert [(layer.density, layer.regrouped) for layer in report.layers] == [(0.25, True), (0.25, False)]
    first = read_conv(next(node for node in ir.from_proto(fast).graph if node.op_type == "Conv"))
    assert [output for _, outputs in first.channel_map.blocks for output in outputs] == list(range(64))


def test_a_product_along_the_width_does_not_see_reordered_channels():
    b = Builder(x=[1, 32, 3, 32])
    shuffled = b.weights(32, 32, 1, 1, block=(4, 16))[b.rng.permutation(32)]
    compiled(b.model(b.MatMul(b.Conv("x", shuffled), b.weights(32, 32).T)))


BETWEEN = {
    "MAXPOOL": lambda b, x: b.MaxPool(x, kernel_shape=[3, 2], strides=[2, 1], pads=[1, 0, 1, 1], ceil_mode=1),
    "AVERAGEPOOL": lambda b, x: b.AveragePool(x, kernel_shape=[2, 2], auto_pad="SAME_LOWER"),
    "GLOBALAVERAGEPOOL Sigmoid Mul": lambda b, x: b.Mul(x, b.Sigmoid(b.ReduceMean(x, axes=[-1, 2]))),
    "Split Tanh Concat": lambda b, x: b.Concat((two := b.Split(x, axis=1, outputs=2))[1], b.Tanh(two[0]), axis=-3),
    "Slice": lambda b, x: b.Slice(x, [1, 0], [99, -1], [2, -1]),
    "Pad": lambda b, x: b.Pad(x, [0, 0, 1, 2, 0, 0, 0, 1], mode="reflect"),
    "Softmax Mul Add": lambda b, x: b.batch_norm(b.Softmax(x, axis=1)),
    "Resize": lambda b, x: b.Resize(x, "", np.float32([1, 1, 2, 1.5]), mode="linear"),
    "Shape Gather Mul Gather Resize": lambda b, x: b.Resize(x, "", "", b.Mul(b.Shape(x), [1, 1, 2, 3])),
}


@pytest.mark.parametrize("between", BETWEEN)
def test_tensors_stay_channels_last_between_our_layers(between):
    b = Builder(x=ANY_IMAGE)
    fast, _ = compiled(b.model(b.conv(BETWEEN[between](b, b.conv("x")))), n=2, h=40, w=41)
    assert operators(fast) == f"T CONV {between} CONV T"


@pytest.mark.parametrize(
    "between",
    [
        lambda b, x: b.Resize(x, "", np.float32([1, 1, 0.8, 0.8]), mode="cubic"),
        lambda b, x: b.CenterCropPad(x, [12, 5], axes=[2, 3]),
        lambda b, x: b.AveragePool(x, kernel_shape=[2, 2], dilations=[2, 2], auto_pad="SAME_UPPER"),
    ],
)
def test_nodes_that_the_runtime_gets_right_only_channels_first(between):
    b = Builder(opset=19, x=IMAGE)
    compiled(b.model(b.conv(between(b, b.conv("x")))))


def test_a_channels_last_export_needs_no_transpose():
    b, y = Builder(x=["n", 9, 8, 16]), "x"
    for _ in range(2):
        branch = b.Transpose(b.conv(b.Transpose(y, perm=[0, 3, 1, 2])), perm=[0, 2, 3, 1])
        y = b.Relu(b.Add(b.Add(b.Mul(branch, b.normal(16)), b.normal(1, 1, 1, 16)), y))
    assert operators(compiled(b.model(y), n=2)[0]).removesuffix(" Identity") == "CONV CONV"


@pytest.mark.parametrize("shape", [["n", 16], ["n", "t", 16], ["n", 3, "t", 16], ["n", 2, 3, "t", 16]])
def test_products_with_zeros_are_layers(shape):
    b = Builder(x=shape)
    y = b.Relu(b.Add(b.normal(32), b.MatMul("x", b.weights(32, 16).T)))
    model = b.model(b.Add(b.MatMul(y, b.weights(16, 32).T), "x"))
    fast, report = compiled(model, n=2, t=5)
    assert [layer.fused for layer in report.layers] == [("batch norm", "activation"), ("add",)]
    assert_same_results(model, fast, feeds_of(model, n=0, t=3))


@pytest.mark.parametrize("bias", [(), (32,), (1, 32), (5, 32)])
def test_gemm(bias):
    b = Builder(opset=11, x=[5, 16])
    _, report = compiled(b.model(b.Gemm("x", b.weights(32, 16), b.normal(*bias), transB=1, alpha=0.5, beta=3.0)))
    assert report.converted == (bias != (5, 32))


@pytest.mark.parametrize("source", ["Constant", "Cast", "weight norm", "sparse", "shared"])
def test_weights_that_are_computed_from_constants(source):
    b = Builder(x=[1, 64, 4, 4])
    values = b.weights(64, 64, 3, 3)
    weights = {
        "Constant": lambda: b.Constant(value=numpy_helper.from_array(values)),
        "Cast": lambda: b.Cast(values.astype(np.float16), to=TensorProto.FLOAT),
        "weight norm": lambda: b.Mul(
            b.Div(v := b.constant(values), b.ReduceL2(v, axes=[1, 2, 3])), b.normal(64, 1, 1, 1)
        ),
        "sparse": lambda: "sparse",
        "shared": lambda: b.constant(values),
    }[source]()
    y = b.Conv(b.batch_norm(b.Conv("x", weights, pads=[1] * 4), 64), weights, pads=[1] * 4)
    model = b.model(b.Conv(y, weights, name="stays"))
    if source == "sparse":
        parts = numpy_helper.from_array(values[values != 0], "sparse"), numpy_helper.from_array(np.flatnonzero(values))
        model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, values.shape))
    fast, report = compiled(model, exclude="stays")
    assert reasons(report) == [None, None, "excluded"]
    assert operators(fast).endswith("T CONV CONV T Conv")


def test_what_is_left_alone_has_its_reason():
    b = Builder(x=IMAGE, fed=[16, 16, 1, 1])
    b.inputs[default := b.constant(b.weights(16, 16, 1, 1))] = [16, 16, 1, 1]
    y = b.Conv(b.Conv(b.Conv(b.conv("x"), "fed"), default), b.Tanh("fed"))
    y = b.Conv(y, b.DequantizeLinear(np.int8(20 * b.weights(16, 16, 1, 1)), 0.05))
    model = b.model(b.Gelu(b.conv(y), domain="com.microsoft"))
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    fast, report = compiled(model)
    inputs = ["its weights are an input of the model"] * 2
    reason = "its weights are quantised, but its input is not, with one scale in 8 bits"
    assert reasons(report) == [None, *inputs, "its weights are computed at run time", reason, None]
    assert "com.microsoft.Gelu" in str(report)
    assert_same_results(model, fast, feeds_of(model) | {default: b.normal(16, 16, 1, 1)})


def test_a_model_with_nothing_to_convert_is_returned_as_it_is():
    half, old = Builder(x=IMAGE), Builder(opset=10, x=IMAGE)
    models = (
        half.model(half.Conv("x", np.ones((4, 16, 1, 1), np.float16)), dtype=TensorProto.FLOAT16),
        old.model(old.conv("x")),
    )
    for model, reason in zip(models, ("float16", "opset is 10"), strict=True):
        fast, report = blocksparse.onnx.compile(model, force=True, verbose=False, return_report=True)
        assert fast == model and reason in report.layers[0].skipped


def test_subgraphs_and_functions_keep_what_they_read():
    b = Builder(x=IMAGE)
    inner = b.conv("x")
    branches = {
        f"{name}_branch": helper.make_graph(
            [node], name, [], [helper.make_tensor_value_info(name, TensorProto.FLOAT, None)]
        )
        for name, node in {
            "then": helper.make_node("Conv", [inner, b.constant(b.weights(16, 16, 1, 1))], ["then"]),
            "else": helper.make_node("Neg", [inner], ["else"]),
        }.items()
    }
    y = b.Add(b.Relu(inner), b.If(b.Greater(b.ReduceMax("x", keepdims=0), 0.0), **branches))
    model = b.model(b.Layer(y, b.weights(16, 16, 1, 1), domain="own"))
    body = [helper.make_node("Conv", ["a", "w"], ["z"])]
    model.functions.append(helper.make_function("own", "Layer", ["a", "w"], ["z"], body, model.opset_import))
    model.opset_import.append(helper.make_opsetid("own", 1))
    _, report = compiled(model)
    assert reasons(report) == [None, "it is inside If", "it is inside the function Layer"]


def test_the_tensors_of_a_sequence_may_differ_in_size():
    b = Builder(x=ANY_IMAGE)
    sequence = b.SequenceConstruct(b.Flatten("x"), b.Flatten(b.GlobalMaxPool("x")))
    first, second = (b.Reshape(b.SequenceAt(sequence, np.int64(place)), [0, 16, -1, 1]) for place in (0, 1))
    _, report = compiled(b.model(b.conv(b.Add(b.conv(first), b.conv(second)))), n=2, h=3, w=4)
    assert [layer.fused for layer in report.layers] == [()] * 3


def network(densities, channels=128, size=3):
    b, y = Builder(x=["n", channels, 28, 28]), "x"
    for density in densities:
        y = b.Relu(b.conv(y, channels, size, density, (16, 16)))
    return b.model(y)


def test_a_dense_layer_is_converted_only_between_sparse_ones():
    assert compiled(network([1, 1], size=1), force=False, n=1)[1].converted == 0
    assert compiled(network([0.125] * 2 + [1] + [0.125] * 2, size=1), force=False, n=1)[1].converted == 5


def test_a_lone_layer_must_pay_for_its_transposes():
    _, report = compiled(network([0.5], channels=64, size=1), force=False, n=1)
    assert report.converted == 0


def test_compiling_twice_changes_nothing_and_metadata_stays():
    model = network([0.25, 0.25])
    model.producer_name, model.doc_string, model.graph.doc_string, model.model_version = "maker", "a", "b", 7
    helper.set_model_props(model, {"labels": "cat, dog"})
    fast, _ = compiled(model, force=False, n=1)
    again, report = blocksparse.onnx.compile(fast, verbose=False, return_report=True)
    assert again == fast == blocksparse.onnx.compile(model, verbose=False)
    assert [layer.density for layer in report.layers] == [0.25, 0.25]
    assert fast.ByteSize() < 0.35 * model.ByteSize()
    for own in fast, model:
        own.graph.CopyFrom(onnx.GraphProto(name=own.graph.name, doc_string=own.graph.doc_string))
        own.ClearField("opset_import")
    assert fast == model


def test_a_wrong_shape_is_an_error_at_run_time():
    b = Builder(x=["n", "c", "h", "w"])
    fast, _ = compiled(b.model(b.conv("x", pads=[0] * 4)), n=1, c=16, h=3, w=3)
    for shape in (1, 15, 3, 3), (1, 16, 1, 3):
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            session(fast).run(None, {"x": np.ones(shape, np.float32)})


def test_names_stay_text(capsys, tmp_path):
    b, name = Builder(x=IMAGE), '[bold]"$a_{$\x1b[2J\nb'
    model = b.model(b.conv(b.conv("x", name=name)))
    _, report = blocksparse.onnx.compile(model, exclude=[name], force=True, return_report=True)
    assert report.layers[0].name == name
    assert r'[bold]"$a_{$\x1b[2J\nb' in capsys.readouterr().out
    report.plot(tmp_path / "report.svg")
    assert "\x1b" not in (tmp_path / "report.svg").read_text()
    with pytest.raises(ValueError, match=r"exclude must name layers.*typo"):
        blocksparse.onnx.compile(model, exclude=["typo"])
