"""How high the memory goes if some ops drop nothing until the last of them has run."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np

from ..ir.actions import KEEP
from ..ir.graph import Storage, storages_in
from ..lower.fixed import freed_without_our_saves, is_ours
from . import Solution


class Room:
    def __init__(self, solution: Solution) -> None:
        self.solution, storages = solution, solution.lowered.storages
        chosen = zip(storages, solution.choices, strict=True)
        self.actions = {s: choice.action for s, choice in chosen if choice.action is not KEEP}
        self._nodes = dict(zip(storages, solution.lowered.problem.nodes, strict=True))
        saves = ((save.packed, s) for s in self.actions for save in s.saves if is_ours(s, save))
        self._saves = sorted(saves, key=_when)

    def saved_in(self, op_indices: range) -> set[Storage]:
        """Those that are not kept."""
        return set(_between(self._saves, op_indices.start, op_indices.stop))

    def high_point(
        self, op_indices: range, found: Collection[Storage], returns: Sequence[int] = ()
    ) -> int:
        """These ops make `found`. Modules return at `returns`, and their outputs are held too."""
        held = {*self.saved_in(op_indices), *found}
        for storage in _between(self._ends, returns[0], op_indices.stop) if returns else ():
            if storage.born < returns[bisect_right(returns, self._end_of(storage)) - 1]:
                held.add(storage)  # It is alive at a return, so it may be an output.
        late = np.zeros(len(op_indices) + 1, np.int64)
        for storage in held:
            if (end := self._end_of(storage)) <= op_indices.stop:
                late[max(0, end - op_indices.start)] += storage.nbytes
        costs = (
            self._nodes[storage].packed_cost(self.actions[storage], self._nodes[storage].final)
            for storage in found
        )
        late[-1] += max((cost.scratch_bytes[0] for cost in costs if cost), default=0)
        levels = self.solution.profile[op_indices.start : op_indices.stop + 1]
        return int((levels + np.cumsum(late)).max())

    def _end_of(self, storage: Storage) -> int:
        if storage in self.actions:
            return freed_without_our_saves(storage)
        return max((storage.freed, *(save.released for save in storage.saves)))

    @cached_property
    def _ends(self) -> list[tuple[int, Storage]]:
        storages = storages_in(self.solution.lowered.trace.graph)
        return sorted(((self._end_of(s), s) for s in storages if s.made_by_step), key=_when)


def _when(event: tuple[int, Storage]) -> int:
    return event[0]


def _between(events: list[tuple[int, Storage]], first: int, last: int) -> list[Storage]:
    start, stop = bisect_left(events, first, key=_when), bisect_right(events, last, key=_when)
    return [storage for _, storage in events[start:stop]]
