"""One traced step, and the questions that can be asked of it."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager

from torch import fx

from passes.actions.states import STATES
from passes.collector import collector_paused
from passes.emit import solution_of
from passes.introspect.user_code import warn
from passes.ir import PathLike
from passes.ir.errors import BudgetError, PlannerError
from passes.ir.units import format_bytes
from passes.lower import SearchSpace
from passes.lower.pins import Inherited
from passes.rewrite import check_match
from passes.simulate import Solution
from passes.solve.search import Search
from passes.step.optimizers import checked_optimizers, instances
from passes.step.workload import Workload

from .assumptions import assumptions_of
from .budget import Budget, parse_budget
from .files.yaml_io import write_text
from .hardware import is_guessed, room_for
from .options import Options
from .pipeline import emit, search_for, solve
from .plan import Plan, Remembered, Request
from .ranks import planned_together
from .refusal import Suggestion
from .report.charts import Point
from .report.page import render
from .report.terminal import ProgressLine
from .suggestions import suggestions

_POINTS = 8
_EXPANDS = (
    "So that fragmentation leaves room for this budget, the first forward switches on the "
    "allocator's expandable segments, unless you have set PYTORCH_ALLOC_CONF yourself."
)


class Analysis:
    """What `analyze` returns. Later questions reuse the work of earlier ones."""

    def __init__(
        self, workload: Workload, options: Options, like: SearchSpace | None = None
    ) -> None:
        self.workload, self._options, self._progress = workload, options, ProgressLine()
        with self.working():
            self.search = search_for(workload, options, self._progress, like)
        space = self.search.space
        optimizers, hardware = checked_optimizers(options.optimizer), space.hardware
        self.room = room_for(workload, optimizers, hardware)
        self._assumptions = assumptions_of(workload, optimizers, hardware, space.host_budget)
        if is_guessed(hardware, workload.device):
            space.trace.notes.append(
                f"There is no preset for the {hardware.name}, so its rates are a guess: those of "
                f"the {hardware.cards[0]}. The plan fits, but may not be the fastest. Measure the "
                "rates with `python -m planner calibrate`, and pass that file as hardware."
            )
            warn(space.trace.notes[-1])

    @contextmanager
    def working(self) -> Iterator[None]:
        with collector_paused, self._progress:
            yield

    @property
    def graph(self) -> fx.Graph:
        """The step's ops, forward and backward. Each has a `cost` and an `op` in its `meta`."""
        return self.search.space.trace.graph

    def plan(self, budget: float | str) -> Plan:
        """The fastest plan. Under DDP or FSDP, call it on every rank.

        Args:
            budget: As for `optimize`.
        """
        return planned_together(self.workload.model, lambda: self.plan_alone(parse_budget(budget)))

    def sweep(self) -> list[Point]:
        """Predicted `peak_bytes` and `overhead`, from the unplanned peak down to the least."""
        with self.working():
            return _sweep(self.search)

    def report(self, path: PathLike, plan: Plan) -> None:
        """Write one offline page that explains a plan.

        Args:
            path: The HTML file.
            plan: Any plan for this step.
        """
        with self.working():
            _write_report(path, plan, self._solution_of(plan), self.search)

    def report_refusal(self, path: PathLike, refusal: BudgetError) -> None:
        """The page of the plan with the least peak, under the budget that was refused."""
        with self.working():
            solution = self.search.lowest
            plan = self.plan_of(solution, self._asked_bytes)
            plan = plan.model_copy(update={"notes": tuple(str(refusal).split("\n- "))})
            _write_report(path, plan, solution, self.search)

    def plan_alone(self, budget: Budget) -> Plan:
        return self.plan_of(*self.solution_for(budget))

    def solution_for(self, budget: Budget) -> tuple[Solution, int]:
        """With the budget in bytes."""
        room = self.room.auto_bytes
        if budget.kind == "auto" and room <= 0:
            raise PlannerError(
                "The device has no memory to spare: its headroom_bytes, or what else is on it, "
                "takes all of its memory_bytes. Free some, or correct the hardware file."
            )
        scale = self.search.baseline.peak if budget.kind == "share" else 1
        nbytes = room if budget.kind == "auto" else math.floor(budget.amount * scale)
        self._asked_bytes = nbytes
        with self.working():
            solution = solve(
                self.search, None if budget.kind == "min" else nbytes, self._suggestions
            )
        nbytes = nbytes or solution.peak
        if nbytes > room and not self.search.space.hardware.kind.is_host:
            warn(
                f"A budget of {format_bytes(nbytes)} leaves the device less than its headroom for "
                f"the context and fragmentation. Use at most {format_bytes(room)}, or 'auto'."
            )
        return solution, nbytes

    def _suggestions(self, is_hopeless: bool) -> list[Suggestion]:
        return list(
            suggestions(self.search, self.workload, self._options, self._progress, is_hopeless)
        )

    def _solution_of(self, plan: Plan) -> Solution:
        check_match(plan, self.workload.model)
        return solution_of(plan, self.search.space_for(plan))

    def repriced(self, plan: Plan) -> Plan:
        """The same actions and budget, with predictions that may be over that budget."""
        priced = self.plan_of(self._solution_of(plan), plan.budget_bytes)
        return priced.model_copy(update={"solver_gap": plan.solver_gap})

    def plan_of(self, solution: Solution, budget_bytes: int) -> Plan:
        folder = self._options.offload_dir
        expands = min(budget_bytes, self.room.auto_bytes) > self.room.fragmented_bytes
        moves = bool(STATES.update_in(solution))
        optimizers = instances(checked_optimizers(self._options.optimizer))
        return emit(
            self.workload,
            self.search,
            solution,
            budget_bytes=budget_bytes,
            assumptions=self._assumptions.model_copy(
                update={
                    "expandable_segments": expands or None,
                    "offload_states": moves or None,
                    "exact": self._options.exact,
                    "regions": "modules" if self._options.regions == "modules" else None,
                }
            ),
            notes=[_EXPANDS] if expands else [],
            request=self._request(),
            optimizers=tuple(map(Remembered, optimizers if moves else ())),
            offload_dir=None if folder is None else os.path.abspath(folder),
        )

    def _request(self) -> Request:
        if self.workload.is_a_function:  # `within` plans again by itself.
            return Request()
        options, names = self._options, ("recompute", "offload", "time_limit")
        given = checked_optimizers(options.optimizer)
        return Request(
            options.loss_fn,
            options.target,
            tuple(each if isinstance(each, str) else Remembered(each) for each in given),
            {name: getattr(options, name) for name in names}
            | {"pin": Inherited(options.pin or {})},
            self.search.space.trace.compilations,
        )


def _sweep(search: Search) -> list[Point]:
    high, low = search.baseline.peak, search.lowest.peak
    found = (search.fastest(high - (high - low) * n // _POINTS) for n in range(_POINTS + 1))
    return list(dict.fromkeys(Point(each.peak, each.overhead) for each in found))


def _write_report(path: PathLike, plan: Plan, solution: Solution, search: Search) -> None:
    write_text(path, render(plan, solution, search.baseline, _sweep(search)))


def write_report(
    path: PathLike, plan: Plan, own: SearchSpace, plain: SearchSpace, time_limit: float
) -> None:
    """For a step whose search was not kept. `own` has the plan's module regions."""
    with ProgressLine() as progress:
        _write_report(path, plan, solution_of(plan, own), Search(plain, time_limit, progress))
