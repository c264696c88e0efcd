"""Compiled models against ONNX's own node tests, and random graphs against the runtime."""

import numpy as np
import pytest
from onnx import numpy_helper

import blocksparse.onnx
from tests.onnx.models import Builder, assert_same_results, compiled, feeds_of, operators, session


def node_tests():
    """`collect_testcases` would import, and so compute, those of every operator."""
    from onnx.backend.test.case import node
    from onnx.backend.test.case.node import conv, convtranspose  # noqa: F401

    return [case for case in node._NodeTestCases if case.model.graph.node[0].op_type in ("Conv", "ConvTranspose")]


@pytest.mark.parametrize("case", node_tests(), ids=lambda case: case.name)
def test_node_tests_of_onnx(case):
    model, ((x, *constants), (want,)) = case.model, case.data_sets[0]
    names = [own.name for own in model.graph.input]
    model.graph.initializer.extend(map(numpy_helper.from_array, constants, names[1:]))
    del model.graph.input[1:]
    fast = blocksparse.onnx.compile(model, force=True, verbose=False)
    assert operators(fast) == "T CONV T"
    np.testing.assert_allclose(session(fast).run(None, {names[0]: x})[0], want, rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize("seed", range(60))
def test_random_layers(seed):
    rng = np.random.default_rng(seed)
    rank, groups, is_transposed = int(rng.integers(1, 4)), int(rng.choice([1, 1, 2, 8])), rng.random() < 0.4
    b = Builder(seed, int(rng.integers(11, 23)), x=["n", 8, *"dhw"[:rank]])
    size, mode = rng.integers(1, 4, rank).tolist(), str(rng.choice(["", "", "VALID", "SAME_UPPER", "SAME_LOWER"]))
    attributes = {"strides": rng.integers(1, 3, rank).tolist(), "group": groups}
    if mode:
        attributes["auto_pad"] = mode
    else:
        attributes |= {"pads": rng.integers(0, 3, 2 * rank).tolist(), "dilations": rng.integers(1, 3, rank).tolist()}
    if rng.random() < 0.5:
        attributes["kernel_shape"] = size
    x = b.Pad("x", np.insert(rng.integers(0, 2, (2, rank)), [0, 0], 0, axis=1).ravel()) if rng.random() < 0.4 else "x"
    shape = (8, 16 // groups) if is_transposed else (16, 8 // groups)
    layer = b.ConvTranspose if is_transposed else b.Conv
    y = layer(x, b.weights(*shape, *size, density=0.5, block=(2, 2)), b.normal(16), **attributes)
    assert compiled(b.model(b.Relu(b.batch_norm(y))), n=2, d=6, h=7, w=8)[1].converted == 1


def random_step(b, x, other):
    """Each keeps the shape, so that any two tensors can be joined."""
    nhwc, nchw = {"perm": [0, 2, 3, 1]}, {"perm": [0, 3, 1, 2]}
    either = b.rng.permutation([x, other]).tolist()
    layers = [
        lambda: b.conv(x, 32, int(b.rng.choice([1, 3])), b.rng.choice([0.1, 1]), b.rng.choice([1, 4, 16], 2).tolist()),
        lambda: b.Conv(x, b.weights(32, 32, 1, 1, block=(2, 16))[b.rng.permutation(32)]),
        lambda: b.Conv(x, b.normal(32, 1, 3, 3) / 3, group=32, auto_pad="SAME_UPPER"),
        lambda: b.conv(b.Pad(x, [0, 0, 2, 0, 0, 0, 0, 2]), 32, pads=[0] * 4),
        lambda: b.ConvTranspose(x, b.weights(32, 32, 3, 3), pads=[1] * 4),
        lambda: b.Conv(b.Concat(*either, axis=1), b.weights(32, 64, 1, 1)),
        lambda: b.Transpose(b.Add(b.MatMul(b.Transpose(x, **nhwc), b.weights(32, 32).T), b.normal(32)), **nchw),
    ]
    others = [
        *[lambda: b.Add(*either)] * 3,
        *[lambda: b.Relu(x), lambda: b.batch_norm(x, 32)] * 2,
        lambda: b.Mul(x, b.Sigmoid(other)),
        lambda: b.Mul(x, b.Sigmoid(x)),
        lambda: b.Sub(b.normal(32, 1, 1), x),
        lambda: b.Clip(x, -1.0, 2.0),
        lambda: b.Identity(x),
        lambda: b.Add(x, b.GlobalAveragePool(other)),
        lambda: b.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4),
        lambda: b.Resize(b.AveragePool(x, kernel_shape=[2, 2], strides=[2, 2]), "", "", b.Shape(other)),
        lambda: b.Transpose(b.Add(b.Relu(b.Transpose(x, **nhwc)), b.Transpose(other, **nhwc)), **nchw),
        lambda: b.Concat(*b.Split(x, axis=1, outputs=2)[::-1], axis=1),
        lambda: b.InstanceNormalization(x, *b.normal(2, 32), epsilon=0.1),
        lambda: b.Reshape(b.Flatten(x), b.Shape(x)),
    ]
    return b.rng.choice(layers if b.rng.random() < 0.4 else others)()


@pytest.mark.parametrize("seed", range(80))
def test_random_graphs(seed):
    b, tensors = Builder(seed, x=["n", 32, "h", "w"] if seed % 2 else [2, 32, 12, 10]), ["x"]
    for _ in range(14):
        source = tensors[-1] if b.rng.random() < 0.85 else str(b.rng.choice(tensors))
        tensors.append(random_step(b, source, str(b.rng.choice(tensors[-4:]))))
    model = b.model(*dict.fromkeys([tensors[-1], str(b.rng.choice(tensors[1:]))]))
    layers = [node.name for node in b.nodes if node.op_type == "Conv"]
    exclude = [name for name in layers if b.rng.random() < 0.15]
    fast, _ = compiled(model, force=seed % 4 != 3, exclude=exclude, n=2, h=12, w=10)
    assert_same_results(model, fast, feeds_of(model, n=1, h=5, w=7))
    assert blocksparse.onnx.compile(fast, exclude=exclude, verbose=False) == fast
