"""The operator library against the runtime's own nodes, one node at a time."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

from blocksparse.core import _c_api
from blocksparse.core._epilogue import ACTIVATION_NAMES
from blocksparse.lut import ChannelMap
from blocksparse.onnx import InferenceSession, library_path
from blocksparse.onnx import _operators as operators
from blocksparse.onnx._operators import Convolution, Geometry

AUTO_PADS = ("NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def value(name, shape=None):
    return ir.val(name, ir.DataType.FLOAT, shape)


def model_of(*nodes):
    read = dict.fromkeys(v for node in nodes for v in node.inputs if v is not None and v.producer() is None)
    nodes[-1].outputs[0].dtype = ir.DataType.FLOAT
    graph = ir.Graph(
        [v for v in read if v.const_value is None],
        nodes[-1].outputs,
        nodes=nodes,
        initializers=[v for v in read if v.const_value is not None],
        opset_imports={"": 22, operators.DOMAIN: operators.OPSET},
        name="test",
    )
    return ir.to_proto(ir.Model(graph, ir_version=10))


def session_of(*nodes, threads=2):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return InferenceSession(model_of(*nodes), options)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def last(x):
    return np.ascontiguousarray(np.moveaxis(x, 1, -1))


def layer_of(geometry=None, channel_map=None, **settings):
    rng, geometry = np.random.default_rng(0), geometry or Geometry((3, 3), pads=(1, 1, 1, 1))
    channel_map = channel_map or ChannelMap([([0, 2, 4], [1, 0]), ([1, 2], [2, 5, 0])], 5, 7)
    weights = normal(rng, channel_map.pair_count, *geometry.kernel_shape)
    return Convolution(channel_map, geometry, weights, normal(rng, channel_map.out_channels), **settings)


def our_node(layer, residual=None):
    return operators.conv(layer, value("x"), residual, name="layer")


def stock_session(layer):
    inputs, outputs = layer.channel_map.pair_channels()
    dense = np.zeros((layer.channel_map.out_channels, layer.channel_map.in_channels, *layer.weights.shape[1:]), "f")
    np.add.at(dense, (outputs, inputs), layer.weights)
    arrays = {"w": dense.swapaxes(0, 1).copy() if layer.transposed else dense, "b": layer.bias}
    constants = [ir.val(name, const_value=ir.tensor(array)) for name, array in arrays.items() if array is not None]
    op_type = "ConvTranspose" if layer.transposed else "Conv"
    return session_of(ir.node(op_type, [value("x"), *constants], layer.geometry.attributes()), threads=1)


def run(session, x, **others):
    return session.run(None, {"x": x, **others})[0]


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def assert_alike(ours, stock, x, channels_last=True):
    """The stock node's result, or an error where it gives one."""
    move = last if channels_last else np.asarray
    try:
        expected = run(stock, x)
    except Exception as error:
        if "padding values must be non-negative" in str(error):  # its MaxPool cannot crop, as its AveragePool does
            return
        with pytest.raises(Exception, match="blocksparse: "):
            run(ours, move(x))
    else:
        assert_close(run(ours, move(x)), move(expected))


def random_geometry(rng):
    rank, auto_pad = rng.integers(1, 4), str(rng.choice(AUTO_PADS))
    kernel, strides = rng.integers(1, 5, rank), rng.integers(1, 5, rank)
    dilations = rng.integers(1, 2 if "SAME" in auto_pad else 3, rank)
    pads = rng.integers(0, np.tile(kernel, 2)).tolist() if auto_pad == "NOTSET" else ()
    return Geometry(kernel.tolist(), strides.tolist(), dilations.tolist(), pads, auto_pad)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("seed", range(60))
def test_convolutions_of_any_geometry(seed, transposed):
    rng = np.random.default_rng(seed)
    geometry = random_geometry(rng)
    if transposed:
        geometry = replace(geometry, output_padding=rng.integers(0, geometry.strides).tolist())
    layer = layer_of(geometry, transposed=transposed, channels_last=bool(seed % 3))
    layer = replace(layer, bias=None) if seed % 4 == 0 else layer
    ours, stock = session_of(our_node(layer)), stock_session(layer)
    for batch in (1, 2, 0, 3):
        x = normal(rng, batch, 5, *rng.integers(1, 12, len(geometry.kernel_shape)))
        assert_alike(ours, stock, x, layer.channels_last)


