"""The sizes of a graph's nodes in each step. Reading one is slow, so most are read off another.

No operand of a pointwise op is larger than its result. So where a node was as large as the one
that takes it, that one bounds it in every later graph with the same nodes and edges.
"""

import operator
from dataclasses import dataclass, field
from typing import Any

from ...introspect.graph_size import counted, result_bytes
from ...torch_compat.autograd import sequence_number

_MOST_GRAPHS = 16
_POINTWISE = {
    *("Add", "Clone", "Div", "Exp", "Gelu", "Mul", "Neg", "Pow", "Relu", "Rsqrt", "Sigmoid"),
    *("Silu", "Sqrt", "Sub", "Tanh"),
}
_WITH_ONE_RESULT = {*_POINTWISE, "Addmm", "Bmm", "Cat", "Convolution", "Mean", "Mm", "Sum"}
# Not `T`, whose edge the wiring may lack.
_VIEWS_OF_ALL = {"Permute", "ReshapeAlias", "Transpose", "UnsafeView", "Unsqueeze", "View"}


@dataclass
class _Seen:
    wiring: tuple[list[type], list[int | None]]
    largest: list[int]
    """Of each node that counts, the most that has been read from it."""
    read: list[int] = field(default_factory=list)
    """The places, among all nodes, of those that no other bounds."""
    bounds: list[int] = field(default_factory=list)
    """For each node that counts, the one in `read` that gives its size."""


class SizeReader:
    def __init__(self) -> None:
        self._seen: dict[int, _Seen] = {}

    def sizes(self, nodes: list[Any], edges: list[int | None]) -> tuple[list[int], bool]:
        """In bytes, of those that count, and whether some are only upper bounds.

        Such a bound is never above an earlier size.
        """
        wiring, seen = (list(map(type, nodes)), edges), self._seen.get(len(nodes))
        if not (seen and seen.wiring == wiring):
            self._seen[len(nodes)] = seen = _Seen(wiring, result_bytes(counted(nodes)))
            if len(self._seen) > _MOST_GRAPHS:
                del self._seen[next(iter(self._seen))]
            return seen.largest, False
        if seen.read:
            read = result_bytes(map(nodes.__getitem__, seen.read))
            sizes = list(map(read.__getitem__, seen.bounds))
            # An empty result says nothing of its operands.
            if sizes.count(0) == seen.largest.count(0) and all(
                map(operator.le, sizes, seen.largest)
            ):
                return sizes, True
        sizes = result_bytes(own := counted(nodes))
        bound = _bounds(nodes, dict(zip(own, sizes, strict=True)))
        seen.read = [place for place, node in enumerate(nodes) if bound.get(node) is node]
        numbers = {nodes[place]: number for number, place in enumerate(seen.read)}
        seen.bounds = [numbers[bound[node]] for node in own]
        seen.largest = list(map(max, sizes, seen.largest))
        return sizes, False


def _bounds(nodes: list[Any], sizes: dict[Any, int]) -> dict[Any, Any]:
    """For each node in `sizes`, the last one that is as large and cannot be smaller."""
    bound: dict[Any, Any] = {}
    for node in sorted(nodes, key=sequence_number, reverse=True):
        if node in sizes:
            bound.setdefault(node, node)
        if node in bound and (_op_of(node) in _POINTWISE or _op_of(node) in _VIEWS_OF_ALL):
            size = sizes[last := bound[node]]
            for parent, _ in node.next_functions if size else ():
                op = _op_of(parent)
                if op in _VIEWS_OF_ALL or (op in _WITH_ONE_RESULT and sizes.get(parent) == size):
                    bound.setdefault(parent, last)
    return bound


def _op_of(node: Any) -> str:
    """A custom Function's node has no number at the end of its name."""
    op, _, number = type(node).__name__.rpartition("Backward")
    return op if number.isdecimal() else ""
