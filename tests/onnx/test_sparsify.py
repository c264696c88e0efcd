"""`sparsify` on small ONNX models, judged by the stock runtime on samples that it has not seen."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import blocksparse.onnx
from blocksparse.onnx import _sparsify
from tests.onnx.models import Builder, session


def sparsify(model, density=None, **options):
    before = model.SerializeToString()
    sparse, report = blocksparse.onnx.sparsify(model, density, verbose=False, return_report=True, **options)
    assert model.SerializeToString() == before
    assert (sparse.graph.input, sparse.graph.output) == (model.graph.input, model.graph.output)
    assert {node.domain for node in sparse.graph.node} == {""}
    onnx.shape_inference.infer_shapes(sparse, strict_mode=True)
    return sparse, report


def images(count, channels=16, seed=1, size=6):
    """Their channels are correlated, as real ones are."""
    mixing = np.random.default_rng(0).standard_normal((channels, 5))
    rng = np.random.default_rng(seed)
    x = np.einsum("cs,nshw->nchw", mixing, rng.standard_normal((count, 5, size, size))) / 2
    return (x + 0.1 * rng.standard_normal(x.shape)).astype(np.float32)


def changes(model, other, feeds, optimizes=False):
    pairs = zip(session(model).run(None, feeds), session(other, optimizes).run(None, feeds), strict=True)
    return [float(np.sqrt(np.mean((got - want) ** 2)) / want.std()) for want, got in pairs]


def weights_of(model, name):
    (node,) = (own for own in model.graph.node if own.name == name)
    source = next((own.input[0] for own in model.graph.node if node.input[1] in own.output), node.input[1])
    return next(numpy_helper.to_array(own) for own in model.graph.initializer if own.name == source)


def quads_of(model, name):
    weights = weights_of(model, name)
    return weights.reshape(len(weights), -1, 4, weights[0, 0].size).any(axis=2)


def network(batch="n", opset=17):
    b = Builder(x=[batch, 16, 6, 6], opset=opset)
    x = b.MaxPool(b.Relu(b.conv("x", density=1, name="first")), kernel_shape=[2, 2])
    y = b.Relu(b.batch_norm(b.conv(x, density=1, name="second")))
    y = b.Relu(b.Add(b.conv(y, size=1, density=1, name="third"), x))
    return b.model(b.Gemm(b.Flatten(b.GlobalAveragePool(y)), b.normal(10, 16), b.normal(10), transB=1, name="head"))


def odd_network():
    """Streams that can move, and others that look as if they could."""
    b = Builder(x=["n", 16, 6, 6])
    x = b.Relu(b.Conv(b.Pad("x", np.array([0, 0, 1, 0, 0, 0, 1, 2])), b.weights(16, 16, 3, 3, density=1)))
    x = b.Clip(b.Conv(x, b.normal(16, 1, 3, 3), b.normal(16), group=16, pads=[1] * 4), 0.0, 6.0)
    gate = b.Sigmoid(b.conv(b.ReduceMean(x, axes=[2, 3]), size=1, density=1))
    x = b.LeakyRelu(b.conv(b.Mul(x, gate), density=1))
    x = b.Relu(b.Conv(x, b.normal(16, 1, 1, 1), group=16))
    x = b.PRelu(b.conv(x, density=1), b.normal(16, 1, 1))
    x = b.Add(b.conv(x, density=1), b.Conv(x, b.normal(1, 16, 1, 1)))
    x = b.Relu(b.Conv(b.Relu(b.conv(x, density=1)), b.normal(16, 4, 1, 1) / 2, group=4))
    shown = b.Relu(b.conv(b.Concat(b.Relu(b.conv(x, density=1)), x, axis=2), density=1))
    x = b.ConvTranspose(b.Relu(b.conv(shown, density=1)), b.normal(16, 4, 2, 2) / 4, b.normal(16), group=4)
    rows = b.Transpose(b.Reshape(x, np.array([0, 16, -1])), perm=[0, 2, 1])
    rows = b.Relu(b.Add(b.MatMul(rows, b.normal(16, 16) / 4), b.normal(16)))
    rows = b.MatMul(b.MaxPool(b.MatMul(rows, b.normal(16, 16) / 4), kernel_shape=[3], pads=[1, 1]), b.normal(16, 8))
    return b.model(rows, shown)


X, UNSEEN = images(64), {"x": images(32, seed=2)}


@pytest.fixture(scope="module")
def pruned():
    return sparsify(network(), 0.5, calibration=X, int8=True)


def test_the_file_has_the_blocks_that_the_report_counts(pruned):
    sparse, report = pruned
    rows = {own.name: own for own in report.layers}
    assert list(rows) == ["first", "second", "third", "head"] and all(own.int8 for own in report.layers)
    assert 0.47 < report.flops_after / report.flops_before <= 0.5
    for name in "first", "second", "third":
        assert quads_of(sparse, name).mean() == pytest.approx(rows[name].density, abs=1e-6)
        assert weights_of(sparse, name).dtype == np.int8
    assert (quads_of(sparse, "first").any(axis=2) != quads_of(sparse, "first").all(axis=2)).any()  # taps differ


def test_the_report_tells_the_change_on_held_out_samples(pruned):
    sparse, report = pruned
    assert report.measured.samples == 8 and report.measured.seconds_dense_int8
    assert report.measured.output_change == pytest.approx(changes(network(), sparse, {"x": X[7::8]})[0], rel=0.05)


def test_calibration_beats_pruning_by_size(pruned):
    by_size, _ = sparsify(network(), 0.5, block="int8")
    assert quads_of(by_size, "first").mean() == 0.5
    assert changes(network(), pruned[0], UNSEEN)[0] < changes(network(), by_size, UNSEEN)[0] / 4


def test_every_way_to_run_it_gives_the_same(pruned):
    """The runtime's fused kernels would saturate on larger weights, where the processor has no VNNI."""
    sparse = pruned[0]
    fast, report = blocksparse.onnx.compile(sparse, force=True, verbose=False, return_report=True)
    assert [own.fused for own in report.layers[:3]] == [("activation",), ("activation",), ("add", "activation")]
    assert max(np.abs(weights_of(sparse, own.name)).max() for own in report.layers) == 64
    want = session(sparse, optimizes=False).run(None, UNSEEN)[0]
    for model in sparse, fast:
        np.testing.assert_allclose(session(model).run(None, UNSEEN)[0], want, atol=0.01 * want.std())


