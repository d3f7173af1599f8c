"""Plan one call of a function, among others that share its budget."""

import math
from dataclasses import replace

from passes.actions.states.nodes import OFFLOADED, offloaded_in
from passes.ir.errors import BudgetError
from passes.ir.graph import NEVER, Trace, storages_in
from passes.simulate import Solution
from passes.step.optimizers import checked_optimizers
from passes.step.workload import Workload

from ..analysis import Analysis
from ..budget import Budget
from ..hardware import Room, resident_bytes
from ..options import Options
from ..pipeline import solve
from ..plan import Plan
from .plan_cache import CachedPlan, rounded_up
from .signature import Signature


class Planning:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._bytes = int(budget.amount) if budget.kind == "bytes" else 0
        self._room: Room | None = None
        """As it was before the first step, which fills and fragments the device."""
        self._is_unsynced = False
        self.offloaded: frozenset[str] = frozenset()
        """Offloaded states stay so, since moving them for each batch would not pay."""

    @property
    def has_begun(self) -> bool:
        return self._room is not None

    @property
    def is_relative(self) -> bool:
        """A share, or the least, is that of the largest call so far."""
        return self._budget.kind in ("share", "min")

    def entry(
        self,
        call: Signature,
        workload: Workload,
        options: Options,
        held: int,
        sets_the_budget: bool,
    ) -> CachedPlan:
        """Only the first raises `BudgetError`. `held` is what the loop holds of earlier outputs."""
        units = workload.parallelism.units
        self._is_unsynced |= any(not unit.syncs for unit in units)
        if self._is_unsynced:  # Accumulation switches it back on for each last micro-batch.
            units = tuple(replace(unit, syncs=False) for unit in units)
            workload = replace(workload, parallelism=replace(workload.parallelism, units=units))
        spare = self._bytes - resident_bytes(workload, checked_optimizers(options.optimizer))
        frugal = replace(workload, spare_bytes=spare - held) if spare > held else workload
        if self._room is None:
            return self._first(call, frugal, options)
        analysis = Analysis(frugal, options)
        analysis.room, space = self._room, analysis.search.space
        space = replace(space, pins={**space.pins, **dict.fromkeys(self.offloaded, OFFLOADED)})
        own, wanted = _output_bytes(space.trace), rounded_up(held)
        # An output that this plan would offload leaves no room for one that stayed.
        for extra in dict.fromkeys([max(0, wanted - own), wanted]):
            trace = replace(space.trace, earlier_output_bytes=extra)
            analysis.search = analysis.search.varied(replace(space, trace=trace))
            plan = analysis.plan_of(self._solution(analysis, sets_the_budget), self._bytes)
            entry = _entry(call, plan, analysis)
            if not entry.fits or entry.output_room >= held:
                break
        return entry if entry.fits else replace(entry, output_room=0)

    def _first(self, call: Signature, workload: Workload, options: Options) -> CachedPlan:
        analysis = Analysis(workload, options)
        try:
            plan = analysis.plan_alone(self._budget)
        except BudgetError:
            if workload.spare_bytes == math.inf:
                raise
            # The least budget must rest on measured kernels, for which this one had no room.
            return self._first(call, replace(workload, spare_bytes=math.inf), options)
        self._bytes, self._room = plan.budget_bytes, analysis.room
        return _entry(call, plan, analysis)

    def _solution(self, analysis: Analysis, sets_the_budget: bool) -> Solution:
        search = analysis.search
        if sets_the_budget and self._budget.kind == "share":
            self._bytes = max(self._bytes, math.floor(self._budget.amount * search.baseline.peak))
        with analysis.working():
            try:
                return solve(search, self._bytes, lambda _: [])
            except BudgetError:
                if sets_the_budget and self._budget.kind == "min":
                    self._bytes = search.lowest.peak
                return search.lowest


def _entry(call: Signature, plan: Plan, analysis: Analysis) -> CachedPlan:
    space, spare = analysis.search.space, plan.budget_bytes - (plan.predicted_peak_bytes or 0)
    sent = sum(offloaded_in(plan, outputs=True).values())
    counted = _output_bytes(space.trace) - sent + space.trace.earlier_output_bytes
    return CachedPlan(
        call, plan, space, spare >= 0, counted + spare, analysis.search.space_for(plan)
    )


def _output_bytes(trace: Trace) -> int:
    made = (s for s in storages_in(trace.graph) if s.made_by_step and s.born < trace.forward_end)
    return sum(s.nbytes for s in made if s.freed == NEVER and s.kind == "activations")
