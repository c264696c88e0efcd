"""Small questions about the nodes and values of `onnx_ir`, and the folding of constants."""

import contextlib
import math
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

# Each result depends on the same element of each input, after broadcasting.
ELEMENTWISE = frozenset(
    {
        *("Abs", "Add", "Ceil", "Celu", "Clip", "Cos", "Div", "Elu", "Erf", "Exp", "Floor", "Gelu", "HardSigmoid"),
        *("HardSwish", "Identity", "LeakyRelu", "Log", "Max", "Mean", "Min", "Mish", "Mul", "Neg", "Pow", "PRelu"),
        *("Reciprocal", "Relu", "Round", "Selu", "Sigmoid", "Sign", "Sin", "Softplus", "Softsign", "Sqrt", "Sub"),
        *("Sum", "Swish", "Tanh", "ThresholdedRelu", "Where", "Greater", "Less", "GreaterOrEqual", "LessOrEqual"),
    }
)
CONVOLUTIONS = ("Conv", "ConvTranspose")
PRODUCTS = ("MatMul", "Gemm")
# Folding these would turn a quantised layer into a float one.
_NEVER_FOLDED = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear")
# These make a large tensor of a small one, which would swell the file.
_GROWING, _MOST_GROWTH = ("ConstantOfShape", "Expand", "Tile"), 2**12


def operator(node: ir.Node | None) -> str:
    """Its name if it is a standard one, or else nothing."""
    return node.op_type if node is not None and node.domain in ("", "ai.onnx") else ""


def extension(node: ir.Node | None) -> str:
    """Its name if it is one of ONNX Runtime's own, or else nothing."""
    return node.op_type if node is not None and node.domain == "com.microsoft" else ""


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def operand(node: ir.Node, place: int) -> ir.Value | None:
    """None if it is left out."""
    return node.inputs[place] if place < len(node.inputs) else None


def is_constant(value: ir.Value | None) -> bool:
    """An initializer that is also an input is not, since a caller may feed another."""
    return value is not None and not value.is_graph_input() and ir.convenience.get_const_tensor(value) is not None


def constant(value: ir.Value | None) -> NDArray[Any] | None:
    return ir.convenience.get_const_tensor(value).numpy() if is_constant(value) else None


def scalar(value: ir.Value | None) -> float | None:
    """Of a constant with one element."""
    array = constant(value)
    return float(array.item()) if array is not None and array.size == 1 else None


def has_disputed_padding(pool: ir.Node) -> bool:
    """The runtime pads a dilated pool otherwise than the standard says."""
    return bool(attribute(pool, "auto_pad", "").startswith("SAME") and max(attribute(pool, "dilations") or [1]) > 1)


def fold_constants(model: ir.Model) -> None:
    """Computes what depends on constants alone: whatever is small, and the weights of layers at any size."""
    from onnxscript import optimizer  # it takes a second to import

    layers = (node for node in model.graph if operator(node) in (*CONVOLUTIONS, *PRODUCTS))
    waiting, for_weights = [value for node in layers for value in node.inputs[1:]], set[ir.Node]()
    while waiting:
        if (value := waiting.pop()) is not None and (node := value.producer()) and node not in for_weights:
            for_weights.add(node)
            waiting += node.inputs

    def should_fold(node: ir.Node) -> bool | None:
        if node.op_type in _NEVER_FOLDED or "Sequence" in node.op_type or len(node.outputs) > 1 or not operator(node):
            return False
        if node.op_type in _GROWING:
            sizes = constant(operand(node, len(node.inputs) - 1))
            return sizes is not None and math.prod(sizes.ravel().tolist()) <= _MOST_GROWTH
        return True if node in for_weights else None

    with contextlib.suppress(RuntimeError):  # at a node that it cannot handle; those before it stay folded
        optimizer.fold_constants(model, output_size_limit=2**31, should_fold=should_fold)
