"""Quantised models, compiled, against the runtime's unfused run of the original."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization

import blocksparse.onnx
from blocksparse import cli
from blocksparse.lut import QuadBlocks
from blocksparse.lut.inspector import cli as inspector
from blocksparse.lut.inspector import quads
from tests.onnx.models import Builder, feeds_of, operators, session

STEP = 0.0625


class QuantisedBuilder(Builder):
    """Scales are powers of two, so both sides compute exactly, and their results must be equal."""

    def __init__(self, seed=0, opset=17, dtype=np.uint8, **inputs):
        super().__init__(seed, opset, **inputs)
        self.dtype = dtype

    def steps(self, scale=None):
        limits = np.iinfo(self.dtype)
        zero_point = self.dtype(self.rng.integers(limits.min + 60, limits.max - 60))
        return np.float32(scale or STEP * 2.0 ** self.rng.integers(-1, 2)), zero_point

    def pair(self, x, steps=None):
        steps = steps or self.steps()
        return self.DequantizeLinear(self.QuantizeLinear(x, *steps), *steps)

    def integers(self, *shape, density=0.5):
        kept = np.repeat(self.rng.random((shape[0], -(-shape[1] // 4), *shape[2:])) < density, 4, 1)[:, : shape[1]]
        scales = 2.0 ** self.rng.integers(-1, 1, shape[0]) / 2 ** np.round(np.log2(70 * np.prod(shape[1:]) ** 0.5))
        return (self.rng.integers(-128, 128, shape) * kept).astype(np.int8), scales.astype(np.float32)

    def layer(self, x, inputs=8, outputs=8, size=3, rank=2, group=1, **attributes):
        weights = self.DequantizeLinear(*self.integers(outputs, inputs // group, *[size] * rank), axis=0)
        bias = self.DequantizeLinear(self.rng.integers(-99, 99, outputs, np.int32), np.float32(1 / 256))
        padding = {} if "auto_pad" in attributes else {"pads": [size // 2] * 2 * rank}
        return self.Conv(x, weights, bias, group=group, **padding | attributes)


def checked(model, force=True, tolerance=0, **sizes):
    fast, report = blocksparse.onnx.compile(model, force=force, verbose=False, return_report=True)
    assert (fast.graph.input, fast.graph.output) == (model.graph.input, model.graph.output)
    feeds = feeds_of(model, **sizes)
    wanted = session(model, optimizes=False).run(None, feeds)
    assert any(len(np.unique(want)) > 2 or not want.size for want in wanted)
    optimizes = not {"Add", "Mul"} & {*operators(fast).split()}  # fused, the runtime's round halves in another way
    for want, got in zip(wanted, session(fast, optimizes, threads=2).run(None, feeds), strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance, strict=True)
    return fast, report


def ours(model):
    return " ".join(own for own in operators(model).split() if own.isupper())


def with_constants(case):
    model, ((x, *constants), (want,)) = case.model, case.data_sets[0]
    names = [own.name for own in model.graph.input]
    model.graph.initializer.extend(map(numpy_helper.from_array, map(np.asarray, constants), names[1:]))
    del model.graph.input[1:]
    return model, {names[0]: x}, want


def test_node_tests_of_onnx():
    from onnx.backend.test.case import node
    from onnx.backend.test.case.node import qlinearconv  # noqa: F401

    cases = [case for case in node._NodeTestCases if case.model.graph.node[0].op_type == "QLinearConv"]
    assert cases
    for model, feeds, want in map(with_constants, cases):
        fast = blocksparse.onnx.compile(model, verbose=False)
        assert operators(fast) == "TOQUADS QUADCONV FROMQUADS"
        np.testing.assert_array_equal(session(fast).run(None, feeds)[0], want, strict=True)


@pytest.mark.parametrize("seed", range(60))
def test_random_layers(seed):
    rng = np.random.default_rng(seed)
    rank, (inputs, outputs, group) = int(rng.integers(1, 4)), [(3, 5, 1), (9, 14, 1), (12, 6, 3), (7, 7, 7)][seed % 4]
    b = QuantisedBuilder(
        seed, int(rng.integers(13, 22)), [np.uint8, np.int8][rng.integers(2)], x=["n", inputs, *"dhw"[:rank]]
    )
    attributes = {"strides": rng.integers(1, 3, rank).tolist(), "size": int(rng.integers(1, 4))}
    if mode := str(rng.choice(["", "", "VALID", "SAME_UPPER", "SAME_LOWER"])):
        attributes["auto_pad"] = mode
    else:
        attributes |= {"pads": rng.integers(0, 3, 2 * rank).tolist(), "dilations": rng.integers(1, 3, rank).tolist()}
    x = b.pair("x", steps := b.steps())
    if rng.random() < 0.4:
        x = b.Pad(x, np.insert(rng.integers(0, 2, (2, rank)), [0, 0], 0, axis=1).ravel())
        x = b.pair(x, steps) if rng.random() < 0.5 else x
    y = b.layer(x, inputs, outputs, rank=rank, group=group, **attributes)
    for step in (b.pair, lambda y: b.LeakyRelu(y, alpha=0.25), b.pair):
        y = step(y) if rng.random() < 0.6 else y
    fast, report = checked(b.model(y), n=2, d=6, h=7, w=8)
    assert report.converted == 1 and "LeakyRelu" not in operators(fast)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("style", ["fused", "rounded sums", "rounded everywhere"])
def test_a_residual_network_stays_in_8_bits(dtype, style):
    b = QuantisedBuilder(dtype=dtype, x=["n", 3, "h", "w"])

    def relu(x):
        steps = b.steps()
        return b.pair(b.Relu(b.pair(x, steps) if style == "rounded everywhere" else x), steps)

    x = b.MaxPool(relu(b.layer(b.pair("x"), 3, size=5)), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=1)
    for shortcut in (lambda x: b.pair(b.layer(x, size=1)), lambda x: x):
        branch = b.layer(relu(b.layer(x)))
        x = relu(b.Add(shortcut(x), branch if style == "fused" else b.pair(branch)))
    fast, report = checked(b.model(x), n=3, h=14, w=11)
    assert operators(fast).split()[1:3] == ["TOQUADS", "QUADCONV"] and report.converted == 6
    assert operators(fast).split()[3:-2] == ["QUADMAXPOOL", *["QUADCONV"] * 5]
    assert [own.fused for own in report.layers].count(("add", "activation")) == 2
    checked(b.model(x), n=0, h=5, w=5)


def random_step(b, x, other):
    """Each keeps the shape, so that any two tensors can be joined."""
    either, last, first = b.rng.permutation([x, other]).tolist(), {"perm": [0, 2, 3, 1]}, {"perm": [0, 3, 1, 2]}

    def product():
        weights, scales = b.integers(8, 8)
        return b.Transpose(b.pair(b.MatMul(b.Transpose(x, **last), b.DequantizeLinear(weights.T, scales))), **first)

    def halves(width):
        parts = b.Split(x, np.array([width, 8 - width]), axis=1, outputs=2)
        return b.Concat(b.pair(b.layer(parts[1], 8 - width, 8 - width)), parts[0], axis=1)

    steps = [
        *[lambda: b.layer(x, size=int(b.rng.choice([1, 3])))] * 3,
        lambda: b.Clip(b.layer(x, group=8), 0.0, 6.0),
        lambda: b.Relu(b.Add(b.layer(x), other)),
        lambda: b.Add(other, b.pair(b.layer(x))),
        lambda: b.Sub(b.Mul(b.layer(x), np.float32(2.0 ** b.rng.integers(-1, 2, (8, 1, 1)))), 0.25),
        lambda: b.layer(b.pair(b.Concat(*either, axis=1)), 16),
        lambda: b.Add(b.layer(x), b.pair(b.GlobalMaxPool(other))),
        lambda: b.Add(b.layer(x), b.Abs(other)),
        lambda: b.Max(*either),
        lambda: b.Sub(*either),
        lambda: b.Neg(b.Relu(x)),
        lambda: b.Mul(x, b.pair(b.Sigmoid(x))),
        lambda: b.MaxPool(x, kernel_shape=[2, 3], auto_pad="SAME_LOWER"),
        lambda: b.Slice(b.Concat(*either, axis=2), [0], [99], [2], [2]),
        lambda: halves(int(b.rng.choice([3, 4]))),
        product,
    ]
    return b.pair(steps[b.rng.integers(len(steps))]())


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs(seed):
    b = QuantisedBuilder(seed, dtype=[np.uint8, np.int8][seed % 2], x=["n", 8, 5, 6])
    tensors = [b.pair("x")]
    tensors.append(b.pair(b.layer(tensors[0])))
    for _ in range(8):
        tensors.append(random_step(b, tensors[-1], tensors[b.rng.integers(len(tensors) - 1)]))
    inner = [node.output[0] for node in b.nodes[2:] if node.op_type in ("Conv", "Add")]
    checked(b.model(*dict.fromkeys([tensors[-1], str(b.rng.choice(inner))])), n=2)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_an_activation_in_rounded_pieces_is_one_table(dtype):
    b = QuantisedBuilder(dtype=dtype, x=[2, 8, 61, 67])
    x = b.pair(b.Mul(b.layer(b.pair("x")), 4.0), b.steps(STEP))
    three = b.DequantizeLinear(dtype(96), np.float32(1 / 32))
    y = b.pair(b.Mul(x, b.pair(b.Tanh(b.pair(b.Add(x, three))))))
    assert operators(checked(b.model(b.layer(y)))[0]) == "QuantizeLinear TOQUADS QUADCONV QUADLOOKUP QUADCONVTOFLOAT"


@pytest.mark.parametrize("shape", [(20, 10), (2, 9, 10)])
def test_products_with_a_matrix(shape):
    b = QuantisedBuilder(x=shape)
    x = b.pair("x")
    for inputs, outputs in [(10, 7), (7, 5)]:
        weights, scales = b.integers(outputs, inputs)
        if len(shape) == 2:
            x = b.Gemm(x, b.DequantizeLinear(weights, scales, axis=0), np.float32(range(outputs)), transB=1, beta=0.25)
        else:
            x = b.Add(b.MatMul(x, b.DequantizeLinear(weights.T, scales)), np.float32(range(outputs)) / 4)
        x = b.pair(b.Relu(x)) if outputs == 7 else x
    assert ours(checked(b.model(x))[0]) == "TOQUADS QUADCONV QUADCONVTOFLOAT T"
    assert checked(b.model(x), force=False)[1].layers[0].skipped == "the runtime is as fast"


def test_every_form_of_weights():
    b = QuantisedBuilder(x=[1, 8, 6, 6])
    x, scale = b.pair("x"), np.float32(1 / 1024)
    unsigned, zero_points = b.rng.integers(0, 256, (8, 8, 3, 3), np.uint8), np.uint8([0, 255, 128, 7] * 2)
    forms = [
        b.DequantizeLinear(unsigned, np.full(8, scale), zero_points, axis=0),
        b.DequantizeLinear(unsigned, scale),
        b.DequantizeLinear(unsigned.view(np.int8), scale, np.int8(-3)),
        b.pair(b.constant(b.normal(8, 8, 3, 3) / 16), (scale, np.int8(0))),
    ]
    assert checked(b.model(*(b.Conv(x, weights) for weights in forms)))[1].converted == 4


def test_layers_that_stay_have_a_reason():
    b = QuantisedBuilder(x=[1, 8, 6, 6])
    x, (weights, scales) = b.pair("x"), b.integers(8, 8, 1, 1)
    by_channel = b.DequantizeLinear(b.QuantizeLinear("x", scales), scales)
    results = [
        b.layer("x"),
        b.layer(by_channel),
        b.Conv(x, b.DequantizeLinear(weights, scales, axis=1)),
        b.ConvTranspose(x, b.DequantizeLinear(weights, scales, axis=1)),
        b.layer(x),
    ]
    reasons = [own.skipped for own in checked(b.model(*results), tolerance=1e-5)[1].layers]
    assert reasons[0] == reasons[1] == "its weights are quantised, but its input is not, with one scale in 8 bits"
    assert reasons[2:] == ["its weights do not have one scale for each output", "we have no int8 ConvTranspose", None]


def test_float_and_int8_layers_in_one_model():
    b = QuantisedBuilder(x=["n", 16, "h", "w"])
    y = b.conv(b.Relu(b.layer(b.pair(b.layer(b.pair("x"), 16)), outputs=16)))
    fast, report = checked(b.model(b.Add(y, "x")), tolerance=1e-4, n=2, h=5, w=7)
    assert ours(fast).startswith("TOQUADS QUADCONV QUADCONVTOFLOAT T") and report.converted == 3
    assert blocksparse.onnx.compile(fast, verbose=False, return_report=True)[1].converted == 3


@pytest.mark.parametrize("form", [quantization.QuantFormat.QDQ, quantization.QuantFormat.QOperator])
@pytest.mark.parametrize("kind", [quantization.QuantType.QUInt8, quantization.QuantType.QInt8])
def test_files_of_the_runtimes_quantiser(form, kind, tmp_path):
    b = Builder(x=["n", 16, 12, 12])
    x = b.MaxPool(b.Relu(b.conv("x")), kernel_shape=[2, 2], strides=[2, 2])
    x = b.Relu(b.Add(b.conv(b.Relu(b.conv(x))), x))
    y = b.conv(x, size=1)
    model = b.model(b.Conv(b.Concat(b.Mul(y, b.Sigmoid(y)), x, axis=1), b.weights(4, 32, 1, 1)))
    feeds = iter([feeds_of(model, n=4)])
    reader = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda _: next(feeds, None)})()
    options = {"per_channel": True, "activation_type": kind, "reduce_range": True}  # or the runtime's sums saturate
    quantization.quantize_static(onnx.shape_inference.infer_shapes(model), tmp_path / "q.onnx", reader, form, **options)
    quantised = onnx.load(tmp_path / "q.onnx")
    step = numpy_helper.to_array(
        next(own for own in quantised.graph.initializer if own.name == quantised.graph.node[-1].input[1])
    )
    fast, report = checked(quantised, tolerance=2.01 * step, n=4)
    assert report.converted == 5 and operators(fast).count("QUADS") == 2


def damaged(change):
    b = QuantisedBuilder(x=[1, 8, 6, 6])
    fast, _ = checked(b.model(b.pair(b.layer(b.pair("x")))))
    node = next(own for own in fast.graph.node if own.op_type == "QuadConv")
    change({own.name: own for own in node.attribute}, {own.name[-2:]: own for own in fast.graph.initializer})
    return fast


def flip(attributes, _):
    data = bytearray(attributes["tables"].t.raw_data)
    data[-20] ^= 1
    attributes["tables"].t.raw_data = bytes(data)


def shorten(name):
    def change(_, initializers):
        own = initializers[name]
        own.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(own)[:-4], own.name))

    return change


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (flip, "checksum"),
        (shorten(".W"), "the filter must have the shape"),
        (shorten(".B"), "bias must have the shape"),
        (lambda attributes, _: setattr(attributes["format_version"], "i", 2), "upgrade blocksparse"),
        (lambda attributes, _: setattr(attributes["x_scale"], "f", np.nan), "scale of the input"),
        (lambda attributes, _: setattr(attributes["y_zero_point"], "i", 256), "zero point"),
        (lambda attributes, _: attributes["kernel_shape"].ints.__setitem__(0, 2), "taps"),
    ],
)
def test_a_damaged_file_is_refused_as_it_is_loaded(change, cause):
    model = damaged(change)
    model.graph.ClearField("value_info")
    with pytest.raises(Exception, match=cause):
        session(model)


def test_a_wrong_shape_is_an_error():
    b = QuantisedBuilder(x=["n", "c", "h", "w"])
    fast, _ = checked(b.model(b.layer(b.pair("x"), auto_pad="VALID")), n=1, c=8, h=4, w=4)
    for shape, cause in [((1, 7, 4, 4), "must have 8 channels"), ((1, 8, 2, 4), "too small")]:
        with pytest.raises(Exception, match=cause):
            session(fast).run(None, {"x": np.zeros(shape, np.float32)})


def test_an_output_in_8_bits():
    b = QuantisedBuilder(dtype=np.int8, x=[1, 8, 6, 6])
    y = b.QuantizeLinear(b.layer(b.pair("x")), *(steps := b.steps()))
    model = b.model(b.Relu(b.DequantizeLinear(y, *steps)))
    model.graph.output.append(helper.make_tensor_value_info(y, TensorProto.INT8, None))
    checked(model)


def test_the_inspector_and_bench_take_a_compiled_file(tmp_path, capsys):
    b = QuantisedBuilder(x=[1, 8, 6, 6])
    weights, scales = b.integers(6, 8, 3, 3)
    model = b.model(b.pair(b.Conv(b.pair("x"), b.DequantizeLinear(weights, scales, axis=0), name="first")))
    onnx.save(model, original := tmp_path / "model.onnx")
    onnx.save(checked(model)[0], file := tmp_path / "fast.onnx")

    def ask(command, *options):
        assert inspector.main([command, str(file), "--json", *options]) == 0
        return json.loads(capsys.readouterr().out)

    blocks = np.argwhere(weights.reshape(6, 2, 4, 9).any(axis=2))
    assert ask("summary")["int8_layers"]["first"]["blocks"] == len(blocks)
    assert [[own["quad"], own["tap"]] for own in ask("table", "--name", "quad_feeds")["rows"]] == blocks[:, 1:].tolist()
    assert ask("check")["faults"] == []
    assert inspector.main(["summary", str(file)]) == 0 and "8 -> 6" in capsys.readouterr().out
    assert inspector.main(["run", str(file)]) == 2 and "no plan" in capsys.readouterr().err
    assert cli.main(["bench", str(file), "--against", str(original), "--seconds", "0.01"]) == 0


def test_the_inspector_finds_a_block_out_of_range():
    blocks = QuadBlocks.of(np.ones((2, 6, 3), np.int8))
    blocks.taps[4], blocks.weights[5, 3] = 3, 1
    assert [fault.row for fault in quads.faults(blocks)] == [4, 5]
