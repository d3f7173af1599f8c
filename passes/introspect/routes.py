"""Find some nodes of an autograd graph again in the next one, without a walk over all of it."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..torch_compat.autograd import sequence_number

_OUTPUTS = -1


class Hop(NamedTuple):
    start: int
    """The hop that it goes on from, unless it starts from an output."""
    edge: int
    kind: type
    age: int
    """How many nodes the call had made before this one."""


class Walk:
    """The nodes that a call has made, from the sequence number `first` on."""

    def __init__(self, outputs: Sequence[Tensor], first: int) -> None:
        self._first, self.hops, self._places = first, list[Hop](), dict[Any, int]()
        self._reached_by: dict[Any, tuple[Any, int]] = {}
        waiting: list[Any] = [(tensor.grad_fn, None, edge) for edge, tensor in enumerate(outputs)]
        for node, child, edge in waiting:
            if node is not None and node not in self._reached_by and sequence_number(node) >= first:
                self._reached_by[node] = child, edge
                waiting += [(each, node, at) for at, (each, _) in enumerate(node.next_functions)]

    @property
    def nodes(self) -> list[Any]:
        return list(self._reached_by)

    def place_of(self, node: Any) -> int:
        """In what `followed` returns. It adds the shortest way there to `hops`."""
        way, last = [], node
        while last is not None and last not in self._places:
            way.append(last)
            last = self._reached_by[last][0]
        for each in reversed(way):
            child, edge = self._reached_by[each]
            start, self._places[each] = self._places.get(child, _OUTPUTS), len(self.hops)
            self.hops.append(Hop(start, edge, type(each), sequence_number(each) - self._first))
        return self._places[node]


def followed(hops: Iterable[Hop], outputs: Sequence[Tensor], first: int) -> list[Any] | None:
    """The node at the end of each hop, or None if this graph is another."""
    nodes: list[Any] = []
    try:
        for start, edge, kind, age in hops:
            node = outputs[edge].grad_fn if start < 0 else nodes[start].next_functions[edge][0]
            if type(node) is not kind or sequence_number(node) != first + age:
                return None
            nodes.append(node)
    except IndexError:
        return None
    return nodes
