"""Run each call of a function under a plan that fits it."""

import gc
import inspect
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import UntypedStorage, nn

from passes.actions.states.nodes import offloaded_in
from passes.compile import LEFT_TO_THE_COMPILER
from passes.devices import device_of
from passes.devices.cuda import refuse_graph_capture
from passes.introspect.modules import compiled_modules, refuse_lazy_modules
from passes.introspect.tensors import is_offloaded, storages_of, tensors_of_batch
from passes.introspect.user_code import Warner, warn
from passes.ir import PathLike
from passes.ir.actions import Resources
from passes.ir.errors import PlannerError, StateLeak, StepFailed
from passes.ir.units import format_bytes, format_rounded_up
from passes.rewrite import new_runner
from passes.runtime.coverage import IS_COVERED
from passes.runtime.runner import Runner
from passes.step.optimizers import checked_optimizers, instances
from passes.torch_compat.autograd import in_backward
from passes.torch_compat.compiler import (
    at_compile_time,
    is_exporting,
    is_under_the_compiler,
    outside_the_graph,
)
from passes.torch_compat.modes import Unobserved
from passes.torch_compat.modules import is_sharded

from ..analysis import write_report
from ..assumptions import workload_of
from ..budget import parse_budget
from ..options import Options
from ..plan import Plan, still_alive
from ..ranks import failing_together
from .function_module import Reach, Unlisted, state_of, watching_for_others
from .plan_cache import MANY_PLANNINGS, CachedPlan, PlanCache
from .planning import Planning
from .signature import Arguments, Signature, describe, enlarged

_MOST_PLANS = 48
_WHY_THE_GRAPH_BREAKS = "`within` picks its plan outside the graph. Compile without fullgraph=True."
_WAY_OUT = "Its path or sizes depend on more than its arguments' shapes. Lower the budget."


@dataclass(frozen=True)
class Loop:
    """What a trainer knows of the loop around the function."""

    models: Mapping[str, nn.Module] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    waiting_batches: int = 0
    while_planning: Callable[[], AbstractContextManager[Any]] = nullcontext


