"""Plan one call of a function, among others that share its budget."""

import math
from collections.abc import Callable
from dataclasses import replace

from passes.actions.states.nodes import OFFLOADED
from passes.ir.graph import GraphSize
from passes.simulate import Solution
from passes.simulate.levels import levels_at_blocks
from passes.solve.similar_spans import SolvedSpans
from passes.step.workload import Workload

from ..analysis import Analysis
from ..budget import Budget
from ..hardware import Room
from ..options import Options
from .costs import cost_of
from .plan_cache import CachedPlan, rounded_up
from .signature import Signature
from .surroundings import GUESSED_GRAPHS, Surroundings, in_surroundings, needs_of

_ATTEMPTS = 6

Margins = Callable[[Signature, GraphSize], tuple[int, int]]
"""For a call and the size of its trace: bytes that the plan must leave, and more that it may."""


class Planning:
    def __init__(self, budget: Budget, margins: Margins) -> None:
        self._budget, self._margins = budget, margins
        self.first_budget: Callable[[Analysis], Budget] = lambda _: budget
        self.budget_bytes = int(budget.amount) if budget.kind == "bytes" else 0
        self._room: Room | None = None
        """As it was before the first step, which fills and fragments the device."""
        self._others = 0
        self._is_unsynced, self._solved = False, SolvedSpans()
        self.offloaded: frozenset[str] = frozenset()
        """Offloaded states stay so, since moving them for each batch would not pay."""

    @property
    def has_begun(self) -> bool:
        return self._room is not None

    @property
    def is_relative(self) -> bool:
        """A share, or the least, is that of the largest call so far."""
        return self._budget.kind in ("share", "min")

    def taken_from_the_budget(self, other_bytes: int) -> int:
        """Of what else is on the card: what has come since, and has no room beside the budget."""
        if self._room is None:
            self._others = other_bytes
            return 0
        beside = max(0, self._room.auto_bytes - self.budget_bytes)
        return max(0, other_bytes - self._others - beside)

    def entry(
        self,
        call: Signature,
        workload: Workload,
        options: Options,
        around: Surroundings,
        sets_the_budget: bool,
        knows_the_loop: bool,
        covering: CachedPlan | None,
    ) -> CachedPlan:
        """Only the first raises `BudgetError`. `covering` is a plan that fits this call too."""
        units = workload.parallelism.units
        self._is_unsynced |= any(not unit.syncs for unit in units)
        if self._is_unsynced:  # Accumulation switches it back on for each last micro-batch.
            units = tuple(replace(unit, syncs=False) for unit in units)
            workload = replace(workload, parallelism=replace(workload.parallelism, units=units))
        analysis = Analysis(workload, options, covering.space if covering else None)
        with analysis.search.sharing(self._solved):
            return self._solve(call, analysis, options, around, sets_the_budget, knows_the_loop)

    def _solve(
        self,
        call: Signature,
        analysis: Analysis,
        options: Options,
        around: Surroundings,
        sets_the_budget: bool,
        knows_the_loop: bool,
    ) -> CachedPlan:
        if self._room is None:
            solution, self.budget_bytes = analysis.solution_for(self.first_budget(analysis))
            self._room = analysis.room
            self._others += analysis.search.space.hardware.workspace_bytes
            entry = self._entry(call, analysis, solution, around, 0)
            if entry.fits(around, self.budget_bytes):
                if not (knows_the_loop or options.offload_states or options.pin):
                    entry.for_the_first_step = self._careful(entry, analysis)
                return entry
        analysis.room, space = self._room, analysis.search.space
        pins = {**space.pins, **dict.fromkeys(self.offloaded, OFFLOADED)}
        calls = 1 if options.offload_states else 1 + around.graphs_in_backward
        host_budget = space.host_budget and space.host_budget // calls
        space = replace(space, pins=pins, host_budget=host_budget, other_graphs=around.graphs)
        analysis.search = analysis.search.varied(space)
        with analysis.working():
            return self._fastest(call, analysis, around, sets_the_budget)

    def _careful(self, entry: CachedPlan, analysis: Analysis) -> CachedPlan | None:
        """A plan that holds less, if the card has no room for what the loop may turn out to do."""
        space, room = analysis.search.space, max(analysis.room.auto_bytes, self.budget_bytes)
        if space.hardware.kind.is_host or space.trace.calls_backward:
            return None
        around = replace(entry.around, graphs_in_backward=GUESSED_GRAPHS)
        if entry.fits(around, room):
            return None
        on_the_card = frozenset(action for action in space.allowed if not action.uses_host)
        space = replace(space, allowed=on_the_card, other_graphs=around.graphs)
        analysis.search = analysis.search.varied(space)
        with analysis.working():
            solution = (_within(analysis, around, room) or analysis.search.lowest).with_beside({})
        careful = self._entry(entry.call, analysis, solution, entry.around, 0)
        holds_less = careful.needs.graph < entry.needs.graph
        return careful if holds_less and solution.peak <= self.budget_bytes else None

    def _fastest(
        self, call: Signature, analysis: Analysis, around: Surroundings, sets_the_budget: bool
    ) -> CachedPlan:
        search, kind = analysis.search, self._budget.kind if sets_the_budget else ""
        reserve, headroom = self._margins(call, search.space.trace.graph_size)
        if kind == "share":
            unplanned = _peak_in(analysis, search.baseline, around)
            self.budget_bytes = max(self.budget_bytes, math.floor(self._budget.amount * unplanned))
        # What keeps growing a little should not need a new plan each time.
        amounts = {name: getattr(around, name) for name in ("output_bytes", "other_bytes")}
        roomy = replace(around, **{name: rounded_up(nbytes) for name, nbytes in amounts.items()})
        for each, margin in dict.fromkeys([(roomy, reserve + headroom), (around, reserve)]):
            if solution := _within(analysis, each, self.budget_bytes - margin):
                return self._entry(call, analysis, solution, each, reserve)
        if kind == "min":
            around = roomy
            least = _peak_in(analysis, search.lowest, around) + reserve
            self.budget_bytes = max(self.budget_bytes, least)
        entry = self._entry(call, analysis, search.lowest, around, reserve)
        entry.is_lowest = True
        return entry

    def _entry(
        self,
        call: Signature,
        analysis: Analysis,
        solution: Solution,
        around: Surroundings,
        reserve: int,
    ) -> CachedPlan:
        space, graphs = analysis.search.space, solution.lowered.trace.compiled_graphs
        needs = needs_of(solution, space, around.buffer_bytes)
        solution = in_surroundings(solution, needs, around)
        plan = analysis.plan_of(solution, self.budget_bytes)
        return CachedPlan(
            call=call,
            plan=plan,
            space=space,
            needs=needs,
            around=around,
            cost=cost_of(solution, needs, analysis.search.baseline, space),
            size=GraphSize(*plan.layout.graph_size),
            reserve=max(0, min(reserve, self.budget_bytes - solution.peak)),
            own_space=analysis.search.space_for(plan),
            levels=levels_at_blocks(solution, plan),
            is_static=bool(graphs) and not any(graphs.values()),
            solution=solution,
        )


def _peak_in(analysis: Analysis, solution: Solution, around: Surroundings) -> int:
    needs = needs_of(solution, analysis.search.space, around.buffer_bytes)
    return in_surroundings(solution, needs, around).peak


def _within(analysis: Analysis, around: Surroundings, budget_bytes: int) -> Solution | None:
    """What the surroundings add depends on the solution, so the solver's target is steered."""
    search = analysis.search
    needs = needs_of(search.baseline, search.space, around.buffer_bytes)
    target = budget_bytes - needs.in_all(around).update
    for attempt in range(1, _ATTEMPTS + 1):
        if (solution := search.fastest(target)).peak > target:
            break
        if (excess := _peak_in(analysis, solution, around) - budget_bytes) <= 0:
            return solution
        target = solution.peak - excess * (1 + attempt // 3)
    return search.lowest if _peak_in(analysis, search.lowest, around) <= budget_bytes else None
