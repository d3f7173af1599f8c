"""Run each call of a function under a plan that fits it."""

import gc
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from passes.devices import device_of
from passes.devices.cuda import refuse_graph_capture
from passes.introspect.user_code import Warner, warn
from passes.ir import PathLike
from passes.ir.actions import Resources
from passes.ir.errors import PlannerError, StepFailed
from passes.rewrite import new_runner
from passes.runtime.coverage import IS_COVERED
from passes.runtime.monitor import Monitor
from passes.runtime.monitor.step import StepRecord
from passes.runtime.monitor.warning import over_budget
from passes.runtime.runner import Runner
from passes.step.optimizers import checked_optimizers
from passes.torch_compat.autograd import in_backward
from passes.torch_compat.compiler import is_exporting
from passes.torch_compat.modes import Unobserved

from ..analysis import write_report
from ..budget import parse_budget
from ..options import Options
from ..plan import Plan, still_alive
from .calls import Call, Calls
from .feedback import Feedback, Run
from .function_module import Models, Unlisted
from .new_plans import Loop, NewPlans, PendingCall
from .plan_cache import CachedPlan
from .planning import Planning
from .plans import Plans
from .runnable import Fits, RunnablePlan
from .signature import Arguments, describe

_NO_WAY_OUT = "It runs with the least peak already. Use a smaller batch, or raise the budget."


