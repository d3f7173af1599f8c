"""Run one forward of a planned model, by whichever means its wrappers leave."""

import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from ..collector import collector_paused, overlook, young_objects
from ..compiled.step import CompiledStep
from ..devices import device_of
from ..devices.base import Device
from ..devices.cuda import refuse_graph_capture
from ..introspect.modules import module_paths
from ..introspect.tensors import find_tensors
from ..introspect.user_code import Warner
from ..ir.actions import KEEP, Packer, Resources, SavedTensorAction
from ..ir.plan import PlanData
from ..ir.registry import Registry
from ..patches import Slot
from ..torch_compat.autograd import active_pack_hook, in_functorch_transform
from ..torch_compat.fsdp import fsdp_syncs
from ..torch_compat.modes import Unobserved
from .coverage import CoverageWatch, covered
from .forwards import RunningForwards, finish_open_forwards, leave_open
from .hooks import kept, unpack
from .monitor import IS_A_TRIAL, Monitor
from .monitor.checked import CheckedSteps
from .monitor.step import Step, StepRecord
from .monitor.warning import is_worth_watching, warn_if_over
from .originals import watching_assignments
from .out_of_memory import explaining_out_of_memory
from .policy import Policy
from .recorder import Recorder
from .tape import Tape
from .unrecorded import around_layers, around_modules
from .wrappers import Wrapping

Function = Callable[..., Any]
_FRAGMENTS = (
    "The budget leaves room for fragmentation only with expandable segments, and the allocator's "
    "settings rule those out. Add expandable_segments:True to PYTORCH_ALLOC_CONF, or plan again."
)


class Call(NamedTuple):
    model: nn.Module
    forward: Function
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    compiled: CompiledStep
    wrapping: Wrapping
    device: Device


