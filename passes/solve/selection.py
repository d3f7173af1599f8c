"""The ILP over the Pareto fronts: spans that cover the forward, and one candidate for each."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from ortools.sat.python import cp_model
from ortools.sat.python.cp_model import LinearExpr

from ..ir.actions import Choices
from . import Work, nanoseconds

_GOOD_ENOUGH = 0.005
# The states that a sweep carries, and that those do which only look for a price.
_HINT_STATES, _ROUGH_STATES = 600, 120
# With more segments than this, the errors of the optimistic sweep add up to a useless bound.
_SHALLOW = 40
_ZOOMS, _PRICES = 4, 13
_NEVER = np.iinfo(np.int64).max // 2


class Candidate(NamedTuple):
    first: int
    end: int
    held: int
    """From its forward to its backward."""
    peak: int
    """In its own windows, besides what earlier spans hold."""
    seconds: float
    nodes: Sequence[int] = ()
    choices: Choices = ()
    host_bytes: int = 0
    moved: tuple[int, ...] = ()
    records: int = 0
    """How many ops it puts on the tape."""


class Selection(NamedTuple):
    candidates: list[Candidate]
    least_seconds: float
    """No selection from these candidates is faster."""


def least_peak(candidates: Sequence[Candidate], turn_bytes: int) -> list[int]:
    """For each segment, the least room in which everything from that segment on can run."""
    segments = max(candidate.end for candidate in candidates)
    room = [_NEVER] * segments + [turn_bytes]
    for candidate in sorted(candidates, key=lambda candidate: -candidate.first):
        room[candidate.first] = min(room[candidate.first], _room_for(candidate, room))
    return room


def least_budget(candidates: Sequence[Candidate], turn_bytes: int, host_budget: int | None) -> int:
    room = least_peak(candidates, turn_bytes)
    if host_budget is None:
        return room[0]

    def host_suffices(budget: int) -> bool:
        needed = least_host_bytes(candidates, turn_bytes, budget)
        return needed is not None and needed <= host_budget

    low = high = room[0]
    if not host_suffices(low):
        # What is pinned to offload takes the host in any plan.
        least = min(candidate.host_bytes for candidate in candidates if not candidate.first)
        frugal = [o for o in candidates if o.host_bytes <= (0 if o.first else least)]
        high = least_peak(frugal, turn_bytes)[0]
    while high - low > high // 1000:
        middle = (low + high) // 2
        low, high = (low, middle) if host_suffices(middle) else (middle + 1, high)
    return high


def least_host_bytes(candidates: Sequence[Candidate], turn_bytes: int, budget: int) -> int | None:
    room = least_peak(candidates, turn_bytes)
    if room[0] > budget:
        return None
    fitting = [candidate for candidate in candidates if _room_for(candidate, room) <= budget]
    return _sweep(fitting, [candidate.host_bytes for candidate in fitting], room, budget)[1]


def _room_for(candidate: Candidate, room: list[int]) -> int:
    return max(candidate.peak, candidate.held + room[candidate.end])


def select(
    candidates: Sequence[Candidate],
    turn_bytes: int,
    budget: int,
    work: Work,
    most_work: float,
    host_budget: int | None = None,
) -> Selection:
    """The budget must be at least `least_budget(...)`."""
    room = least_peak(candidates, turn_bytes)
    candidates = [candidate for candidate in candidates if _room_for(candidate, room) <= budget]
    times = [nanoseconds(candidate.seconds) for candidate in candidates]
    hint = _hint(candidates, times, room, budget, host_budget)
    bound = _priced_bound(candidates, turn_bytes, budget, host_budget)
    if len(room) <= _SHALLOW:
        bound = max(bound, _sweep(candidates, times, room, budget, optimistic=True)[1])
    hinted, best = sum(times[n] for n in hint), [candidates[n] for n in sorted(hint)]
    if hinted - bound <= _GOOD_ENOUGH * hinted:
        return Selection(best, min(bound, hinted) / 1e9)
    segments = len(room) - 1

    model = cp_model.CpModel()
    taken = [model.new_bool_var("") for _ in candidates]
    starting: list[list[int]] = [[] for _ in room]
    ending: list[list[int]] = [[] for _ in room]
    for number, candidate in enumerate(candidates):
        starting[candidate.first].append(number)
        ending[candidate.end].append(number)
        model.add_hint(taken[number], number in hint)

    def total(numbers: list[int], weights: list[int]) -> LinearExpr:
        return LinearExpr.weighted_sum([taken[n] for n in numbers], [weights[n] for n in numbers])

    ones = [1] * len(candidates)
    holds, peaks = [o.held for o in candidates], [o.peak for o in candidates]
    held: LinearExpr | int = 0
    level = 0
    for segment in range(segments + 1):
        flow = total(starting[segment], ones) - total(ending[segment], ones)
        model.add(flow == (segment == 0) - (segment == segments))
        before, held = held, model.new_int_var(0, budget, "")
        model.add(held == before + total(ending[segment], holds))
        level += sum(holds[number] for number in ending[segment] if number in hint)
        model.add_hint(held, level)
        model.add(
            held + (total(starting[segment], peaks) if segment < segments else turn_bytes) <= budget
        )
    if host_budget is not None:
        model.add(
            total(list(range(len(candidates))), [o.host_bytes for o in candidates]) <= host_budget
        )
    time = model.new_int_var(bound, hinted, "")
    model.add(time == total(list(range(len(candidates))), times))
    model.add_hint(time, hinted)
    model.minimize(time)

    solver = work.solve(model, most_work, _GOOD_ENOUGH, is_small=False)
    if solver is None:
        return Selection(best, bound / 1e9)
    if solver.objective_value < hinted:
        best = [
            candidate
            for candidate, flag in zip(candidates, taken, strict=True)
            if solver.value(flag)
        ]
    return Selection(best, max(bound, solver.best_objective_bound) / 1e9)


def _hint(
    candidates: Sequence[Candidate],
    times: list[int],
    room: list[int],
    budget: int,
    host: int | None,
) -> set[int]:
    """Where the host's memory binds, find the least price on it at which the fastest fits."""
    hint, _ = _sweep(candidates, times, room, budget)
    if host is None or sum(candidates[number].host_bytes for number in hint) <= host:
        return hint
    fitting = [
        _sweep(candidates, [candidate.host_bytes for candidate in candidates], room, budget)[0]
    ]

    def fits(early: float, late: float, border: int, most_states: int = _ROUGH_STATES) -> bool:
        prices = (early if candidate.first < border else late for candidate in candidates)
        costs = [
            t + int(p * o.host_bytes) for t, p, o in zip(times, prices, candidates, strict=True)
        ]
        found, _ = _sweep(candidates, costs, room, budget, most_states=most_states)
        if is_within := sum(candidates[number].host_bytes for number in found) <= host:
            fitting.append(found)
        return is_within

    low, high = 1e-5, 1e2  # Nanoseconds per byte.
    for _ in range(6):
        price = (low * high) ** 0.5
        low, high = (low, price) if fits(price, price, 0) else (price, high)
    # Equal blocks all change sides at one price, so also find how many can have the lower one.
    border = bisect_left(range(len(room)), True, key=lambda border: not fits(low, high, border))
    fits(low, high, border - 1, _HINT_STATES)
    return min(fitting, key=lambda found: sum(times[number] for number in found))