class Budgeted:
    def __init__(
        self, budget: float | str, options: Mapping[str, Any], earlier: Resources | None = None
    ) -> None:
        """`earlier` are those of a fixed plan that it takes over from."""
        self._options, self._feedback, self._plans = options, Feedback(), Plans()
        self.planning = Planning(parse_budget(budget), self._feedback.margins)
        checked_optimizers(Options.of(options).optimizer)  # A mistake shows before the first step.
        self.last: Plan | None = None
        self._models, self._monitor = Models(), Monitor()
        self._calls = Calls(self._monitor, self._feedback, self._plans, self.planning)
        self._shared: dict[Any, Any] = {
            **(earlier.shared if earlier else {}),
            Monitor: self._monitor,
        }
        parts = self._models, self._monitor, self._calls, self._feedback, self.planning, self._plans
        self._new, self._warner = NewPlans(*parts), Warner()

    @property
    def plans(self) -> list[Plan]:
        """From the smallest step to the largest."""
        distinct = {id(entry.plan): entry.plan for entry in self._plans}
        return sorted(distinct.values(), key=lambda plan: plan.baseline_peak_bytes or 0)

    def report(self, path: PathLike, plan: Plan | None = None) -> None:
        """Write one offline page that explains one of `plans`, by default the last one used."""
        entry = next((each for each in self._plans if each.plan is (plan or self.last)), None)
        if entry is None:
            raise PlannerError("There is no such plan. Train a step, and pass one of `plans`.")
        time_limit = Options.of(self._options).time_limit
        write_report(path, entry.plan, entry.own_space, entry.space, time_limit)

    def __call__(self, function: Callable[..., Any], arguments: Arguments, loop: Loop) -> Any:
        if is_exporting() or torch.jit.is_tracing() or IS_COVERED.get() or in_backward():
            return function(*arguments[0], **arguments[1])
        if torch.is_grad_enabled():
            output = self._train(function, arguments, loop)
        elif runner := self._for_evaluation():
            output = runner.evaluate(self._models.root, function, *arguments)
        else:
            output = function(*arguments[0], **arguments[1])
        self._monitor.note_output(output, arguments)
        return output

    def _train(self, function: Callable[..., Any], arguments: Arguments, loop: Loop) -> Any:
        refuse_graph_capture()
        failure, self._new.failure, plannings = None, None, self._new.count
        try:
            entry, call = self.entry_for(function, arguments, loop)
        except StepFailed as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            failure = error
        if failure:  # The function's own exception comes from a real call, after its effects.
            function(*arguments[0], **arguments[1])
            raise failure
        if self._feedback.knows_the_loop:
            entry.for_the_first_step = None
        relaxed = entry.relaxed_for(call.signature.sizes, self._fits(call))
        running, self.last = entry.for_the_first_step or relaxed or entry, entry.plan
        runner, record = self._runner_of(running), self._record_of(running, call, loop)
        try:
            output = runner.run(self._models.root, function, *arguments, record)
        except BaseException:
            if self._new.failure:  # The batch is at fault, not its shape.
                self._plans.discard([entry])
            raise
        is_fresh = plannings != self._new.count
        if runner.other_graphs and not is_fresh:
            self._plans.discard([entry])
        runner.graphs |= runner.other_graphs  # If a new trace does not show them, none will.
        runner.other_graphs.clear()
        habits = self._feedback.habits
        self._feedback.note(Run(entry, call.signature, habits, is_fresh, bool(relaxed), record))
        if self._new.failure:
            warn(
                f"This call could not be planned, so it may exceed the budget. {self._new.failure}"
            )
        return output

    def _record_of(self, entry: RunnablePlan, call: Call, loop: Loop) -> StepRecord:
        record = StepRecord(entry.plan, call.resident, self.planning.budget_bytes)
        spare = self.planning.budget_bytes - entry.peak_in(call.around)
        if self._options_in(loop).recompute and spare >= 0:
            # It falls back while half of the spare memory is left, for the loss and backward.
            record.levels, record.allowance = entry.levels, entry.allowance_in(call.around, spare)
        return record

    def evaluating(self) -> AbstractContextManager[None]:
        """Evaluation gets the sliced loss, and offloaded weights are fetched ahead for it."""
        runner = self._for_evaluation()
        return runner.evaluating(self._models.root) if runner else nullcontext()

    def _for_evaluation(self) -> Runner | None:
        return self._runner_of(entry) if (entry := self._new.largest()) else None

    def _runner_of(self, entry: RunnablePlan) -> Runner:
        if entry.runner is None:
            runner = new_runner(entry.plan, Resources(entry.plan.offload_dir, self._shared))
            if entry.plan.assumptions.offload_states:
                runner.move_to(device_of(self._models.root.parameters()))
                runner.attach(self._models.root, still_alive(entry.plan.optimizers))
            entry.runner = runner
        return entry.runner

    # Which plan

    def entry_for(
        self, function: Callable[..., Any], arguments: Arguments, loop: Loop
    ) -> tuple[CachedPlan, Call]:
        """It plans if it must."""
        while True:
            try:
                return self._entry_for(function, arguments, loop)
            except Unlisted as found:
                reference, kind = found.args
            gc.collect()
            self._models.add_unlisted(reference(), kind)

    def _entry_for(
        self, function: Callable[..., Any], arguments: Arguments, loop: Loop
    ) -> tuple[CachedPlan, Call]:
        options = self._options_in(loop)
        with Unobserved():
            signature, passed = describe(arguments)
            if self._models.find(function, arguments, passed, loop.models, options):
                for each in self._plans:
                    each.forget_runners()
            call = self._calls.describe(signature, self._models, arguments, options)
        if record := self._feedback.hopeless:
            self._warner.warn("over", over_budget(record, _NO_WAY_OUT))
        cache, fits, new = self._plans.cache_for(call.signature), self._fits(call), self._new
        entry = cache.fastest(call.signature, fits)
        # The compiler would remember a made-up shape, and choose other graphs for real ones.
        closer = entry and cache.closer_target(call.signature, entry, fits, not new.is_compiled)
        if entry is None or closer:
            pending = PendingCall(call, arguments, loop, options, cache, fits)
            planned = (
                new.closer(pending, closer, entry) if entry and closer else new.covering(pending)
            )
            entry = cache.fastest(call.signature, fits) or planned
        cache.relax(call.signature, entry, call.around, self.planning.budget_bytes)
        cache.note(call.signature, entry, fits)
        self._plans.use(entry)
        return entry, call

    def plan_ahead(self, function: Callable[..., Any], arguments: Arguments, loop: Loop) -> None:
        """For a call that is not about to run."""
        entry, _ = self.entry_for(function, arguments, loop)
        if compilations := entry.space.trace.compilations:
            compilations.undo()
            self._plans.discard([entry])

    def _fits(self, call: Call) -> Fits:
        return lambda entry: entry.fits(call.around, self.planning.budget_bytes)

    def _options_in(self, loop: Loop) -> Options:
        return Options(**{**loop.options, **self._options})
