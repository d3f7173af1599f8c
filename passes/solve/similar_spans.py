"""Spans that differ only a little in their sizes have the same good choices, so one is solved."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from ..ir.actions import Choices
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


class SolvedSpans:
    """The good choices for spans of a step. They serve the same step at other sizes too."""

    def __init__(self) -> None:
        self._families: dict[Hashable, list[tuple[NDArray[np.float64], list[Choices]]]] = {}

    def add(self, span: Span, choices: list[Choices]) -> None:
        key, shares = _proportions(span)
        self._families.setdefault(key, []).append((shares, choices))

    def update(self, other: "SolvedSpans") -> None:
        self._families |= other._families  # noqa: SLF001

    def nearest(self, span: Span) -> list[Choices] | None:
        key, shares = _proportions(span)
        family = self._families.get(key, ())
        return min(family, key=lambda own: np.abs(own[0] - shares).sum(), default=(0, None))[1]


def _proportions(span: Span) -> tuple[Hashable, NDArray[np.float64]]:
    """What sets it apart at any size, and the logarithms of its amounts against their mean."""
    amounts = _amounts(span)
    logarithms = np.log(amounts[amounts > 0])
    mean = logarithms.sum() / max(1, len(logarithms))
    return (_outline(span), (amounts > 0).tobytes()), logarithms - mean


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
