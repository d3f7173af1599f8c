"""One traced step, and the questions that can be asked of it."""

import math
import os

from torch import fx

from passes.emit import solution_of
from passes.ir import PathLike
from passes.ir.errors import PlannerError
from passes.ir.units import format_bytes
from passes.lower import Setting
from passes.rewrite import check_match
from passes.simulate import Solution
from passes.solve.search import Search
from passes.torch.devices.host_memory import why_no_host_memory
from passes.torch.optimizers import checked_optimizers, instances
from passes.torch.user_code import warn
from passes.torch.workload import Workload

from .assumptions import assumptions_of
from .budget import Budget, parse_budget
from .files.yaml_io import write_text
from .hardware import is_guessed, room_for
from .options import Options
from .pipeline import capture, emit, freeing_states, solve
from .plan import Plan, Remembered
from .ranks import planned_together
from .report.charts import Point
from .report.page import render
from .report.terminal import ProgressLine

_POINTS = 8
_EXPANDS = (
    "So that fragmentation leaves room for this budget, the first forward switches on the "
    "allocator's expandable segments, unless you have set PYTORCH_ALLOC_CONF yourself."
)


class Analysis:
    """What `analyze` returns. Later questions reuse the work of earlier ones."""

    def __init__(self, workload: Workload, options: Options) -> None:
        self.workload, self._options, self.progress = workload, options, ProgressLine()
        with self.progress:
            setting = capture(workload, options, self.progress)
        optimizers, hardware = checked_optimizers(options.optimizer), setting.hardware
        self.search = Search(setting, options.time_limit, self.progress)
        self.room = room_for(workload, optimizers, hardware)
        self._assumptions = assumptions_of(workload, optimizers, hardware, setting.host_budget)
        if is_guessed(hardware, workload.device):
            setting.trace.notes.append(
                f"There is no preset for the {hardware.name}, so its rates are a guess: those of "
                f"the {hardware.cards[0]}. The plan fits, but may not be the fastest. Measure the "
                "rates with `python -m planner calibrate`, and pass that file as hardware."
            )
            warn(setting.trace.notes[-1])

    @property
    def graph(self) -> fx.Graph:
        """The step's ops, forward and backward. Each has a `cost` and an `op` in its `meta`."""
        return self.search.setting.trace.graph

    def plan(self, budget: int | str) -> Plan:
        """The fastest plan. Under DDP or FSDP, call it on every rank.

        Args:
            budget: As for `optimize`.
        """
        return planned_together(self.workload.model, lambda: self.plan_alone(parse_budget(budget)))

    def sweep(self) -> list[Point]:
        """Predicted `peak_bytes` and `overhead`, from the unplanned peak down to the least."""
        with self.progress:
            return _sweep(self.search)

    def report(self, path: PathLike, plan: Plan) -> None:
        """Write one offline page that explains a plan.

        Args:
            path: The HTML file.
            plan: Any plan for this step.
        """
        check_match(plan, self.workload.model)
        with self.progress:
            _write_report(path, plan, self.search)

    def plan_alone(self, budget: Budget) -> Plan:
        room = self.room.auto_bytes
        if budget.kind == "auto" and room <= 0:
            raise PlannerError(
                "The device has no memory to spare: its headroom_bytes, or what else is on it, "
                "takes all of its memory_bytes. Free some, or correct the hardware file."
            )
        scale = self.search.baseline.peak if budget.kind == "share" else 1
        nbytes = room if budget.kind == "auto" else math.floor(budget.amount * scale)
        with self.progress:
            solution = solve(
                self.search, None if budget.kind == "min" else nbytes, self._with_states
            )
        nbytes = nbytes or solution.peak
        if nbytes > room and not self.search.setting.hardware.kind.is_host:
            warn(
                f"A budget of {format_bytes(nbytes)} leaves the device less than its headroom for "
                f"the context and fragmentation. Use at most {format_bytes(room)}, or 'auto'."
            )
        return self.plan_of(solution, nbytes)

    def _with_states(self) -> Search | None:
        if self._options.offload_states or self.workload.parallelism or why_no_host_memory():
            return None
        try:
            setting = freeing_states(self.search.setting, self.workload, self._options)
        except PlannerError:  # Its optimizer cannot be followed that closely.
            return None
        return self.search.varied(setting)

    def repriced(self, plan: Plan) -> Plan:
        """The same actions and budget, with predictions that may be over that budget."""
        check_match(plan, self.workload.model)
        solution = solution_of(plan, self.search.setting)
        priced = self.plan_of(solution, plan.budget_bytes)
        return priced.model_copy(update={"solver_gap": plan.solver_gap})

    def plan_of(self, solution: Solution, budget_bytes: int) -> Plan:
        folder = self._options.offload_dir
        expands = min(budget_bytes, self.room.auto_bytes) > self.room.fragmented_bytes
        moves = bool(solution.lowered.states and solution.lowered.states.update)
        optimizers = instances(checked_optimizers(self._options.optimizer))
        return emit(
            self.workload,
            self.search,
            solution,
            budget_bytes=budget_bytes,
            assumptions=self._assumptions.model_copy(
                update={"expandable_segments": expands or None, "offload_states": moves or None}
            ),
            notes=[_EXPANDS] * expands,
            optimizers=tuple(map(Remembered, optimizers if moves else ())),
            offload_dir=None if folder is None else os.path.abspath(folder),
        )


def _sweep(search: Search) -> list[Point]:
    high, low = search.baseline.peak, search.lowest.peak
    found = (search.fastest(high - (high - low) * n // _POINTS) for n in range(_POINTS + 1))
    return list(dict.fromkeys(Point(each.peak, each.overhead) for each in found))


def _write_report(path: PathLike, plan: Plan, search: Search) -> None:
    solution = solution_of(plan, search.setting)
    write_text(path, render(plan, solution, search.baseline, _sweep(search)))


def write_report(path: PathLike, plan: Plan, setting: Setting, time_limit: float) -> None:
    """For a step whose search was not kept."""
    with ProgressLine() as progress:
        _write_report(path, plan, Search(setting, time_limit, progress))