def _sweep(
    candidates: Sequence[Candidate],
    costs: Sequence[int],
    room: list[int],
    budget: int,
    optimistic: bool = False,
    most_states: int = _HINT_STATES,
) -> tuple[set[int], int]:
    """Carry a thinned front of (held, time) from segment to segment, to a selection and its time.

    Optimistic thinning credits each state with the time of those it replaces: a lower bound.
    """
    # Rows: held bytes, nanoseconds, the last candidate, and the column in its first segment.
    arriving: list[list[np.ndarray]] = [[] for _ in room]
    arriving[0].append(np.zeros((4, 1), np.int64))
    fronts: dict[int, np.ndarray] = {}
    table = np.array([(o.first, o.end, o.held, _room_for(o, room)) for o in candidates])
    steps = np.stack([table[:, 2], costs])
    for numbers in _by_span(table[:, :2]):
        first, end = table[numbers[0], :2]
        if first not in fronts:
            fronts[first] = _front(arriving[first], optimistic, most_states)
            arriving[first].clear()
        numbers = numbers[unbeaten(np.stack([*steps[:, numbers], table[numbers, 3]]))]
        rows, columns = np.nonzero(fronts[first][0] <= budget - table[numbers, 3:])
        taken = numbers[rows]
        arriving[end].append(
            np.vstack([fronts[first][:2, columns] + steps[:, taken], taken, columns])
        )
    state, chosen = _front(arriving[-1], optimistic, most_states)[:, -1], set()
    time = int(state[1])
    while True:
        chosen.add(int(state[2]))
        first = candidates[state[2]].first
        if not first:
            return chosen, time
        state = fronts[first][:, state[3]]


