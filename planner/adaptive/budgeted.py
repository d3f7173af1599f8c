"""Run each call of a function under a plan that fits it."""

import gc
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from passes.actions.states.nodes import offloaded_in
from passes.collector import collector_paused
from passes.devices import device_of
from passes.devices.cuda import refuse_graph_capture
from passes.introspect.user_code import Warner, warn
from passes.ir import PathLike
from passes.ir.actions import Resources
from passes.ir.errors import PlannerError, StateLeak, StepFailed
from passes.ir.units import format_bytes, format_rounded_up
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
from ..assumptions import workload_of
from ..budget import parse_budget
from ..options import Options
from ..plan import Plan, still_alive
from ..ranks import failing_together
from .calls import Call, Calls
from .feedback import Feedback, Run
from .function_module import Models, Unlisted, watching_for_others
from .plan_cache import MANY_PLANNINGS, CachedPlan, Fits, PlanCache
from .planning import Planning
from .plans import MOST_PLANS, Plans
from .signature import Arguments, Signature, describe, enlarged
from .surroundings import Surroundings

_NO_WAY_OUT = "It runs with the least peak already. Use a smaller batch, or raise the budget."


@dataclass(frozen=True)
class Loop:
    """What a trainer knows of the loop around the function."""

    models: Mapping[str, nn.Module] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    waiting_batches: int = 0
    while_planning: Callable[[], AbstractContextManager[Any]] = nullcontext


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
        self._warner, self._plannings, self._is_compiled = Warner(), 0, False
        self._unplanned: str | None = None
        """Why this call could not be planned."""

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
        own, time_limit = entry.own_space or entry.space, Options.of(self._options).time_limit
        write_report(path, entry.plan, own, entry.space, time_limit)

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
        failure, self._unplanned, plannings = None, None, self._plannings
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
        running, self.last = entry.for_the_first_step or entry, entry.plan
        runner, record = self._runner_of(running), self._record_of(running, call, loop)
        try:
            output = runner.run(self._models.root, function, *arguments, record)
        except BaseException:
            if self._unplanned:  # The batch is at fault, not its shape.
                self._plans.discard([entry])
            raise
        is_fresh = plannings != self._plannings
        if runner.other_graphs and not is_fresh:
            self._plans.discard([entry])
        runner.graphs |= runner.other_graphs  # If a new trace does not show them, none will.
        runner.other_graphs.clear()
        self._feedback.note(Run(entry, call.signature, self._feedback.habits, is_fresh, record))
        if self._unplanned:
            warn(f"This call could not be planned, so it may exceed the budget. {self._unplanned}")
        return output

    def _record_of(self, entry: CachedPlan, call: Call, loop: Loop) -> StepRecord:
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
        return self._runner_of(entry) if (entry := self._largest()) else None

    def _largest(self) -> CachedPlan | None:
        own = (e for e in self._plans if e.call.kind[0] == self._models.identity)  # type: ignore[index]
        return max(own, key=lambda entry: entry.plan.baseline_peak_bytes or 0, default=None)

    def _runner_of(self, entry: CachedPlan) -> Runner:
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
                    each.runner = None
            call = self._calls.describe(signature, self._models, arguments, options)
        if record := self._feedback.hopeless:
            self._warner.warn("over", over_budget(record, _NO_WAY_OUT))
        cache, fits = self._plans.cache_for(call.signature), self._fits(call)
        entry = cache.fastest(call.signature, fits)
        # The compiler would remember a made-up shape, and choose other graphs for real ones.
        closer = entry and cache.closer_target(call.signature, entry, fits, not self._is_compiled)
        if entry is None or closer:
            root = self._models.root
            plan = partial(self._plan, cache, call, arguments, loop)
            if entry and closer:
                plan = partial(self._plan_closer, cache, call, arguments, loop, closer, entry)
            with collector_paused:
                with loop.while_planning(), watching_for_others(root, self._models.passing):
                    planned = failing_together(None if self.planning.has_begun else root, plan)
                gc.collect(0)  # Cycles in the trace hold the batch that it ran on.
            if planned is not entry:
                self._keep(cache, planned)
            entry = cache.fastest(call.signature, fits) or planned
        cache.note(call.signature, entry)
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

    def _plan(self, cache: PlanCache, call: Call, arguments: Arguments, loop: Loop) -> CachedPlan:
        signature, fits, planning = call.signature, self._fits(call), self.planning
        is_record = cache.is_record(signature)
        is_enlarged = (planning.has_begun and not self._is_compiled) and (
            not (planning.is_relative and is_record) or cache.plannings >= MANY_PLANNINGS
        )
        for target in cache.targets(signature, planning.budget_bytes) if is_enlarged else ():
            if entry := self._plan_for(target, cache, call, arguments, loop, is_record):
                return entry
        try:
            entry = self._plan_one(call, arguments, loop, True, None)
        except PlannerError as error:
            if (largest := self._largest()) is None or isinstance(error, StateLeak):
                raise
            self._unplanned = str(error)
            return largest.borrowed_for(signature)
        if not (fits(entry) or cache.fastest(signature, fits)):
            warn(_why_nothing_fits(entry.plan, call.around))
        return entry

    def _plan_closer(
        self,
        cache: PlanCache,
        call: Call,
        arguments: Arguments,
        loop: Loop,
        target: Signature,
        covering: CachedPlan,
    ) -> CachedPlan:
        return self._plan_for(target, cache, call, arguments, loop, False, covering) or covering

    def _plan_for(
        self,
        target: Signature,
        cache: PlanCache,
        call: Call,
        arguments: Arguments,
        loop: Loop,
        sets_the_budget: bool,
        covering: CachedPlan | None = None,
    ) -> CachedPlan | None:
        """With the call enlarged to the target. None if that fails, or does not fit."""
        try:
            with enlarged(arguments, target.sizes) as (larger, beside):
                made_up = None if target == call.signature else beside
                own = call._replace(signature=target)
                entry = self._plan_one(own, larger, loop, sets_the_budget, made_up, covering)
            if self._fits(call)(entry):
                return entry
        except StateLeak:
            raise
        except (PlannerError, torch.OutOfMemoryError):  # Such as a length past the model's.
            pass
        cache.failed.append(target.sizes)
        return None

    def _plan_one(
        self,
        call: Call,
        arguments: Arguments,
        loop: Loop,
        sets_the_budget: bool,
        beside_bytes: int | None,
        covering: CachedPlan | None = None,
    ) -> CachedPlan:
        """`beside_bytes` is None for a real call."""
        root, options, signature = self._models.root, self._options_in(loop), call.signature
        with_gradients = frozenset(self._calls.with_gradients)
        if (with_gradients or signature.gradients) and not options.grad_accumulation:
            options = replace(options, grad_accumulation=True)
            signature = replace(signature, gradients=max(signature.gradients, len(with_gradients)))
        workload = replace(
            workload_of(root, arguments[0], options, arguments[1]),
            is_apart=True,
            waiting_batches=loop.waiting_batches,
            resident_gradients=with_gradients,
            is_made_up=beside_bytes is not None,
            beside_bytes=beside_bytes or 0,
            optimizers=(*self._models.optimizers, *self._monitor.optimizers),
            updating=tuple(self._monitor.optimizers),
            is_a_function=True,
            retains_graph=signature.retains_graph,
        )
        return self.planning.entry(
            signature, workload, options, call.around, sets_the_budget, bool(loop.models), covering
        )

    def _keep(self, cache: PlanCache, entry: CachedPlan) -> None:
        offloaded = frozenset(offloaded_in(entry.plan))
        stale = list(self._plans) if offloaded != self.planning.offloaded else []
        self.planning.offloaded = offloaded
        self._is_compiled |= bool(entry.plan.layout.compiled_calls)
        if entry.space.trace.compilations:  # The new graphs may serve earlier shapes too.
            stale += [each for each in self._plans if each.plan.layout.compiled_calls]
        self._feedback.accept(entry)
        self._plans.add(cache, entry)
        self._plans.discard(stale)
        self._plannings += 1
        if self._plannings > 2 * MOST_PLANS:
            self._warner.warn(
                "plannings",
                f"This function has been planned {self._plannings} times, which is slow, since its "
                "step keeps taking new forms. Pass it only the batch, with each field stacked.",
            )


def _why_nothing_fits(plan: Plan, around: Surroundings) -> str:
    way_out = "Shorten such batches"
    if around.graphs:
        way_out = (
            "That is with room for the graphs of other calls. If no backward needs those, keep "
            "tensor.detach() or loss.item(), and evaluate under torch.no_grad(). Otherwise use "
            "smaller batches"
        )
    return (
        f"No plan fits this batch ({', '.join(plan.assumptions.inputs[:3])}) in "
        f"{format_bytes(plan.budget_bytes)}. It runs with the least peak, "
        f"{format_rounded_up(plan.predicted_peak_bytes or 0)}, and so do larger ones. "
        f"{way_out}, or raise the budget."
    )