class Runner:
    def __init__(self, plan: PlanData, registry: Registry, resources: Resources) -> None:
        self.plan, self.registry, self.resources = plan, registry, resources
        self.installed = [transform.install(plan, resources) for transform in registry.transforms]
        self._packers: dict[SavedTensorAction, Callable[[], Packer]] = {}
        self._device: Device | None = None
        self._policy = Policy(plan, registry, self.installed)
        self._is_idle = all(decision.action == KEEP.word for decision in plan.decisions)
        self._wrapping: Wrapping | None = None
        self._monitor: Monitor = resources.shared.get(Monitor) or Monitor()
        self._checked, self.coverage = CheckedSteps(), CoverageWatch(plan)
        self._warner = Warner()
        self._running = self._is_prepared = self.has_run = False
        self.graphs = set(plan.layout.compiled_graphs)
        self.other_graphs: set[str] = set()
        """Those of Inductor's that have run, and that the plan was not made for."""
        self._patches = ExitStack()
        self._unpatch = weakref.finalize(self, self._patches.close)
        self._unpatch.atexit = False

    def close(self) -> None:
        """Leave torch as it was found."""
        self._unpatch()
        finish_open_forwards()
        self._monitor.close()
        self.coverage.close()
        for each in self.installed:
            each.close()

    def is_compiled_as_planned(self, wrapping: Wrapping, is_the_root_compiled: bool) -> bool:
        compiled = wrapping.compiled | ({""} if is_the_root_compiled else set())
        return compiled == set(self.plan.layout.compiled) and not self.other_graphs

    def move_to(self, device: Device) -> None:
        """A model may be moved at any time after `apply`."""
        if device is self._device:
            return
        actions = self._policy.actions
        self._packers = {a: a.packers(self.plan, device, self.resources) for a in actions}
        for each in self.installed:
            each.move_to(device)
        self._device = device

    def attach(
        self, model: nn.Module, optimizers: Collection[Optimizer], earlier: "Runner | None" = None
    ) -> None:
        """`earlier` runs the plan that this one replaces."""
        theirs = {type(each): each for each in (earlier.installed if earlier else ())}
        for each in self.installed:
            each.attach(model, optimizers, theirs.get(type(each)))

    @contextmanager
    def _around_forward(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            for each in () if self._running else self.installed:
                stack.enter_context(each.around_forward(model))
            yield

    def _on_output(self, output: Any) -> Any:
        for each in () if self._running else self.installed:
            output = each.on_output(output)
        return output

    def _after_forward(self, output: Any, inputs: Any) -> Any:
        for each in () if self._running else self.installed:
            output = each.after_forward(output, inputs)
        return output

    def _prepare(self, device: Device) -> None:
        self.move_to(device)
        assumed = self.plan.assumptions
        if not (self.has_run or self._is_idle):
            self._patches.enter_context(watching_assignments)
        if not (self._is_prepared or device.kind.is_host):
            self._is_prepared = True
            self._patches.enter_context(explaining_out_of_memory(self.plan.budget_bytes))
            if assumed.expandable_segments and device.can_expand_segments():
                self._patches.enter_context(device.expanding_segments())
            elif assumed.expandable_segments:
                self._warner.warn("segments", _FRAGMENTS)
        if uncounted := [name for name in device.settings() if name not in assumed.settings]:
            self._warner.warn(
                "settings",
                f"The plan was made without {uncounted[0]}, which changes what kernels take, so "
                "the step may exceed the budget. Switch it on before planning.",
            )

    def run(
        self,
        model: nn.Module,
        forward: Function,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        record: StepRecord | None = None,
        wrapping: Wrapping | None = None,
    ) -> Any:
        """A caller that can adapt gives a `record` to fill. Otherwise a step that is over warns.

        One that has just asked for the model's `wrapping` gives that too.
        """
        if not self._is_idle:
            refuse_graph_capture()
        self.coverage.on_forward()
        with collector_paused, ExitStack() as lasting:
            young = young_objects()
            with self._around_forward(model), covered():
                if self._running or self._is_bypassed():
                    return forward(*args, **kwargs)
                wrapping, device = self._begin(model, wrapping, (args, kwargs))
                step = self._watch(wrapping, device, (args, kwargs), record)
                compiled = CompiledStep((kept, unpack))
                call = Call(model, forward, args, kwargs, compiled, wrapping, device)
                forwards = RunningForwards(wrapping.paths, step, (args, kwargs))
                with ExitStack() as stack:
                    output = self._run(call, forwards, step, stack)
                    if self.plan.layout.has_forward_in_backward:
                        lasting.enter_context(stack.pop_all())
            output = self._after_forward(output, (args, kwargs))
            if forwards.recorder:  # Backward frees what the tape is made of.
                overlook(young_objects() - young, forwards.recorder.tape)
            forwards.finish(output)
            if self.plan.layout.has_forward_in_backward:
                leave_open(lasting, output)
        if step and not record:
            self._monitor.note_output(output, (args, kwargs))
        return output

    @contextmanager
    def evaluating(self, model: nn.Module) -> Iterator[None]:
        """Around a forward without gradients, of the model or of its parts."""

        def paths() -> Mapping[int, str]:
            return self._wrapping.paths if self._wrapping else module_paths(model)

        with self._around_forward(model), ExitStack() as stack:
            if not self._running:
                stack.enter_context(CompiledStep(None).following())
            for each in () if self._running or torch.is_grad_enabled() else self.installed:
                stack.enter_context(each.around_evaluation(model, paths))
            yield

    def evaluate(
        self, model: nn.Module, forward: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        with self.evaluating(model):
            output = self._on_output(forward(*args, **kwargs))
        return self._after_forward(output, (args, kwargs))

    def _begin(
        self, model: nn.Module, wrapping: Wrapping | None, inputs: Any
    ) -> tuple[Wrapping, Device]:
        if finish_open_forwards() or wrapping is None:
            wrapping = self.wrapping_of(model)
        with Unobserved():
            device = device_of(wrapping.sample_parameters() or find_tensors(inputs))
        self._prepare(device)
        if not (self.has_run or self.plan.assumptions.fsdp):  # It may have moved since apply.
            with Unobserved():
                self.coverage.compare(model)
        self.has_run = True
        return wrapping, device

    def _watch(
        self, wrapping: Wrapping, device: Device, inputs: Any, record: StepRecord | None
    ) -> Step | None:
        if IS_A_TRIAL.get() or not is_worth_watching(self._warner, self._monitor.graphs_alive()):
            return None
        with Unobserved():
            on_change = None if record else partial(warn_if_over, self._warner)
            record = record or StepRecord(
                self.plan,
                self._monitor.look(wrapping.tables, device, inputs),
                self.plan.budget_bytes,
            )
            return self._monitor.begin(record, inputs, self._checked, on_change)

    def _run(
        self, call: Call, forwards: RunningForwards, step: Step | None, stack: ExitStack
    ) -> Any:
        """What it enters into `stack` is still needed if backward runs another forward."""
        wrapping, layout = call.wrapping, self.plan.layout
        stack.enter_context(call.compiled.following())
        stack.enter_context(call.compiled.replaced(wrapping.compiled_in_place))
        changes = list(wrapping.their_checkpoints)
        for _, slot, build in wrapping.wrappers:
            ours = build(call.device)
            if layout.calls_backward or layout.has_forward_in_backward:
                ours = partial(
                    forwards.only_inside, ours, slot.holder.get(slot.key) or slot.function
                )
            changes.append((slot, ours))
        stack.enter_context(call.compiled.replaced(changes))
        if layout.calls_backward or layout.has_forward_in_backward:
            stack.enter_context(forwards.following_modules())
        self._running = True
        try:
            with forwards.following_backward() if layout.calls_backward else nullcontext():
                output = self._forward(call, forwards, step, stack)
        finally:
            self._running = False
        ran = call.compiled.graphs.keys() or (
            {""} if call.compiled.calls and not layout.compiled_calls else ()
        )
        self.other_graphs |= set(ran) - self.graphs
        return output

    def _forward(
        self, call: Call, forwards: RunningForwards, step: Step | None, stack: ExitStack
    ) -> Any:
        if not self._policy.keeps_all:
            forwards.recorder = self._record(call, stack)

        def fall_back() -> None:
            forwards.recorder = forwards.recorder or self._record(call, stack)
            forwards.recorder.drop_all()

        is_eager = not self.plan.layout.compiled_calls
        with step.guarding(call.wrapping.paths, fall_back) if step and is_eager else nullcontext():
            output = call.forward(*call.args, **call.kwargs)
        for each in self.installed:
            output = each.on_output(output)
        if forwards.recorder:
            forwards.recorder.rest()
        return output

    def _record(self, call: Call, stack: ExitStack) -> Recorder:
        policy, wrapping = self._policy, call.wrapping
        packers = {action: new_packer() for action, new_packer in self._packers.items()}
        earlier = self.resources.shared.setdefault(Tape, weakref.WeakSet())
        tape = Tape(call.device, packers, earlier)
        tape.before_reading = [e.before_reading for e in self.installed if e.before_reading]
        recorder = Recorder(policy, wrapping.paths, tape, self.installed)

        def unrecorded(slot: Slot, /, *args: Any, **kwargs: Any) -> Any:
            with recorder.paused():
                return slot.function(*args, **kwargs)

        changes: list[tuple[Slot, Function]] = []
        changes += [(slot, partial(unrecorded, slot)) for slot in wrapping.parallel_slots]
        for _, slot, _ in wrapping.wrappers:
            changes.append(
                (slot, partial(unrecorded, slot._replace(function=slot.holder[slot.key])))
            )
        if not policy.layout.compiled_calls:
            changes += around_modules(wrapping.drop_on_return, policy, recorder)
            changes += around_layers(wrapping.noted_layers, recorder)
        stack.enter_context(call.compiled.replaced(changes))
        stack.enter_context(recorder.recording(call.model))
        return recorder

    def _is_bypassed(self) -> bool:
        has_hooks = not self._policy.keeps_all
        is_bypassed = in_functorch_transform() or bool(has_hooks and active_pack_hook())
        if is_bypassed and (has_hooks or any(each.wrapped for each in self.installed)):
            self._warner.warn(
                "bypass",
                "The model runs inside torch.func, or inside saved-tensor hooks such as "
                "checkpoint or save_on_cpu. These exclude the plan's own hooks, so this forward "
                "is exact but saves no memory through the plan.",
            )
        return is_bypassed

    def wrapping_of(self, model: nn.Module) -> Wrapping:
        if self._wrapping is None or not self._wrapping.is_current(model):
            self._wrapping = Wrapping(model, self.plan, self.installed)
        sharded = self._wrapping.sharded_root()
        if sharded is not None and not (self.plan.assumptions.fsdp_no_sync or fsdp_syncs(sharded)):
            self._warner.warn(
                "sync",
                "FSDP's gradient sync is off, so whole gradients pile up, and the plan counted "
                "only their shards. Leave it on, or plan while it is off.",
            )
        return self._wrapping
