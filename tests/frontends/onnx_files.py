"""Checks an exported file against the model that it came from."""

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

PRODUCTS = ("Conv", "ConvTranspose", "MatMul", "Gemm")


def assert_gives(path, images, wanted):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options)
    results = session.run(None, {own.name: x for own, x in zip(session.get_inputs(), images, strict=True)})
    for index, (got, want) in enumerate(zip(results, wanted, strict=True)):
        np.testing.assert_allclose(got, want, atol=2e-5 * np.abs(want).max(), err_msg=f"output {index}", strict=True)


def products_in(path):
    """For each convolution or matrix product: its groups, and how many weights are not zero, if they are constants."""
    model = onnx.load(path)
    onnx.checker.check_model(model)
    assert {node.domain for node in model.graph.node} == {""}
    constants = {own.name: own for own in model.graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in model.graph.node if node.op_type == "Constant"}
    return [
        (
            next((own.i for own in node.attribute if own.name == "group"), 1),
            np.count_nonzero(numpy_helper.to_array(constants[node.input[1]])) if node.input[1] in constants else None,
        )
        for node in model.graph.node
        if node.op_type in PRODUCTS
    ]
