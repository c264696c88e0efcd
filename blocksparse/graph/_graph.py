"""Nodes, and who reads and writes each tensor."""

from collections.abc import Iterable, Mapping
from typing import Any

from ._nodes import Convolution, Node, Tensor


class Graph:
    """A pass never changes one, but makes another.

    Args:
        nodes: Each after those that it reads from. They need not all connect: a part of the model that runs inside an
            opaque node may have nodes of its own.
        outputs: The tensors that something outside the graph reads.
    """

    def __init__(self, nodes: Iterable[Node], outputs: Iterable[Tensor]) -> None:
        self.nodes, self.outputs = tuple(nodes), tuple(outputs)
        self.convolutions = [node for node in self.nodes if isinstance(node, Convolution)]
        self._writers = {tensor: node for node in self.nodes for tensor in node.outputs}
        self._readers: dict[Tensor, list[Node | None]] = {tensor: [None] for tensor in self.outputs}
        for node in self.nodes:
            for tensor in node.inputs:
                self._readers.setdefault(tensor, []).append(node)

    def writer(self, tensor: Tensor) -> Node | None:
        return self._writers.get(tensor)

    def readers(self, tensor: Tensor) -> list[Node | None]:
        """Once for each reading. None stands for whatever is outside the graph."""
        return self._readers.get(tensor, [])

    def sole_reader(self, tensor: Tensor) -> Node | None:
        """The node that reads a tensor once, if nothing else reads it."""
        readers = self.readers(tensor)
        return readers[0] if len(readers) == 1 else None

    def replacing(self, changes: Mapping[Any, Node | None]) -> "Graph":
        """With other nodes in the places of some. None leaves a node out."""
        nodes = (changes.get(node, node) for node in self.nodes)
        return Graph((node for node in nodes if node is not None), self.outputs)
