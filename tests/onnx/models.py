"""Builds small ONNX models, and compares compiled ones with the runtime's results on the originals."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import blocksparse.onnx


class Builder:
    """`b.Relu("x")` adds a node and returns its result's name. An array among the inputs becomes an initializer."""

    def __init__(self, seed=0, opset=17, **inputs):
        self.rng, self.opset, self.inputs = np.random.default_rng(seed), opset, inputs
        self.nodes, self.initializers = [], []

    def __getattr__(self, kind):
        def add(*inputs, name=None, outputs=1, **attributes):
            results = [f"t{len(self.nodes)}{'_' * index}" for index in range(outputs)]
            names = [own if isinstance(own, str) else self.constant(own) for own in inputs]
            self.nodes.append(helper.make_node(kind, names, results, name or f"{kind}{len(self.nodes)}", **attributes))
            return results[0] if outputs == 1 else results

        return add

    def constant(self, values):
        array = np.asarray(values, np.float32 if isinstance(values, float) else None)
        self.initializers.append(numpy_helper.from_array(array, name := f"c{len(self.initializers)}"))
        return name

    def normal(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def weights(self, outputs, inputs, *taps, density=0.25, block=(4, 4)):
        """Each tile of outputs keeps at least one block."""
        ranks = self.rng.random((-(-outputs // block[1]), -(-inputs // block[0]))).argsort(axis=1)
        tiles = ranks < max(1, round(density * ranks.shape[1]))
        kept = np.kron(tiles, np.ones(block[::-1], bool))[:outputs, :inputs]
        return (self.normal(outputs, inputs, *taps).T * kept.T).T / np.float32(
            np.sqrt(kept.sum(1).max() * np.prod(taps))
        )

    def conv(self, x, channels=16, size=3, density=0.25, block=(4, 4), **attributes):
        weights = self.weights(channels, channels, size, size, density=density, block=block)
        return self.Conv(x, weights, self.normal(channels), **{"pads": [size // 2] * 4} | attributes)

    def batch_norm(self, x, channels=16):
        return self.BatchNormalization(x, *self.normal(3, channels), 1 + self.normal(channels) ** 2)

    def model(self, *outputs, dtype=TensorProto.FLOAT):
        inputs = [helper.make_tensor_value_info(name, dtype, shape) for name, shape in self.inputs.items()]
        results = [helper.make_tensor_value_info(name, dtype, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", inputs, results, self.initializers)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)


def session(model, optimizes=True, threads=1):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    if not optimizes:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return blocksparse.onnx.InferenceSession(model, options)


def feeds_of(model, seed=0, **sizes):
    """`sizes` are those of the dynamic axes, by their names."""
    rng, defaults = np.random.default_rng(seed), {own.name for own in model.graph.initializer}
    return {
        own.name: rng.standard_normal([size.dim_value or sizes[size.dim_param] for size in kind.shape.dim]).astype(
            helper.tensor_dtype_to_np_dtype(kind.elem_type)
        )
        for own in model.graph.input
        if own.name not in defaults
        for kind in [own.type.tensor_type]
    }


def assert_same_results(model, fast, feeds):
    for want, got in zip(session(model, optimizes=False).run(None, feeds), session(fast).run(None, feeds), strict=True):
        scale = np.abs(want).max(initial=1)
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=2e-5 * scale, strict=True)


def compiled(model, force=True, exclude=None, **sizes):
    """With the report, once the results and the interface have been checked."""
    before = model.SerializeToString()
    fast, report = blocksparse.onnx.compile(model, force=force, exclude=exclude, verbose=False, return_report=True)
    assert model.SerializeToString() == before
    assert (fast.graph.input, fast.graph.output) == (model.graph.input, model.graph.output)
    onnx.shape_inference.infer_shapes(fast, strict_mode=True)
    assert_same_results(model, fast, feeds_of(model, **sizes))
    return fast, report


def operators(model):
    """Ours in capitals, and any that only changes the layout as "T"."""
    moves = ("Transpose", "ChannelsLast", "ChannelsFirst")
    kinds = (
        "T" if own.op_type in moves else own.op_type.upper() if own.domain else own.op_type for own in model.graph.node
    )
    return " ".join(kinds)
