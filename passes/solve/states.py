"""The menu of the states. They are held through the whole step, as a span before the first."""

from collections.abc import Iterator
from itertools import permutations
from statistics import median

from ..ir.states import GRADIENTS, OPTIMIZER_STATE, OUTPUT, WEIGHTS
from ..lower.problem import Lowered
from ..lower.states import Away, State
from .selection import Candidate

_MOST_STEPS = 128


def state_candidates(lowered: Lowered) -> list[Candidate]:
    """Each one's `peak` is that of the optimizer's step."""
    states, in_update = lowered.states, int(lowered.fixed_total[-1])
    if not states:
        return [Candidate(0, 1, 0, in_update, 0.0)]
    total = sum(node.nbytes for node in states.nodes)
    return [
        Candidate(
            0,
            1,
            held=total + cost.during,
            peak=in_update + cost.in_update,
            seconds=cost.seconds,
            host_bytes=cost.host_bytes,
            away=away,
        )
        for away in dict.fromkeys(_selections(states.nodes))
        for cost in [states.cost(away)]
    ]


def _selections(nodes: list[State]) -> Iterator[Away]:
    """The beginnings of each order by kind and size. Large blocks need more room to travel."""
    pinned = [number for number, node in enumerate(nodes) if node.allowed == (True,)]
    free = [number for number, node in enumerate(nodes) if len(node.allowed) > 1]
    outputs = sorted((n for n in free if nodes[n].kind == OUTPUT), key=lambda n: -nodes[n].nbytes)
    blocks = [number for number in free if nodes[number].kind != OUTPUT]
    sizes = {
        n.kind: [m.nbytes for m in nodes if m.kind == n.kind]
        for n in {n.kind: n for n in nodes}.values()
    }
    large = {kind: 1.5 * median(own) for kind, own in sizes.items()}
    orders = {
        tuple(sorted(blocks, key=lambda n: key(nodes[n], kinds.index(nodes[n].kind))))
        for kinds in permutations((WEIGHTS, GRADIENTS, OPTIMIZER_STATE))
        for key in (
            lambda node, rank: (rank, node.nbytes),
            lambda node, rank: (node.nbytes > large[node.kind], rank, -node.nbytes),
        )
    }
    for order in sorted(orders):
        for count in {*range(0, len(order), 1 + len(order) // _MOST_STEPS), len(order)}:
            for sent in {0, min(1, len(outputs)), len(outputs)}:
                yield tuple(sorted((*pinned, *order[:count], *outputs[:sent])))
