"""Solve the step in each form that it can take, and choose the fastest.

Its losses are sliced or not. Its activations' copies to the host are forbidden, overlapped or
synchronous. Gradients that do not accumulate are all kept, or are nodes.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from ..cross_entropy.cost import saved_bytes, slice_sizes
from ..ir import Progress
from ..ir.actions import OFFLOAD, RECOMPUTE, Action
from ..ir.states import GRADIENTS, OUTPUT, state_kind
from ..lower import Setting
from ..lower.problem import Lowered
from ..simulate import Solution, evaluate
from .solver import MenuCache, Solver

# A loss that saves less than this share of the unplanned peak is not worth a second solve.
_WORTH_SLICING = 0.005
_LARGEST_WINDOW = 0.04
_LONG_STEP = 5000


class _Way(NamedTuple):
    copies: str
    keeps_gradients: bool


class Search:
    def __init__(self, setting: Setting, time_limit: float, progress: Progress) -> None:
        self.setting, self._progress, self._menus = setting, progress, MenuCache(time_limit)
        self._solvers: dict[tuple[object, ...], Solver] = {}

    def varied(self, setting: Setting) -> "Search":
        """For the same step under other options. It reuses the menus."""
        search = Search(setting, 0, self._progress)
        search._menus = self._menus
        return search

    @cached_property
    def baseline(self) -> Solution:
        lowered = replace(self.setting, update=None, movable=frozenset()).lowered({}, [OFFLOAD])
        return evaluate(lowered, lowered.problem.keep_all())

    @property
    def resident_bytes(self) -> int:
        """What outlives a step, and may not leave."""
        kinds = () if self.setting.update else ("parameters", "optimizer state")
        return sum(int(self.baseline.lowered.fixed.get(kind, [0])[-1]) for kind in kinds)

    @cached_property
    def quick(self) -> Solution:
        """A low peak that takes no search. `lowest` is at most that."""
        way = [way for way in self._ways() if not way.keeps_gradients][-1]
        lowered = self._lowered([*self._slicings()][-1], way)
        solver = Solver(lowered, MenuCache(0), self.setting.host_budget, self._progress, True)
        return min(solver.lowest, self.baseline, key=lambda found: found.peak)

    def fastest(self, budget: int) -> Solution:
        """The best within the budget, or else the lowest: check its peak."""
        if self.baseline.peak <= budget and set(self.setting.pins.values()) <= {"keep"}:
            return self.baseline
        self._menus.start_picking()
        found: list[Solution] = []
        is_long = len(self.setting.trace.graph.nodes) > _LONG_STEP
        ways = self._ways()
        for way in sorted(ways, key=lambda way: way.copies != "overlapped") if is_long else ways:
            # Where overlapped copies fit, the other ways could gain no more than their window.
            is_settled = is_long and found and way.copies != "overlapped"
            if not found or (self._menus.picking.remaining > 0 and not is_settled):
                found += filter(None, [self._fastest_with(way, budget)])
        return min(found, key=lambda each: each.seconds, default=None) or self.lowest

    def _fastest_with(self, way: _Way, budget: int) -> Solution | None:
        best = None
        for solver in (self._solver(slices, way) for slices in self._slicings()):
            if best and best.seconds <= solver.baseline.seconds:
                break
            if solver.fixed_peak <= budget:
                found = solver.fastest(budget)
                if found.peak <= budget and (best is None or found.seconds < best.seconds):
                    best = found
            if (
                best and best.lowered.trace.slices
            ):  # Finer slices serve only where these do not fit.
                break
        return best

    @cached_property
    def lowest(self) -> Solution:
        best = None
        for slices in reversed(list(self._slicings())):
            for way in (way for way in self._ways() if way.copies != "overlapped"):
                solver = self._solver(slices, way)
                if not best or solver.fixed_peak <= best.peak:
                    best = min(
                        best or solver.lowest, solver.lowest, key=lambda s: (s.peak, s.seconds)
                    )
        return best or self.baseline

    def _ways(self) -> list[_Way]:
        setting = self.setting
        pinned = {state_kind(node) for node, word in setting.pins.items() if word == "offload"}
        copies = [] if pinned & {None, OUTPUT} else ["forbidden"]
        copies += ["overlapped", "synchronous"] if OFFLOAD in setting.allowed else []
        # As nodes they are charged for the whole step, though kept ones come only in backward.
        may_keep = GRADIENTS in setting.movable - pinned and not setting.accumulates
        return [_Way(each, keeps) for keeps in (False, True)[: 1 + may_keep] for each in copies]

    def _solver(self, slices: dict[str, int], way: _Way) -> Solver:
        key = (way, *slices.items())
        if key not in self._solvers:
            lowered, host_budget = self._lowered(slices, way), self.setting.host_budget
            self._solvers[key] = Solver(lowered, self._menus, host_budget, self._progress)
        return self._solvers[key]

    def _lowered(self, slices: dict[str, int], way: _Way) -> Lowered:
        without: list[Action | str] = [OFFLOAD, OUTPUT] if way.copies == "forbidden" else []
        lowered = self.setting.lowered(slices, without + [GRADIENTS] * way.keeps_gradients)
        return replace(lowered, window=self._window(lowered) * (way.copies == "overlapped"))

    def _window(self, lowered: Lowered) -> int:
        """Room for several large copies, since they come in bursts."""
        nodes = lowered.problem.nodes
        sizes = sorted(node.nbytes for node in nodes if node.releases and OFFLOAD in node.allowed)
        large = sizes[len(sizes) * 9 // 10] if sizes else 0
        return min(6 * large, max(large, int(_LARGEST_WINDOW * self.baseline.peak)))

    def _slicings(self) -> Iterator[dict[str, int]]:
        """In the order of what they cost."""
        trace, pins = self.setting.trace, self.setting.pins
        least = _WORTH_SLICING * self.baseline.peak
        sites = trace.losses if RECOMPUTE in self.setting.allowed else []
        sizes = {
            site.name: slice_sizes(trace, site, self.setting.hardware)
            for site in sites
            if site.in_forward and not site.refusal and pins.get(site.name) != "keep"
            if saved_bytes(trace, site) >= least or pins.get(site.name) == "checkpoint"
        }
        yield {name: rows[0] for name, rows in sizes.items() if pins.get(name) == "checkpoint"}
        for rows in dict.fromkeys(zip(*sizes.values(), strict=True)):
            yield dict(zip(sizes, rows, strict=True))
