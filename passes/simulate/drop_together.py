"""Which calls of modules that drop on return leave that to the last call of their run.

On the CPU, kernels push our code out of the caches, so a drop that follows another costs far less.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ..ir.graph import Storage, forward_at, ops_of
from ..ir.names import numbered
from . import Solution
from .room import Room


class _Call(NamedTuple):
    scope: str
    op_indices: range
    found: list[Storage]
    """What it makes and drops."""
    copies: bool
    """The tape copies a small constant for it, which NumPy may change before the next call."""

    @property
    def sizes(self) -> set[tuple[str, int]]:
        """Each with a name that it shares with the same module in the other blocks."""
        return {(re.sub(r"[0-9]+", "", self.scope), storage.nbytes) for storage in self.found}


def calls_that_drop_together(
    solution: Solution, drop_on_return: Collection[str]
) -> list[tuple[str, ...]]:
    """No op runs between the calls of a run, and the forward's peak stays as it is.

    A call waits only if its like has dropped before. That shows whether the step is a larger one.
    """
    if not solution.lowered.kind.is_host:
        return []
    trace, room = solution.lowered.trace, Room(solution)
    peaks = {
        forward: solution.profile[forward.op_indices.start : forward.op_indices.stop].max(initial=0)
        for forward in trace.forwards
    }
    runs: list[list[_Call]] = []
    seen: set[tuple[str, int]] = set()

    def goes_on(run: list[_Call], call: _Call) -> bool:
        last = run[-1]
        if last.op_indices.stop != call.op_indices.start or last.copies or not last.sizes <= seen:
            return False
        op_indices = range(run[0].op_indices.start, call.op_indices.stop)
        found = [storage for each in (*run, call) for storage in each.found]
        returns = [each.op_indices.stop for each in run]
        peak = peaks[forward_at(trace, op_indices.start)]
        return bool(room.high_point(op_indices, found, returns) <= peak)

    for call in _calls(solution, set(drop_on_return), room):
        if runs and runs[-1][0].found and goes_on(runs[-1], call):
            runs[-1].append(call)
        else:
            seen.update(size for each in (runs[-1] if runs else ()) for size in each.sizes)
            runs.append([call])
    return [tuple(call.scope for call in run) for run in runs if len(run) > 1]


def _calls(solution: Solution, paths: set[str], room: Room) -> Iterator[_Call]:
    trace, counts = solution.lowered.trace, Counter[str]()
    ops = ops_of(trace.graph)
    for call in (call for call in trace.calls if call.path in paths):
        counts[call.path] += 1
        made = (s for op in ops[call.op_indices.start : call.op_indices.stop] for s in op.makes)
        found = [storage for storage in made if storage in room.actions]
        copies = any(storage.node.meta["op"].tape_bytes for storage in found)
        yield _Call(numbered(call.path, counts[call.path], "@"), call.op_indices, found, copies)
