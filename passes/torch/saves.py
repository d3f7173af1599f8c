"""What the nodes of an autograd graph have saved, and the way to each save."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from .autograd import sequence_number


@functools.cache
def _saved_slots(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def context_of(node: Any) -> dict[str, Any]:
    """What a custom Function has stored on its `ctx`."""
    return getattr(node, "__dict__", {})


def saved_by(node: Any) -> Iterator[Any]:
    """What an autograd node holds, without unpacking: tensors, or what a pack hook returned."""
    return (saved for _, _, saved in _named_saves(node))


def _named_saves(node: Any) -> Iterator[tuple[str, int | None, Any]]:
    for name in _saved_slots(type(node)):  # type: ignore[arg-type]
        try:
            slot = getattr(node, name)
        except RuntimeError:  # A backward pass has already released it.
            continue
        for index, saved in enumerate(slot) if isinstance(slot, tuple) else [(None, slot)]:
            if saved is not None:
                yield name, index, saved.data


class SaveSite(NamedTuple):
    node: int
    name: str
    position: int | None
    """In a list of saves."""


class Route(NamedTuple):
    """A way through an autograd graph. It starts with the nodes of the outputs."""

    hops: list[tuple[int, int]]
    """To each further node: from which one, and by which of its edges."""
    kinds: list[tuple[int, type]]
    """Of all nodes but views, for which torch picks other ops under a mode."""


class GraphMap:
    """The nodes that lead to some outputs, and a shortest way to each."""

    def __init__(self, outputs: list[Tensor], since: int) -> None:
        self._nodes: list[Any] = [tensor.grad_fn for tensor in outputs]
        self._starts, self._since = len(outputs), since
        self._hops: dict[int, tuple[int, int]] = {}
        found = set(self._nodes)
        for number, node in enumerate(self._nodes):
            for edge, (parent, _) in enumerate(node.next_functions if self._is_new(node) else ()):
                if parent not in found and self._is_new(parent):
                    found.add(parent)
                    self._hops[len(self._nodes)] = number, edge
                    self._nodes.append(parent)

    def _is_new(self, node: Any) -> bool:
        return node is not None and sequence_number(node) >= self._since

    def saves(self) -> Iterator[tuple[SaveSite, Any]]:
        for node, number in {node: n for n, node in reversed([*enumerate(self._nodes)])}.items():
            for name, position, saved in _named_saves(node) if self._is_new(node) else ():
                yield SaveSite(number, name, position), saved

    def route_to(self, sites: list[SaveSite]) -> tuple[Route, list[SaveSite]]:
        """Also the sites, with their nodes numbered along it."""
        needed = {*range(self._starts), *(site.node for site in sites)}
        for number in reversed(self._hops):
            if number in needed:
                needed.add(self._hops[number][0])
        order = {old: new for new, old in enumerate(sorted(needed))}
        hops = [(order[self._hops[n][0]], self._hops[n][1]) for n in order if n in self._hops]
        kinds = ((new, type(self._nodes[old])) for old, new in order.items())
        route = Route(hops, [each for each in kinds if each[1].__name__ != "ViewBackward0"])
        return route, [site._replace(node=order[site.node]) for site in sites]


def saves_at(outputs: list[Tensor], route: Route, sites: list[SaveSite]) -> list[Any] | None:
    """Each has its `data`, and takes hooks of its own. None if the graph is another."""
    nodes: list[Any] = [tensor.grad_fn for tensor in outputs]
    try:
        for start, edge in route.hops:
            nodes.append(nodes[start].next_functions[edge][0])
        for number, kind in route.kinds:
            if type(nodes[number]) is not kind:
                return None
        return [
            getattr(nodes[node], name) if at is None else getattr(nodes[node], name)[at]
            for node, name, at in sites
        ]
    except (AttributeError, IndexError):
        return None
