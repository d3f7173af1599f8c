"""Solve the step in each combination of the variants on offer, and choose the fastest."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

from ..ir import Progress
from ..ir.actions import KEEP, Technique, Variant
from ..lower import SearchSpace
from ..lower.problem import Lowered
from ..simulate import Solution, evaluate
from .candidates import ParetoCache
from .similar_spans import SolvedSpans
from .solver import ABOUT_AS_FAST, Solver

_LONG_STEP, _NEARLY = 5000, 1.1
# The solver's sums are close, but only the simulator can confirm them.
_HOST_MARGINS = (1.002, 1.05, 1.25)

Combination = tuple[tuple[Technique, Variant], ...]


class Search:
    def __init__(self, space: SearchSpace, time_limit: float, progress: Progress) -> None:
        self.space, self._progress, self._fronts = space, progress, ParetoCache(time_limit)
        self._solvers: dict[Combination, Solver] = {}

    def varied(self, space: SearchSpace) -> "Search":
        """For the same step under other options. It reuses the Pareto fronts."""
        search = Search(space, 0, self._progress)
        search._fronts = self._fronts
        return search

    @contextmanager
    def sharing(self, solved: SolvedSpans) -> Iterator[None]:
        """Start from what was solved for the same step at other sizes, and add to it."""
        self._fronts.earlier = solved
        yield
        solved.update(self._fronts.solved)

    @cached_property
    def baseline(self) -> Solution:
        """The step without a plan."""
        lowered = self.space.lowered({})
        return evaluate(lowered, lowered.problem.keep_all())

    @cached_property
    def quick(self) -> Solution:
        """A low peak that takes no search. `lowest` is at most that."""
        way = [way for way in self._ways if all(v.is_worth_a_quick_look for _, v in way)][-1]
        lowered = self._lowered(self._grades[-1] + way)
        solver = Solver(lowered, ParetoCache(0), self.space.host_budget, self._progress, True)
        return min(solver.lowest, self.baseline, key=lambda found: found.peak)

    def fastest(self, budget: int) -> Solution:
        """The best within the budget, or else the lowest: check its peak."""
        if self.baseline.peak <= budget and set(self.space.pins.values()) <= {KEEP.word}:
            return self.baseline
        self._fronts.start_picking()
        found: list[Solution] = []
        is_long = len(self.space.trace.graph.nodes) > _LONG_STEP
        for way in sorted(self._ways, key=_is_lean) if is_long else self._ways:
            # Where a variant that spends memory fits, the others could gain only that memory.
            is_settled = is_long and found and _is_lean(way)
            if not found or (self._fronts.picking.remaining > 0 and not is_settled):
                found += filter(None, [self._fastest_with(way, budget)])
        if not found:
            is_starved = self._fronts.is_spent and "lowest" not in vars(self)
            if is_starved and budget < self.lowest.peak < _NEARLY * budget:
                # Or the least peak would depend on what the attempts above have left of the time.
                fresh = Search(self.space, self._fronts.time_limit, self._progress)
                self.lowest = min(self.lowest, fresh.lowest, key=lambda each: each.peak)
            return self.lowest
        most = max(1, *(each.host_bytes for each in found))
        price = ABOUT_AS_FAST * self.baseline.lowered.step_seconds / most
        return min(found, key=lambda each: each.seconds + price * each.host_bytes)

    def least_host_budget(self, budget: int) -> int | None:
        """One under which a plan fits, if the present one is what stands in the way."""
        solvers = (self._solver(g + w) for g in self._grades for w in filter(_is_lean, self._ways))
        amounts = (s.least_host_bytes(budget) for s in solvers if s.fixed_peak <= budget)
        least = min(filter(None, amounts), default=0)
        for margin in _HOST_MARGINS if least > (self.space.host_budget or math.inf) else ():
            other = self.varied(replace(self.space, host_budget=math.ceil(margin * least)))
            if other.fastest(budget).peak <= budget:
                return other.space.host_budget
        return None

    def _fastest_with(self, way: Combination, budget: int) -> Solution | None:
        best, has_a_grade = None, False
        for grade in self._grades:
            is_spent = self._fronts.picking.remaining <= 0
            if has_a_grade and (is_spent or any(v.is_a_last_resort for _, v in grade)):
                continue
            solver = self._solver(grade + way)
            if best and best.seconds <= solver.baseline.seconds:
                break
            if solver.fixed_peak <= budget:
                found = solver.fastest(budget)
                if found.peak <= budget and (best is None or found.seconds < best.seconds):
                    best, has_a_grade = found, any(variant.value for _, variant in grade)
        return best

    @cached_property
    def lowest(self) -> Solution:
        best = None
        for grade in reversed(self._grades):
            for way in filter(_is_lean, self._ways):
                solver = self._solver(grade + way)
                if not best or solver.fixed_peak <= best.peak:
                    best = min(
                        best or solver.lowest, solver.lowest, key=lambda s: (s.peak, s.seconds)
                    )
        return best or self.baseline

    @cached_property
    def _grades(self) -> list[Combination]:
        """In the order of what they cost."""
        return self._combinations(is_graded=True)

    @cached_property
    def _ways(self) -> list[Combination]:
        """Any of these may be the fastest."""
        return self._combinations(is_graded=False)

    def _combinations(self, is_graded: bool) -> list[Combination]:
        techniques = (t for t in self.space.registry.techniques if t.is_graded == is_graded)
        offered = ([(t, v) for v in t.variants(self.space, self.baseline)] for t in techniques)
        return list(itertools.product(*offered))

    def _solver(self, combination: Combination) -> Solver:
        if combination not in self._solvers:
            lowered, host_budget = self._lowered(combination), self.space.host_budget
            self._solvers[combination] = Solver(lowered, self._fronts, host_budget, self._progress)
        return self._solvers[combination]

    def _lowered(self, combination: Combination) -> Lowered:
        return self.space.lowered({technique: v.value for technique, v in combination})


def _is_lean(combination: Combination) -> bool:
    return not any(variant.spends_memory for _, variant in combination)
