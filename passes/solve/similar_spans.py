"""Spans that differ only a little in their sizes have the same good choices, so one is solved."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from .segments import Span

_MOST_RATIO = 1.15


def exemplars(spans: Iterable[Span]) -> Iterator[Span]:
    """For each span, an earlier one that is much like it, or else itself."""
    families: dict[Hashable, list[tuple[Span, NDArray[np.float64]]]] = defaultdict(list)
    for span in spans:
        family, own = families[_outline(span)], _amounts(span)
        for exemplar, other in family:
            if (np.maximum(own, other) <= _MOST_RATIO * np.minimum(own, other)).all():
                yield exemplar
                break
        else:
            family.append((span, own))
            yield span


def _outline(span: Span) -> Hashable:
    """All but its bytes and seconds."""
    problem = span.problem
    nodes = tuple(
        (n.final, n.releases, n.unpacks, n.evictions, n.allowed, *(p[:2] for p in n.packed_costs))
        for n in problem.nodes
    )
    ops = tuple((op.op_index, op.reads, op.makes, op.overwrites) for op in problem.ops)
    return nodes, problem.values, ops, problem.op_count, span.turn, span.segments, span.owners


def _amounts(span: Span) -> NDArray[np.float64]:
    """Its bytes and seconds. The costs of packing follow from its nodes' bytes."""
    problem = span.problem
    amounts = [*problem.hidden_seconds]
    for node in problem.nodes:
        amounts += node.nbytes, node.watch_seconds
    for op in problem.ops:
        amounts += op.seconds, op.scratch_bytes, op.tape_bytes
    return np.array(amounts)
