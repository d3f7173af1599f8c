"""Make a plan for a call, or for an enlarged one, and keep it among the function's plans."""

import gc
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from passes.actions.states.nodes import offloaded_in
from passes.collector import collector_paused
from passes.introspect.user_code import Warner, warn
from passes.ir import Result
from passes.ir.errors import PlannerError, StateLeak
from passes.ir.units import format_bytes, format_rounded_up
from passes.runtime.monitor import Monitor

from ..assumptions import workload_of
from ..options import Options
from ..plan import Plan
from ..ranks import failing_together
from .calls import Call, Calls
from .feedback import Feedback
from .function_module import Models, watching_for_others
from .plan_cache import MANY_PLANNINGS, CachedPlan, PlanCache
from .planning import Planning
from .plans import MOST_PLANS, Plans
from .runnable import Fits
from .signature import Arguments, Signature, enlarged
from .surroundings import Surroundings


@dataclass(frozen=True)
class Loop:
    """What a trainer knows of the loop around the function."""

    models: Mapping[str, nn.Module] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    waiting_batches: int = 0
    while_planning: Callable[[], AbstractContextManager[Any]] = nullcontext


class PendingCall(NamedTuple):
    """A call that needs a plan."""

    call: Call
    arguments: Arguments
    loop: Loop
    options: Options
    cache: PlanCache
    fits: Fits


@dataclass
class NewPlans:
    models: Models
    monitor: Monitor
    calls: Calls
    feedback: Feedback
    planning: Planning
    plans: Plans
    count: int = 0
    is_compiled: bool = False
    failure: str | None = None
    """Why the last call could not be planned."""
    _warner: Warner = field(default_factory=Warner)

    def covering(self, pending: PendingCall) -> CachedPlan:
        """For a call that no plan serves."""
        return self._kept(pending, self._apart(pending, partial(self._covering, pending)))

    def closer(self, pending: PendingCall, target: Signature, present: CachedPlan) -> CachedPlan:
        """It is the `present` one again if the target cannot be planned."""
        entry = self._apart(pending, partial(self._closer, pending, target, present))
        return self._kept(pending, entry) if entry else present

    def largest(self) -> CachedPlan | None:
        own = (e for e in self.plans if e.call.kind[0] == self.models.identity)  # type: ignore[index]
        return max(own, key=lambda entry: entry.plan.baseline_peak_bytes or 0, default=None)

    def _apart(self, pending: PendingCall, plan: Callable[[], Result]) -> Result:
        root = self.models.root
        with collector_paused:
            with pending.loop.while_planning(), watching_for_others(root, self.models.passing):
                planned = failing_together(None if self.planning.has_begun else root, plan)
            gc.collect(0)  # Cycles in the trace hold the batch that it ran on.
        return planned

    def _covering(self, pending: PendingCall) -> CachedPlan:
        call, cache, fits, planning = pending.call, pending.cache, pending.fits, self.planning
        is_record = cache.is_record(call.signature)
        is_enlarged = (planning.has_begun and not self.is_compiled) and (
            not (planning.is_relative and is_record) or cache.plannings >= MANY_PLANNINGS
        )
        for target in cache.targets(call.signature, planning.budget_bytes) if is_enlarged else ():
            if entry := self._for_target(pending, target, is_record):
                return entry
            cache.failed.append(target.sizes)
        try:
            entry = self._entry(pending, True, None)
        except PlannerError as error:
            if (largest := self.largest()) is None or isinstance(error, StateLeak):
                raise
            self.failure = str(error)
            return largest.borrowed_for(call.signature)
        if not (fits(entry) or cache.fastest(call.signature, fits)):
            warn(_why_nothing_fits(entry.plan, call.around))
        return entry

    def _closer(
        self, pending: PendingCall, target: Signature, present: CachedPlan
    ) -> CachedPlan | None:
        """It traces once, which is all that the wasted time has paid for."""
        cache = pending.cache
        telling = target if self.is_compiled else cache.telling_target(target, present)
        if entry := self._for_target(pending, telling, False, present):
            return entry
        if telling == target:
            cache.failed.append(target.sizes)
        else:
            cache.needs_round_sizes = True
        return None

    def _for_target(
        self,
        pending: PendingCall,
        target: Signature,
        sets_the_budget: bool,
        covering: CachedPlan | None = None,
    ) -> CachedPlan | None:
        """With the call enlarged to the target. None if that fails, or does not fit."""
        call = pending.call
        try:
            with enlarged(pending.arguments, target.sizes) as (larger, beside):
                made_up = None if target == call.signature else beside
                own = pending._replace(call=call._replace(signature=target), arguments=larger)
                entry = self._entry(own, sets_the_budget, made_up, covering)
        except StateLeak:
            raise
        except (PlannerError, torch.OutOfMemoryError):  # Such as a length past the model's.
            return None
        return entry if pending.fits(entry) else None

    def _entry(
        self,
        pending: PendingCall,
        sets_the_budget: bool,
        beside_bytes: int | None,
        covering: CachedPlan | None = None,
    ) -> CachedPlan:
        """`beside_bytes` is None for a real call."""
        call, (args, kwargs), loop, options, *_ = pending
        signature, with_gradients = call.signature, frozenset(self.calls.with_gradients)
        if (with_gradients or signature.gradients) and not options.grad_accumulation:
            options = replace(options, grad_accumulation=True)
            signature = replace(signature, gradients=max(signature.gradients, len(with_gradients)))
        workload = replace(
            workload_of(self.models.root, args, options, kwargs),
            is_apart=True,
            waiting_batches=loop.waiting_batches,
            resident_gradients=with_gradients,
            is_made_up=beside_bytes is not None,
            beside_bytes=beside_bytes or 0,
            optimizers=(*self.models.optimizers, *self.monitor.optimizers),
            updating=tuple(self.monitor.optimizers),
            is_a_function=True,
            retains_graph=signature.retains_graph,
        )
        return self.planning.entry(
            signature, workload, options, call.around, sets_the_budget, bool(loop.models), covering
        )

    def _kept(self, pending: PendingCall, entry: CachedPlan) -> CachedPlan:
        offloaded = frozenset(offloaded_in(entry.plan))
        stale = list(self.plans) if offloaded != self.planning.offloaded else []
        self.planning.offloaded = offloaded
        self.is_compiled |= bool(entry.plan.layout.compiled_calls)
        if entry.space.trace.compilations:  # The new graphs may serve earlier shapes too.
            stale += [each for each in self.plans if each.plan.layout.compiled_calls]
        self.feedback.accept(entry)
        self.plans.add(pending.cache, entry)
        self.plans.discard(stale)
        self.count += 1
        if self.count > 2 * MOST_PLANS:
            self._warner.warn(
                "plannings",
                f"This function has been planned {self.count} times, which is slow, since its "
                "step keeps taking new forms. Pass it only the batch, with each field stacked.",
            )
        return entry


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
