"""The steps that have been measured. One that is nowhere larger than such a step needs no more."""

import operator
from collections import deque
from collections.abc import Hashable
from typing import NamedTuple

from .sizes import SizeReader

_MOST_KINDS, _MOST_OF_A_KIND = 256, 8


class Sizes(NamedTuple):
    kind: Hashable
    values: list[int]
    """What is resident at the call, and then what each node of the graph makes."""
    are_bounds: bool = False


class CheckedSteps:
    def __init__(self) -> None:
        self.reader = SizeReader()
        self._by_kind: dict[Hashable, deque[tuple[list[int], int]]] = {}

    def add(self, sizes: Sizes, held_bytes: int) -> None:
        # A step that only its backward measured may have bounds, which would vouch for larger ones.
        if sizes.are_bounds:
            self.reader = SizeReader()  # A new one reads every node of the next.
            return
        own = self._by_kind.setdefault(sizes.kind, deque(maxlen=_MOST_OF_A_KIND))
        own.append((sizes.values, held_bytes))
        if len(self._by_kind) > _MOST_KINDS:
            del self._by_kind[next(iter(self._by_kind))]

    def held_by(self, sizes: Sizes) -> int | None:
        """About what its graph holds, or None if no such step has been measured."""
        for values, held_bytes in reversed(self._by_kind.get(sizes.kind, ())):
            if all(map(operator.le, sizes.values, values)):
                return held_bytes * sum(sizes.values) // max(1, sum(values))
        return None