@pytest.mark.parametrize(("batch", "opset"), [(1, 11), (4, 21)])
def test_int8_alone_with_a_fixed_batch(batch, opset):
    model = network(batch, opset)
    sparse, report = sparsify(model, calibration=(X[n : n + 3].astype(float) for n in range(0, 48, 3)), int8=True)
    assert report.flops_after == report.flops_before and report.measured.seconds_dense_int8 is None
    assert 0 < changes(model, sparse, {"x": UNSEEN["x"][:batch]})[0] < 0.01


def test_int8_alone_keeps_the_zeros_of_a_pruned_model():
    model, _ = sparsify(network(), 0.25, block="int8")
    sparse, _ = sparsify(model, calibration=X[:16], int8=True)
    for name in "first", "second", "third":
        assert not (quads_of(sparse, name) & ~quads_of(model, name)).any()


def test_moving_and_scaling_channels_changes_no_result():
    model = odd_network()
    settings = _sparsify.Settings(0.5, None, None, True, False, X[:16], "auto", False, False, True)
    read = _sparsify._OnnxModel(model, [], settings)
    read.prepare()
    assert sum(own.kernel is not own.origin.kernel for own in read.graph.convolutions) >= 8
    assert max(changes(model, read.write(read.graph), UNSEEN)) < 1e-5


def test_every_kind_of_layer_in_int8():
    sparse, report = sparsify(odd_network(), 0.9, calibration=X[:24], int8=True)
    assert sum(own.int8 for own in report.layers) >= 12
    assert max(changes(odd_network(), sparse, UNSEEN)) < 0.15
    assert max(changes(sparse, blocksparse.onnx.compile(sparse, force=True, verbose=False), UNSEEN)) < 0.1


