"""Treat alike the tensors among which the data shares out its rows, as a router does.

The next step may send the rows elsewhere. So to drop only those of the busy experts saves nothing.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache

from ..ir.actions import KEEP, KEPT, Choice
from ..ir.names import unnumbered
from ..ir.problem import Moved
from ..lower.problem import Lowered
from ..simulate import Solution, evaluate


def evened_out(lowered: Lowered, choices: Sequence[Choice], moved: Moved, target: int) -> Solution:
    """Where a layer's experts differ, all drop. In the last layers all keep, if there is room."""
    nodes = lowered.problem.nodes
    uneven = [
        (group, choices[max(dropped, key=lambda node: nodes[node].nbytes)])
        for group in _peers(lowered)
        for dropped in [[node for node in group if choices[node].action is not KEEP]]
        if 0 < len(dropped) < len(group)
    ]

    @cache
    def dropping(count: int) -> Solution:
        evened = list(choices)
        for number, (group, dropped) in enumerate(uneven):
            choice = dropped if number < count else KEPT
            for node in group:
                if choice.action in nodes[node].allowed:
                    evened[node] = choice
        return evaluate(lowered, tuple(evened), moved)

    return dropping(bisect_left(range(len(uneven)), True, key=lambda n: dropping(n).peak <= target))


def _peers(lowered: Lowered) -> Iterable[list[int]]:
    """In the order of the forward."""
    peers: defaultdict[tuple[int, str, str], list[int]] = defaultdict(list)
    for node, storage in enumerate(lowered.storages):
        if storage.routing_depth:
            line = storage.node.meta["op"].line
            peers[storage.routing_depth, unnumbered(storage.name), line].append(node)
    return peers.values()