def unbeaten(scores: np.ndarray) -> np.ndarray:
    """Which columns no other matches in every row. Of equal ones, the first."""
    no_worse = (scores[:, :, None] <= scores[:, None, :]).all(0)
    return np.logical_not((no_worse & (np.triu(no_worse, 1) | ~no_worse.T)).any(0))


def _priced_bound(
    candidates: Sequence[Candidate], turn_bytes: int, budget: int, host_budget: int | None
) -> int:
    """A lower bound from prices on both memories. Unlike the sweep's, it is tight at depth."""
    table = np.array(
        [(o.first, o.end, o.held, o.peak, o.host_bytes, 1e9 * o.seconds) for o in candidates]
    )
    groups = [table[numbers] for numbers in _by_span(table[:, :2])][::-1]

    def bounds(device: np.ndarray, host: np.ndarray) -> np.ndarray:
        costs = {table[:, 1].max(): device * turn_bytes}
        for group in (group for group in groups if group[0, 1] in costs):
            (first, end), (held, peak, sent, time) = group[0, :2], group.T[2:, :, None]
            memory = np.maximum(device * peak, device * held + costs[end])
            cost = (time + host * sent + memory).min(0)
            costs[first] = np.minimum(costs.get(first, cost), cost)
        return costs[0] - device * budget - host * (host_budget or 0)

    centre, reach, best = np.array([-1.5, -1.5]), 4.5, 0.0  # Powers of ten of nanoseconds per byte.
    for _ in range(_ZOOMS):
        steps = np.linspace(-reach, reach, _PRICES)
        grid = np.meshgrid(centre[0] + steps, [-99] if host_budget is None else centre[1] + steps)
        found = bounds(*(10.0 ** axis.ravel() for axis in grid))
        centre = np.array([axis.ravel()[found.argmax()] for axis in grid])
        best, reach = max(best, found.max()), reach / 4
    return int(0.9999 * best)


def _by_span(ends: np.ndarray) -> list[np.ndarray]:
    """The rows of each first and end, in that order."""
    order = np.lexsort((ends[:, 1], ends[:, 0]))
    return np.split(order, 1 + np.flatnonzero(np.diff(ends[order], axis=0).any(1)))


def _front(parts: list[np.ndarray], optimistic: bool, most_states: int) -> np.ndarray:
    states = np.concatenate([np.zeros((4, 0), np.int64), *parts], axis=1)
    order = np.argsort(states[0], kind="stable")  # It merges the runs, which are sorted already.
    fastest_so_far = np.minimum.accumulate(states[1, order])
    states = states[:, order[np.diff(fastest_so_far, prepend=_NEVER) < 0]]
    states = states[:, np.diff(states[0], append=_NEVER) > 0]
    if states.shape[1] <= most_states:
        return states
    edges = np.linspace(0, states.shape[1] - 1, most_states).round().astype(int)
    if optimistic:
        states[1, edges[:-1]] = states[1, edges[1:] - 1]
        return states[:, edges]
    return states[:, _best_trades(states[0], states[1], edges)]


def _best_trades(held: np.ndarray, times: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """The first state, the best at each of some prices, and the best between each two edges.

    The edges themselves would lose the front's corners, and that loss adds up over a deep model.
    """
    slopes = -np.diff(times[edges]) / np.diff(held[edges])
    prices = np.geomspace(slopes.min(), slopes.max(), _PRICES)
    corners = (times + prices[:, None] * held).argmin(1)
    above_chord = times - np.interp(held, held[edges], times[edges])
    stretch = np.searchsorted(edges, np.arange(len(held)), side="right")
    return np.union1d([0, *corners], np.lexsort((above_chord, stretch))[edges])
