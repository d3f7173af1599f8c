"""Which modules could put off their drops until they return, without raising the peak."""

from bisect import bisect_left

import numpy as np

from ..ir.actions import KEEP, OFFLOAD
from ..ir.names import enclosing
from ..lower.fixed import freed_without_our_saves, is_ours
from . import Solution


def roomy_modules(solution: Solution) -> list[str]:
    """The outermost. One that offloads has no room, since its copies must start early."""
    lowered, profile, peak = solution.lowered, solution.profile, solution.peak
    storages, nodes, choices = lowered.storages, lowered.problem.nodes, solution.choices
    saves = sorted(
        (save.packed, number)
        for number, storage in enumerate(storages)
        if choices[number].action is not KEEP
        for save in storage.saves
        if is_ours(storage, save)
    )

    def has_room(ticks: range) -> bool:
        own = saves[bisect_left(saves, (ticks.start,)) : bisect_left(saves, (ticks.stop + 1,))]
        late, at_return = np.zeros(len(ticks) + 1, np.int64), 0
        for number in {number for _, number in own}:
            if choices[number].action is OFFLOAD:
                return False
            if (freed := freed_without_our_saves(storages[number])) <= ticks.stop:
                late[max(0, freed - ticks.start)] += nodes[number].nbytes
            packings = (p for p in nodes[number].parkings if p.action is choices[number].action)
            at_return = max(at_return, *(parking.scratch_bytes[0] for parking in packings), 0)
        late[-1] += at_return
        return bool((profile[ticks.start : ticks.stop + 1] + np.cumsum(late)).max() <= peak)

    calls = [call for call in lowered.trace.calls if call.path and len(call.ticks) > 1]
    cramped = {call.path for call in calls if not has_room(call.ticks)}
    cramped |= {outer for path in cramped for outer in enclosing(path)}
    roomy = {call.path for call in calls} - cramped
    return [path for path in roomy if roomy.isdisjoint(enclosing(path))]
