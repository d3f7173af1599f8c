"""Treat alike the tensors among which the data shares out its rows, as a router does.

The next step may send the rows elsewhere. So to drop only those of the busy experts saves nothing.
"""

import re
from collections import defaultdict
from collections.abc import Sequence

from ..ir.actions import KEEP, Choice, Choices
from ..lower.problem import Lowered


def evened_out(lowered: Lowered, choices: Sequence[Choice]) -> Choices:
    """What one expert drops, the others drop too."""
    peers: defaultdict[tuple[object, ...], list[int]] = defaultdict(list)
    for node, storage in enumerate(lowered.storages):
        if storage.sized_in is not None:
            kind = re.sub(r"[#@]?[0-9]+", "", storage.name)
            peers[storage.sized_in, kind, storage.node.meta["op"].line].append(node)
    nodes, evened = lowered.problem.nodes, list(choices)
    for group in peers.values():
        if dropped := [node for node in group if choices[node].action is not KEEP]:
            choice = choices[max(dropped, key=lambda node: nodes[node].nbytes)]
            for node in set(group).difference(dropped):
                if choice.action in nodes[node].allowed:
                    evened[node] = choice
    return tuple(evened)