def test_channels_that_are_wanted_together_come_together():
    b = Builder(x=["n", 32, 1, 1])
    families = b.rng.permutation(32) // 4
    second = b.normal(64, 32) * (b.rng.random((64, 8)).argsort(axis=1) < 4)[:, families]
    model = b.model(b.Conv(b.Tanh(b.Conv("x", b.normal(32, 32, 1, 1) / 6)), second[..., None, None], name="second"))
    options = {"calibration": b.normal(128, 32, 1, 1), "block": "int8"}
    found = [
        sparsify(model, {"second": 0.5}, regroup=own, **options)[1].measured.output_change for own in (True, False)
    ]
    assert found[0] < 0.01 < 0.2 < found[1]


def test_a_tensor_with_outliers_that_matter_stays_in_floats():
    b = Builder(x=["n", 8, 16])
    scales = np.float32([1e4] + [1] * 15)
    y = b.MatMul(b.Mul("x", scales), b.normal(16, 16) / scales[:, None], name="touchy")
    model = b.model(b.MatMul(b.Relu(y), b.normal(16, 16), name="plain"))
    sparse, report = sparsify(model, calibration=b.normal(32, 8, 16), int8=True)
    assert [own.int8 for own in report.layers] == [False, True] and "loses too much" in report.layers[0].skipped
    assert changes(model, sparse, {"x": b.normal(8, 8, 16)})[0] < 0.03


@pytest.mark.parametrize("joined", [False, True])
def test_small_outputs_count_as_much_as_large_ones(joined):
    b = Builder(x=["n", 16, 6, 6])
    small, large = (b.Mul(b.conv("x", density=1, name=name), size) for name, size in (("small", 1e-3), ("large", 1e3)))
    model = b.model(*[b.Concat(small, large, axis=1)] if joined else [small, large])
    sparse, report = sparsify(model, 0.4, calibration=X, int8=True)
    assert abs(report.layers[0].density - report.layers[1].density) < 0.2
    want, got = (np.hstack(session(own).run(None, {"x": X[7::8]})) for own in (model, sparse))
    by_part = [np.sqrt(np.mean((got - want)[:, own] ** 2)) / want[:, own].std() for own in np.s_[:16, 16:]]
    assert report.measured.output_change == pytest.approx(max(by_part), rel=0.05)


@pytest.mark.parametrize("form", ["arrays", "batches"])
def test_several_inputs_and_a_subgraph(form):
    b = Builder(x=["n", 16, 6, 6], kind=["n"], gain=[3])
    y = b.Relu(b.conv("x", density=1))
    results = [helper.make_tensor_value_info("inner", TensorProto.FLOAT, None)]
    branch = helper.make_graph([helper.make_node("Neg", [y], ["inner"])], "branch", [], results)
    y = b.If(b.Greater(b.ReduceSum("gain"), 0.0), then_branch=branch, else_branch=branch)
    y = b.conv(b.Add(y, b.Gather(b.normal(5, 16, 1, 1), "kind")), density=1)
    model = b.model(y)
    model.graph.input[1].type.tensor_type.elem_type = TensorProto.INT64
    feeds = {"x": X, "kind": np.arange(64) % 5, "gain": np.ones(3, np.float32)}
    batches = ({**feeds, "x": X[n : n + 8], "kind": feeds["kind"][n : n + 8]} for n in range(0, 64, 8))
    sparse, report = sparsify(model, 0.8, calibration=feeds if form == "arrays" else batches, int8=True)
    assert report.measured.samples == 8 and changes(model, sparse, feeds)[0] < 0.1
    with pytest.raises(ValueError, match="has the inputs"):
        sparsify(model, 0.8, calibration=X)
    with pytest.raises(ValueError, match="as many samples"):
        sparsify(model, 0.8, calibration={**feeds, "x": X[:9]})


def test_an_excluded_layer_stays_and_a_default_input_may_be_added():
    b = Builder(x=[1, 16, 6, 6], shift=[1, 16, 6, 6])
    y = b.Relu(b.conv(b.Relu(b.Add(b.conv("x", density=1), "shift")), density=1, name="kept"))
    b.initializers.append(numpy_helper.from_array(b.normal(1, 16, 6, 6), "shift"))
    model = b.model(b.conv(y, density=1))
    sparse, report = sparsify(model, 0.8, calibration=X[:24], int8=True, exclude="kept")
    np.testing.assert_array_equal(weights_of(sparse, "kept"), weights_of(model, "kept"), strict=True)
    assert report.layers[1].skipped == "excluded" and 0.78 < report.flops_after / report.flops_before <= 0.8
    assert changes(model, sparse, {"x": UNSEEN["x"][:1]})[0] < 0.15