@pytest.mark.parametrize("auto_pad", ["NOTSET", "SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("output_shape", [(9, 11), (10, 12), (11, 15), (12, 16), (8, 13)])
def test_output_shape(auto_pad, output_shape):
    layer = layer_of(Geometry((3, 3), (2, 3), auto_pad=auto_pad, output_shape=output_shape), transposed=True)
    assert_alike(session_of(our_node(layer)), stock_session(layer), normal(np.random.default_rng(1), 2, 5, 5, 5))


@pytest.mark.parametrize("shape", [(2, 4, 6, 6), (2, 5, 6), (2, 5, 6, 6, 6), (2, 5, 0, 6), (2, 5, 2, 6)])
def test_a_wrong_shape_is_an_error(shape):
    layer, x = layer_of(Geometry((3, 3))), np.zeros(shape, "f")
    with pytest.raises(Exception, match=r"INVALID_ARGUMENT.*blocksparse: .*input"):
        run(session_of(our_node(layer)), last(x))


def activate(name, x):
    from scipy.special import erf

    return {
        "linear": x,
        "relu": np.maximum(x, 0),
        "relu6": np.clip(x, 0, 6),
        "leaky_relu": np.where(x < 0, 0.3 * x, x),
        "silu": x / (1 + np.exp(-x)),
        "hard_silu": x * np.clip(x + 3, 0, 6) / 6,
        "gelu": x * (1 + erf(x / np.sqrt(2))) / 2,
    }[name]


@pytest.mark.parametrize("activation", ACTIVATION_NAMES)
def test_residuals_that_broadcast_either_way(activation):
    rng, layer = np.random.default_rng(2), layer_of(activation=activation, alpha=0.3)
    ours, stock = session_of(our_node(layer, value("r"))), stock_session(layer)
    x = normal(rng, 1, 5, 1, 6)
    sums = last(run(stock, x))
    for shape in [(1, 1, 6, 7), (1, 1, 1, 7), (3, 4, 6, 7), (3, 1, 6, 1), (7,), (), (2, 1, 1, 1, 1), (0, 1, 6, 7)]:
        residual = normal(rng, *shape)
        assert_close(run(ours, last(x), r=residual), activate(activation, sums + residual))
    with pytest.raises(Exception, match="does not broadcast"):
        run(ours, last(x), r=normal(rng, 1, 1, 5, 7))


@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize("is_the_input_too", [False, True])
def test_a_residual_that_may_be_overwritten(kernel, is_the_input_too):
    geometry, shape = Geometry((kernel,) * 2, auto_pad="SAME_UPPER"), ["n", 12, 12, 64]
    layer = layer_of(geometry, ChannelMap.grouped(64, 64, 2))
    layer = replace(layer, weights=layer.weights / 16)
    x = value("x", shape)
    first = operators.conv(layer, x, name="first")
    second = operators.conv(layer, first.outputs[0] if is_the_input_too else x, first.outputs[0], name="second")
    first.outputs[0].shape = second.outputs[0].shape = ir.Shape(shape)
    images, stock = normal(np.random.default_rng(3), 2, 64, 12, 12), stock_session(layer)
    once = run(stock, images)
    expected = once + (run(stock, once) if is_the_input_too else once)
    assert_close(run(session_of(first, second, ir.node("Neg", second.outputs)), last(images)), -last(expected))


@pytest.fixture(params=_c_api.core().bs_cpu_available_isas().split())
def each_isa(request):
    _c_api.core().bs_cpu_force_isa(request.param)
    yield
    _c_api.core().bs_cpu_force_isa(None)


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool"])
def test_pools_of_any_geometry(op_type, each_isa):
    for seed in range(80):
        rng = np.random.default_rng(seed)
        counts_padding = int(op_type == "AveragePool" and rng.integers(2))
        geometry = replace(random_geometry(rng), ceil_mode=int(rng.integers(2)), count_include_pad=counts_padding)
        ours = session_of(operators.pool(op_type, value("x"), geometry))
        stock = session_of(ir.node(op_type, [value("x")], geometry.attributes()), threads=1)
        for batch, channels in [(2, 3), (1, 83), (0, 8)]:
            assert_alike(ours, stock, normal(rng, batch, channels, *rng.integers(1, 12, len(geometry.kernel_shape))))


def test_a_maximum_keeps_nans_and_infinities(each_isa):
    x = normal(np.random.default_rng(4), 1, 40, 37)
    x[0, ::7, ::3], x[0, 4:8, 1], x[0, 9] = np.nan, -np.inf, np.inf
    result = run(session_of(operators.pool("MaxPool", value("x"), Geometry((4,), (4,)))), x)
    np.testing.assert_array_equal(result, x.reshape(1, 10, 4, 37).max(2))


@pytest.mark.parametrize("shape", [(1, 7, 7, 2050), (3, 9, 5), (2, 3, 4, 5, 33), (0, 2, 2, 4), (1, 700, 700, 3)])
def test_global_average(shape, each_isa):
    x = normal(np.random.default_rng(5), *shape) + 100
    expected = x.mean(tuple(range(1, x.ndim - 1)), np.float64, keepdims=True)
    result = run(session_of(operators.pool("GlobalAveragePool", value("x"))), x)
    np.testing.assert_allclose(result, expected, rtol=3e-6)


def test_moving_channels(each_isa):
    rng = np.random.default_rng(6)
    to_last, to_first = (session_of(operators.move_channels(value("x"), last=end)) for end in (True, False))
    for channels in (1, 2, 3, 5, 8, 17, 64, 131):
        for batch, *size in [(1, 1), (2, 7, 7), (1, 3, 4, 5), (2, 67, 65), (0, 4), (1, 0)]:
            x = normal(rng, batch, channels, *size)
            np.testing.assert_array_equal(run(to_last, x), last(x), strict=True)
            np.testing.assert_array_equal(run(to_first, last(x)), x, strict=True)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_node_reads_back(transposed):
    geometry = Geometry((2, 3), (2, 1), auto_pad="SAME_LOWER")
    layer = layer_of(geometry, transposed=transposed, activation="leaky_relu", alpha=0.25, channels_last=False)
    read = operators.read_conv(ir.from_proto(model_of(our_node(layer))).graph[0])
    for name, expected in vars(layer).items():
        assert np.array_equal(getattr(read, name), expected), name


def test_any_flipped_bit_of_the_tables_stops_the_load():
    tables = our_node(layer_of()).attributes["tables"].value.numpy()
    for bit in [*range(96, 104), *np.random.default_rng(7).integers(0, 8 * len(tables), 80)]:
        node, damaged = our_node(layer_of()), tables.copy()
        damaged[bit // 8] ^= 1 << bit % 8
        node.attributes["tables"] = ir.AttrTensor("tables", ir.tensor(damaged))
        with pytest.raises(ValueError, match="damaged"):
            operators.read_conv(node)
        with pytest.raises(Exception, match='cannot load the Conv node "layer"'):
            session_of(node)


@pytest.mark.parametrize(
    ("attribute", "message"),
    [
        (ir.AttrInt64("format_version", 2), "format version 2.*upgrade blocksparse"),
        (ir.AttrInt64s("kernel_shape", [3, 2]), r"tables need W of shape \(72\), got \(108\)"),
        (ir.AttrInt64s("kernel_shape", [1, 1, 3, 3]), "kernel_shape"),
        (ir.AttrInt64("transposed", 1), r"tables need B of shape \(5\)"),
        (ir.AttrInt64s("strides", [1, 0]), "strides must be from 1"),
        (ir.AttrInt64s("pads", [1, 1]), "pads must have 4 numbers"),
        (ir.AttrString("activation", "tanh"), "activation must be one of"),
        (ir.AttrString("tables", "text"), "tables is missing or damaged"),
    ],
)
def test_a_node_that_does_not_hold_together_stops_the_load(attribute, message):
    node = our_node(layer_of())
    node.attributes[attribute.name] = attribute
    with pytest.raises(Exception, match=message):
        session_of(node)


def test_weights_must_be_constant():
    node = our_node(layer_of())
    node.replace_input_with(1, value("w"))
    with pytest.raises(Exception, match="W is packed once"):
        session_of(node)


def test_weights_are_packed_once():
    session, x = session_of(our_node(layer_of())), np.ones((1, 9, 9, 5), "f")
    for _ in range(5):
        run(session, x)
    before = _c_api.core().bs_unprepared_calls()
    run(session, x)
    assert _c_api.core().bs_unprepared_calls() == before


def test_eight_threads_share_a_session():
    geometry = Geometry((3, 3), (2, 1), auto_pad="SAME_LOWER")
    layer = layer_of(geometry, ChannelMap.random(32, 32, 8, 0.5))
    ours, stock, rng = session_of(our_node(layer)), stock_session(layer), np.random.default_rng(8)
    images = [normal(rng, 2, 32, *rng.integers(1, 40, 2)) for _ in range(200)]
    with ThreadPoolExecutor(8) as pool:
        for x, result in zip(images, pool.map(lambda x: run(ours, last(x)), images), strict=True):
            assert_close(result, last(run(stock, x)))


def test_options_serve_several_sessions():
    options, model = onnxruntime.SessionOptions(), model_of(operators.move_channels(value("x"), last=True))
    for _ in range(2):
        assert run(InferenceSession(model, options), np.ones((1, 2, 3), "f")).shape == (1, 3, 2)


GROWTH = """
import ctypes, sys, numpy as np, onnxruntime

def megabytes():
    ctypes.CDLL(None).malloc_trim(0)
    return int(open("/proc/self/statm").read().split()[1]) / 256

def load():
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(sys.argv[1])
    return onnxruntime.InferenceSession(sys.argv[2], options)

def growth(step):
    for index in range(250):
        start = megabytes() if index == 50 else start if index else 0
        step(index)
    return megabytes() - start

session = load()
sizes = [(20, 20), *np.random.default_rng(0).permutation(np.mgrid[1:20, 1:20].reshape(2, -1).T)]
print(growth(lambda index: session.run(None, {"x": np.ones((1, *sizes[index], 128), "f")})))
print(growth(lambda index: load().run(None, {"x": np.ones((1, 4, 4, 128), "f")})))
"""


def test_memory_does_not_grow_with_sizes_or_sessions(tmp_path):
    """In a process without our Python package. A leak of the packed weights would be 60 MB each time."""
    layer = layer_of(Geometry((3, 3), auto_pad="SAME_UPPER"), ChannelMap.grouped(128, 128, 2))
    (path := tmp_path / "model.onnx").write_bytes(model_of(our_node(layer)).SerializeToString())
    output = subprocess.check_output([sys.executable, "-c", GROWTH, library_path(), path], text=True)
    by_sizes, by_sessions = map(float, output.split())
    assert by_sizes < 8 and by_sessions < 4