class Budgeted:
    def __init__(self, budget: float | str, options: Mapping[str, Any]) -> None:
        self.planning, self._options = Planning(parse_budget(budget)), options
        checked_optimizers(Options.of(options).optimizer)  # A mistake shows before the first step.
        self._is_exact = Options.of(options).exact
        self.last: Plan | None = None
        self._caches: dict[Hashable, PlanCache] = {}
        self._used: dict[CachedPlan, Hashable] = {}
        """The kind of each, with the one that has been idle for longest first."""
        self._reach: Reach | None = None
        self._reached_through: object = None
        self._unlisted: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._passing: set[type] = set()
        """Classes of models that the function itself builds."""
        self._with_gradients: set[int] = set()
        self._outputs: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._shared: dict[Any, Any] = {}
        self._warner = Warner()
        self._runner: Runner | None = None
        self._plannings = 0
        self._unplanned: str | None = None
        """Why this call could not be planned."""

    @property
    def plans(self) -> list[Plan]:
        """From the smallest step to the largest."""
        distinct = {id(entry.plan): entry.plan for entry in self._used}
        return sorted(distinct.values(), key=lambda plan: plan.baseline_peak_bytes or 0)

    def report(self, path: PathLike, plan: Plan | None = None) -> None:
        """Write one offline page that explains one of `plans`, by default the last one used."""
        entry = next((each for each in self._used if each.plan is (plan or self.last)), None)
        if entry is None:
            raise PlannerError("There is no such plan. Train a step, and pass one of `plans`.")
        own, time_limit = entry.own_space or entry.space, Options.of(self._options).time_limit
        write_report(path, entry.plan, own, entry.space, time_limit)

    def __call__(self, function: Callable[..., Any], arguments: Arguments, loop: Loop) -> Any:
        if is_exporting() or torch.jit.is_tracing():
            return function(*arguments[0], **arguments[1])
        if not is_under_the_compiler():
            return self._call(None, function, arguments, loop)
        if not self._is_exact:
            return outside_the_graph(self._call, _WHY_THE_GRAPH_BREAKS, function, arguments, loop)
        self._on_compiled()
        return function(*arguments[0], **arguments[1])

    @at_compile_time
    def _on_compiled(self) -> None:
        self._warner.warn("compiled", LEFT_TO_THE_COMPILER)

    def _call(
        self, compiled: Any, function: Callable[..., Any], arguments: Arguments, loop: Loop
    ) -> Any:
        if IS_COVERED.get() or in_backward():
            return function(*arguments[0], **arguments[1])
        if torch.is_grad_enabled():
            output = self._train(compiled, function, arguments, loop)
        elif (runner := self._for_evaluation()) and self._reach and not compiled:
            output = runner.evaluate(self._reach.root, function, *arguments)
        else:
            output = function(*arguments[0], **arguments[1])
        with Unobserved():
            made = _storages(tensors_of_batch(output)) - _storages(tensors_of_batch(arguments))
        self._outputs.update(made)
        return output

    def _train(
        self, compiled: Any, function: Callable[..., Any], arguments: Arguments, loop: Loop
    ) -> Any:
        refuse_graph_capture()
        failure, self._unplanned = None, None
        try:
            entry = self.entry_for(function, arguments, loop)
        except StepFailed as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            failure = error
        if failure:  # The function's own exception comes from a real call, after its effects.
            function(*arguments[0], **arguments[1])
            raise failure
        assert self._reach
        earlier, self._runner, self.last = self._runner, self._runner_of(entry), entry.plan
        self._check_the_last_graph(earlier, entry.plan)
        try:
            output = self._runner.run(self._reach.root, function, *arguments, compiled)
        except BaseException:
            if self._unplanned and not entry.fits:  # The batch is at fault, not its shape.
                self._discard(entry)
            raise
        if self._unplanned:
            warn(f"This call could not be planned, so it may exceed the budget. {self._unplanned}")
        return output

    def evaluating(self) -> AbstractContextManager[None]:
        """Evaluation gets the sliced loss, and offloaded weights are fetched ahead for it."""
        runner = self._for_evaluation()
        return runner.evaluating(self._reach.root) if runner and self._reach else nullcontext()

    def _for_evaluation(self) -> Runner | None:
        return self._runner_of(entry) if (entry := self._largest()) else None

    def _largest(self) -> CachedPlan | None:
        identity = self._reach and self._reach.identity
        own = (entry for entry, kind in self._used.items() if kind[0] == identity)  # type: ignore[index]
        return max(own, key=lambda entry: entry.plan.baseline_peak_bytes or 0, default=None)

    def _runner_of(self, entry: CachedPlan) -> Runner:
        if entry.runner is None:
            runner = new_runner(entry.plan, Resources(entry.plan.offload_dir, self._shared))
            runner.monitor.way_out = _WAY_OUT if entry.fits else None
            if self._reach and entry.plan.assumptions.offload_states:
                runner.move_to(device_of(self._reach.root.parameters()))
                runner.attach(self._reach.root, still_alive(entry.plan.optimizers))
            entry.runner = runner
        return entry.runner

    def _check_the_last_graph(self, earlier: Runner | None, plan: Plan) -> None:
        held = earlier.plan.layout.held_bytes if earlier and earlier.awaits_backward else 0
        if held > plan.budget_bytes - (plan.predicted_peak_bytes or 0) >= 0:
            self._warner.warn(
                "graph",
                "The last call's backward has not run, and the budget covers one call at a time. "
                "Make all forwards of a step in one function, and evaluate under torch.no_grad().",
            )

    # Which plan

    def entry_for(
        self, function: Callable[..., Any], arguments: Arguments, loop: Loop
    ) -> CachedPlan:
        """It plans if it must."""
        while True:
            try:
                return self._entry_for(function, arguments, loop)
            except Unlisted as found:
                reference, kind = found.args
            gc.collect()
            if (model := reference()) is None or model in self._unlisted:
                self._passing.add(kind)
            else:
                self._unlisted.add(model)
            self._reach = None

    def _entry_for(
        self, function: Callable[..., Any], arguments: Arguments, loop: Loop
    ) -> CachedPlan:
        with Unobserved():
            call, held = self._describe(function, arguments, loop)
        cache = self._caches.get(call.kind) or PlanCache(call)
        entry = cache.fastest(call, held)
        if entry is None or cache.deserves_a_closer_plan(call, held):
            assert self._reach
            root = self._reach.root
            with loop.while_planning(), watching_for_others(root, self._passing):
                planned = failing_together(
                    None if self.planning.has_begun else root,
                    lambda: self._plan(cache, call, held, arguments, loop),
                )
            gc.collect()  # Cycles in the trace hold the batch that it ran on.
            self._keep(cache, planned)
            entry = cache.fastest(call, held) or planned
        cache.note(call)
        self._used[entry] = self._used.pop(entry)
        return entry

    def _describe(
        self, function: Callable[..., Any], arguments: Arguments, loop: Loop
    ) -> tuple[Signature, int]:
        """Also returns what the loop still holds of earlier outputs."""
        call, passed = describe(arguments)
        through = id(getattr(function, "__self__", None)), passed, [*map(id, loop.models.values())]
        if not (self._reach and through == self._reached_through and self._reach.is_current()):
            optimizers = instances(checked_optimizers(self._options_in(loop).optimizer))
            others = [*self._unlisted, *optimizers, self._options_in(loop).loss_fn]
            reach = Reach(function, _by_name(function, arguments), loop.models, others)
            refuse_lazy_modules(reach.root)
            self._reach, self._reached_through = reach, through
            for entry in self._used:
                entry.runner = None
        state, modules, parameters = state_of(self._reach.root.calling(function))
        # Planning does this. If only some ranks planned, the others would skip a gather.
        for module in filter(is_sharded, modules) if torch.distributed.is_initialized() else ():
            module.reshard()  # type: ignore[operator]
        accumulating = [id(p) for p in parameters if p.is_leaf and p.grad is not None]
        self._with_gradients.update(accumulating)
        always = self._options_in(loop).grad_accumulation
        gradients = len(self._with_gradients) if accumulating and not always else 0
        held = [storage for storage in self._outputs if not is_offloaded(storage)]
        device = device_of(parameters[:1] + parameters[-1:])
        kind = self._reach.identity, state, call.kind
        call = replace(call, kind=kind, levels=(*call.levels, gradients))
        return call, sum(storage.nbytes() for storage in held if device.holds(storage))

    def _options_in(self, loop: Loop) -> Options:
        return Options(**{**loop.options, **self._options})

    def _plan(
        self, cache: PlanCache, call: Signature, held: int, arguments: Arguments, loop: Loop
    ) -> CachedPlan:
        is_record, planning = cache.is_record(call), self.planning
        sets_the_budget = planning.is_relative and is_record
        is_enlarged = planning.has_begun and (
            not sets_the_budget or cache.plannings >= MANY_PLANNINGS
        )
        for target in cache.targets(call, held) if is_enlarged else ():
            try:
                with enlarged(arguments, target.sizes) as (larger, beside):
                    entry = self._plan_one(target, held, larger, loop, is_record, beside)
                if entry.fits:
                    return entry
            except StateLeak:
                raise
            except (PlannerError, torch.OutOfMemoryError):  # Such as a length past the model's.
                pass
            cache.failed.append(target.sizes)
        try:
            entry = self._plan_one(call, held, arguments, loop, True, None)
        except PlannerError as error:
            if (largest := self._largest()) is None or isinstance(error, StateLeak):
                raise
            self._unplanned = str(error)
            return replace(largest, call=call, fits=False, output_room=0, runner=None)
        if not entry.fits and not cache.fastest(call, held):
            warn(
                f"No plan fits this batch ({', '.join(entry.plan.assumptions.inputs[:3])}) in "
                f"{format_bytes(entry.plan.budget_bytes)}. It runs with the least peak, "
                f"{format_rounded_up(entry.plan.predicted_peak_bytes or 0)}, and so do larger "
                "ones. Shorten such batches, or raise the budget."
            )
        return entry

    def _plan_one(
        self,
        call: Signature,
        held: int,
        arguments: Arguments,
        loop: Loop,
        sets_the_budget: bool,
        beside_bytes: int | None,
    ) -> CachedPlan:
        """`beside_bytes` is None for a real call."""
        assert self._reach
        options = self._options_in(loop)
        if self._with_gradients and not options.grad_accumulation:
            options = replace(options, grad_accumulation=True)
            call = replace(call, levels=(*call.levels[:-1], len(self._with_gradients)))
        compiled = [path for path, _, _ in compiled_modules(self._reach.root)]
        workload = replace(
            workload_of(self._reach.root, arguments[0], options, arguments[1]),
            # A model that is compiled as a whole has no parts to checkpoint.
            uncompiled=frozenset(path for path in compiled if not (options.exact and "." in path)),
            is_apart=True,
            waiting_batches=loop.waiting_batches,
            resident_gradients=frozenset(self._with_gradients),
            is_made_up=beside_bytes is not None,
            beside_bytes=beside_bytes or 0,
        )
        return self.planning.entry(call, workload, options, held, sets_the_budget)

    def _keep(self, cache: PlanCache, entry: CachedPlan) -> None:
        offloaded = frozenset(offloaded_in(entry.plan))
        stale = list(self._used) if offloaded != self.planning.offloaded else []
        self.planning.offloaded = offloaded
        cache.add(entry)
        self._caches[entry.call.kind], self._used[entry] = cache, entry.call.kind
        for old in stale or list(self._used)[:-_MOST_PLANS]:
            self._discard(old)
        self._plannings += 1
        if self._plannings > 2 * _MOST_PLANS:
            self._warner.warn(
                "plannings",
                f"This function has been planned {self._plannings} times, which is slow, since its "
                "arguments keep taking new forms. Pass it only the batch, with each field stacked.",
            )

    def _discard(self, entry: CachedPlan) -> None:
        owner = self._caches[kind := self._used.pop(entry)]
        owner.entries.remove(entry)
        if not owner.entries:
            del self._caches[kind]


def _storages(tensors: Iterable[torch.Tensor]) -> set[UntypedStorage]:
    return {s for t in tensors if not isinstance(t, nn.Parameter) for s in storages_of(t)}


def _by_name(function: Callable[..., Any], arguments: Arguments) -> Mapping[str, Any]:
    """A call that does not suit the signature raises Python's own error."""
    return (
        inspect.signature(function, follow_wrapped=False)
        .bind(*arguments[0], **arguments[1])
        .arguments
    )