def test_max_change_gives_a_sparser_model_for_a_looser_limit():
    reports = [sparsify(network(), calibration=X[:16], int8=True, max_change=own)[1] for own in (0.02, 0.05)]
    assert reports[0].measured.output_change <= 0.02 < reports[1].measured.output_change <= 0.05
    assert reports[1].flops_after < reports[0].flops_after < reports[0].flops_before


def test_a_limit_that_nothing_meets_changes_nothing():
    sparse, report = sparsify(network(), calibration=X[:8], int8=True, max_change=1e-5)
    assert changes(network(), sparse, UNSEEN)[0] < 1e-5 and "max_change" in report.layers[0].skipped


@pytest.mark.parametrize("calibration", [None, X])
def test_in_float32_the_blocks_hold_whole_filters(calibration):
    sparse, report = sparsify(network(), 0.5, calibration=calibration, block=(1, 4), exclude=["third", "head"])
    assert "QuantizeLinear" not in {node.op_type for node in sparse.graph.node}
    is_held = weights_of(sparse, "first") != 0
    assert (is_held.any(axis=(2, 3)) == is_held.all(axis=(2, 3))).all()
    assert is_held.mean() == pytest.approx(report.layers[0].density) and is_held.mean() < 0.8
    np.testing.assert_array_equal(weights_of(sparse, "third"), weights_of(network(), "third"))


def test_the_report_says_when_dense_int8_would_serve_and_when_too_much_is_lost(monkeypatch):
    for after, is_said in (0.95, True), (0.5, False):
        measured = _sparsify.Measurements(8, 2 * after, 1, 1, 2, after, seconds_dense_int8=1)
        monkeypatch.setattr(_sparsify._OnnxModel, "measure", lambda *_, own=measured: own)
        report = sparsify(network(), {"first": 0.5}, calibration=X[:8], int8=True)[1]
        assert ("Dense int8 would serve as well" in str(report)) == is_said
        assert ("probably ruined" in str(report)) == is_said


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"calibration": None}, "int8 needs calibration"),
        ({"calibration": X.transpose(0, 2, 3, 1)}, "batches of shape"),
        ({"calibration": (X * 50).astype(np.uint8)}, "normalise"),
        ({"calibration": X * np.float32([[[1] * 5 + [np.nan]]])}, "NaN"),
        ({"calibration": X.astype(float) * 1e60}, "do not fit"),
        ({"calibration": X[:3]}, "at least 8"),
        ({"max_change": 0.1, "density": 0.5}, "not both"),
        ({"max_change": 10}, "between 0 and 1"),
        ({"density": {"fifth": 0.5}}, "fifth"),
        ({"exclude": "fifth"}, "fifth"),
        ({"block": "quads"}, "block"),
    ],
)
def test_bad_input_is_refused_before_the_work(options, cause, monkeypatch):
    monkeypatch.delattr(_sparsify, "OnnxNetwork")
    with pytest.raises((ValueError, TypeError), match=cause):
        sparsify(network(), **{"calibration": X, "int8": True} | options)


def test_a_compiled_model_is_refused(pruned):
    with pytest.raises(ValueError, match="compiled already"):
        sparsify(blocksparse.onnx.compile(pruned[0], force=True, verbose=False), 0.5)


def test_dense_int8_is_compiled_where_the_runtime_would_fall_back_to_floats():
    b = Builder(x=["n", 64, 7, 7])

    def convolve(x):
        return b.Conv(x, b.normal(64, 64, 3, 3) / 24, pads=[1] * 4)

    x = b.Relu(convolve("x"))
    for _ in range(2):
        x = b.Relu(b.Add(convolve(b.Relu(convolve(x))), x))
    rounded, _ = sparsify(b.model(x), calibration=images(16, 64, size=7), int8=True)
    assert blocksparse.onnx.compile(rounded, verbose=False, return_report=True)[1].converted == 5
