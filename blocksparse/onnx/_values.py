"""Small questions about the nodes and values of `onnx_ir`, and the folding of constants."""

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


def operator(node: ir.Node | None) -> str:
    """Its name if it is a standard one, or else nothing."""
    return node.op_type if node is not None and node.domain in ("", "ai.onnx") else ""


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
        if node.op_type in _NEVER_FOLDED or not operator(node):
            return False
        return True if node in for_weights and node.op_type not in ("ConstantOfShape", "Expand", "Tile") else None

    optimizer.fold_constants(model, output_size_limit=2**31, should_fold=should_fold)
