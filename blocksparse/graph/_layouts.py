"""Which tensors of a channels-first model can lie channels last in memory, as our fastest kernels want them."""

from ._graph import Graph
from ._nodes import Convolution, Node, Opaque, Tensor


def takes_any_layout(node: Node) -> bool:
    """Whether it gives the same values for images in any order in memory."""
    if isinstance(node, Convolution):
        return node.is_replaced and not node.channels_last
    return node.takes_any_layout if isinstance(node, Opaque) else True


def channels_last_tensors(graph: Graph) -> set[Tensor]:
    """The results of our layers, and all that is made of them by nodes that take any layout.

    A writer restores the original's layout where one of these is an output, or reaches any other node.
    """
    found: set[Tensor] = set()
    for node in filter(takes_any_layout, graph.nodes):
        if isinstance(node, Convolution) or not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found
