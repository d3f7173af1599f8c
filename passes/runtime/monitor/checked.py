"""The steps that have been measured. One that is nowhere larger than such a step needs no more."""

from collections import deque
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_MOST_KINDS, _MOST_OF_A_KIND = 256, 8


class Sizes(NamedTuple):
    kind: Hashable
    values: NDArray[np.int64]
    """What is resident at the call, and then what each node of the graph makes."""


class CheckedSteps:
    def __init__(self) -> None:
        self._by_kind: dict[Hashable, deque[tuple[NDArray[np.int64], int]]] = {}

    def add(self, sizes: Sizes, held_bytes: int) -> None:
        own = self._by_kind.setdefault(sizes.kind, deque(maxlen=_MOST_OF_A_KIND))
        own.append((sizes.values, held_bytes))
        if len(self._by_kind) > _MOST_KINDS:
            del self._by_kind[next(iter(self._by_kind))]

    def held_by(self, sizes: Sizes) -> int | None:
        """About what its graph holds, or None if no such step has been measured."""
        for values, held_bytes in reversed(self._by_kind.get(sizes.kind, ())):
            if (sizes.values <= values).all():
                return held_bytes * int(sizes.values.sum()) // max(1, int(values.sum()))
        return None
