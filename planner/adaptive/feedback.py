"""Learn from the steps that have run: what the loop does, and which plans they have outgrown."""

import math
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from passes.ir.graph import GraphSize
from passes.runtime.monitor.step import StepRecord

from .plan_cache import CachedPlan, is_within
from .signature import Signature, volume
from .surroundings import Surroundings

# The loop is taken to do again what it did in this many steps. A plan that has been far too
# careful for as long is made anew.
_MEMORY, _FAR = 128, 0.7
_NOISE = 1.005
# After this many new plans for growth within `_MEMORY` steps, plans leave a share of the budget.
_STEADY_GROWTH, _HEADROOM = 4, 0.1


class Habits(NamedTuple):
    """What the loop does with a call's result."""

    other_graphs: int = 0
    """Those of other calls that are alive in its backward."""
    retains_graph: bool = False
    repeats_backward: bool = False


class Run(NamedTuple):
    entry: CachedPlan
    call: Signature
    habits: Habits
    is_fresh: bool
    """The plan was made for this very call."""
    is_relaxed: bool
    record: StepRecord


@dataclass
class _Miss:
    """A step that outgrew its plan. The next trace may or may not be like it."""

    call: Signature
    size: GraphSize
    excess: int


class Feedback:
    def __init__(self) -> None:
        self.habits = Habits()
        self.hopeless: StepRecord | None = None
        """A step that went over the budget under the plan with the least peak."""
        self._runs: deque[Run] = deque(maxlen=_MEMORY)
        self._seen: deque[Habits] = deque(maxlen=_MEMORY)
        self._misses: deque[_Miss] = deque(maxlen=8)
        self._growths: deque[int] = deque(maxlen=_STEADY_GROWTH)
        self._calls = self._reserve = self._budget_bytes = self._peak_bytes = 0

    @property
    def peak_bytes(self) -> int:
        return max([self._peak_bytes, *(run.record.peak_bytes for run in self._runs)])

    @property
    def knows_the_loop(self) -> bool:
        return bool(self._seen)

    def note(self, run: Run) -> None:
        self._runs.append(run)
        self._calls += 1

    def finished(self, graphs_alive: int) -> list[Run]:
        """Those since the last time. It updates `habits`."""
        runs = [run for run in self._runs if run.record.backward_passes or not graphs_alive]
        waiting = [run for run in self._runs if graphs_alive and not run.record.backward_passes]
        self._peak_bytes = self.peak_bytes
        self._runs.clear()
        self._runs += waiting
        for record in (run.record for run in runs):
            others = max(0, record.graphs_in_backward - 1)
            self._seen.append(Habits(others, record.retains_graph, record.backward_passes > 1))
        if runs:
            self.habits = Habits(*map(max, zip(*set(self._seen), strict=True)))
        return runs

    def waiting_calls(self, graphs_alive: int) -> int:
        """How many of these graphs have had no backward yet."""
        return min(graphs_alive, len(self._runs))

    def stale_after(
        self, run: Run, entries: Collection[CachedPlan], around: Surroundings, budget_bytes: int
    ) -> list[CachedPlan]:
        """`entries` are all plans, and `around` is as it is now."""
        entry, record, self._budget_bytes = run.entry, run.record, budget_bytes
        if run.is_fresh:  # A trace's autograd graph is not in all points the real one.
            entry.size = _larger(entry.size, record.size)
        could_fit = run.habits == self.habits and entry.fits(around, budget_bytes)
        is_over = (record.peak_bytes > budget_bytes or record.has_fallen_back) and could_fit
        if is_over and run.is_relaxed:  # The plan itself may well have fitted.
            entry.distrust_the_trace()
            is_over = False
        if (growth := _growth(run)) > _NOISE * entry.growth:
            increase = growth / entry.growth
            for each in entries:  # Whatever has grown is no argument, so it holds for all shapes.
                each.growth *= increase
                each.distrust_the_trace()
            stale = [e for e in entries if not e.fits(e.around, budget_bytes)]
            if stale := list(dict.fromkeys(stale + [entry] * is_over)):
                self._growths.append(self._calls)
                self._note_a_miss(run)
            return stale
        if is_over:
            return self._after_going_over(run, entries, around)
        entry.careful_calls = (entry.careful_calls + 1) * self._is_too_careful(run, around)
        if entry.careful_calls < _MEMORY:
            return []
        self._misses.clear()
        return [entry]

    def _after_going_over(
        self, run: Run, entries: Collection[CachedPlan], around: Surroundings
    ) -> list[CachedPlan]:
        entry, record = run.entry, run.record
        paths = {entry.size.nodes, *(miss.size.nodes for miss in self._misses)}
        if record.size.nodes not in paths:
            self._note_a_miss(run)
        elif entry.is_lowest and self._reserve:
            self.hopeless = record
            return []
        else:  # Nothing explains it, so every plan has to leave that much.
            unexplained = (
                max(record.peak_bytes, self._budget_bytes) - entry.peak_in(around) + entry.reserve
            )
            self._reserve = max(self._reserve, unexplained + self._budget_bytes // 100)
        return list(entries)

    def _note_a_miss(self, run: Run) -> None:
        excess = max(0, run.record.peak_bytes - self._budget_bytes)
        self._misses.append(_Miss(run.call, run.record.size, excess))

    def _is_too_careful(self, run: Run, around: Surroundings) -> bool:
        entry, share = run.entry, _share(run)
        return not entry.is_free and (
            run.record.size.total_bytes < _FAR * share**2 * entry.size.total_bytes
            or entry.peak_in(around) < _FAR * entry.peak_in(entry.around)
            or entry.call.retains_graph > self.habits.retains_graph
        )

    def margins(self, call: Signature, traced: GraphSize) -> tuple[int, int]:
        """A `Margins`."""
        reserve = max([self._reserve, *(miss.excess for miss in self._unlike(call, traced))])
        is_growing = len(self._growths) == _STEADY_GROWTH
        is_growing = is_growing and self._growths[0] > self._calls - _MEMORY
        return reserve, math.ceil(_HEADROOM * self._budget_bytes) * is_growing

    def accept(self, entry: CachedPlan) -> None:
        """It leaves room for the steps that its trace was not like, so they are no news to it."""
        for miss in self._unlike(entry.call, entry.size):
            entry.size = _larger(entry.size, miss.size)

    def _unlike(self, call: Signature, traced: GraphSize) -> list[_Miss]:
        own = (m for m in self._misses if m.call.kind == call.kind)
        covered = (miss for miss in own if is_within(miss.call.sizes, call.sizes))
        return [miss for miss in covered if miss.size.total_bytes > _NOISE * traced.total_bytes]


def _larger(first: GraphSize, second: GraphSize) -> GraphSize:
    return GraphSize(*map(max, first, second))


def _share(run: Run) -> float:
    """Of the arguments that its plan was made for."""
    return max(1, volume(run.call.sizes)) / max(1, volume(run.entry.call.sizes))


def _growth(run: Run) -> float:
    """Of the step over the planned one. Small arguments may hide that in all but its length."""
    nodes, total, widest, _ = (
        now / max(1, then) for now, then in zip(run.record.size, run.entry.size, strict=True)
    )
    return max(total, widest, min(nodes, total / _share(run)))
