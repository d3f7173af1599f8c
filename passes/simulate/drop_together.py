"""Which calls of modules that drop on return leave that to the last call of their run.

On the CPU, kernels push our code out of the caches, so a drop that follows another costs far less.
"""

import re
from collections.abc import Iterable

from ..ir.graph import forward_at
from .drop_on_return import UnrecordedCall
from .room import Room


def calls_that_drop_together(calls: Iterable[UnrecordedCall], room: Room) -> list[tuple[str, ...]]:
    """No op runs between the calls of a run, and the forward's peak stays as it is.

    A call waits only if its like has dropped before. That shows whether the step is a larger one.
    """
    lowered, profile = room.solution.lowered, room.solution.profile
    if not lowered.kind.is_host:
        return []
    peaks = {
        forward: profile[forward.op_indices.start : forward.op_indices.stop].max(initial=0)
        for forward in lowered.trace.forwards
    }
    runs: list[list[UnrecordedCall]] = []
    seen: set[tuple[str, int]] = set()

    def goes_on(run: list[UnrecordedCall], call: UnrecordedCall) -> bool:
        last = run[-1]
        is_next = last.op_indices.stop == call.op_indices.start
        if not is_next or _copies(last) or not _sizes(last) <= seen:
            return False
        op_indices = range(run[0].op_indices.start, call.op_indices.stop)
        found = [storage for each in (*run, call) for storage in each.drops]
        returns = [each.op_indices.stop for each in run]
        peak = peaks[forward_at(lowered.trace, op_indices.start)]
        return bool(room.high_point(op_indices, found, returns) <= peak)

    for call in calls:
        if runs and runs[-1][0].drops and goes_on(runs[-1], call):
            runs[-1].append(call)
        else:
            seen.update(size for each in (runs[-1] if runs else ()) for size in _sizes(each))
            runs.append([call])
    return [tuple(call.scope for call in run) for run in runs if len(run) > 1]


def _copies(call: UnrecordedCall) -> bool:
    """The tape copies a small constant for it, which NumPy may change before the next call."""
    return any(storage.node.meta["op"].tape_bytes for storage in call.drops)


def _sizes(call: UnrecordedCall) -> set[tuple[str, int]]:
    """Each with a name that it shares with the same module in the other blocks."""
    return {(re.sub(r"[0-9]+", "", call.scope), storage.nbytes) for storage in call.drops}
