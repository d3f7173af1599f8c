"""Run one forward of a planned model, by whichever means its wrappers leave."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from ..compile import LEFT_TO_THE_COMPILER, CompiledPlan, call_with
from ..cross_entropy.deferred import Deferred, made_real
from ..devices import device_of
from ..devices.base import Device, Store
from ..devices.cuda import refuse_graph_capture
from ..devices.host_memory import why_no_host_memory
from ..introspect.modules import module_paths
from ..introspect.tensors import find_tensors
from ..introspect.user_code import Warner
from ..ir import PathLike
from ..ir.errors import PlannerError
from ..ir.plan import PlanData
from ..patches import Slot, replaced
from ..step.checkpointing import in_eager_code
from ..torch_compat.autograd import active_pack_hook, in_functorch_transform, next_sequence_number
from ..torch_compat.compiler import modes_off_while_compiling
from ..torch_compat.fsdp import fsdp_syncs
from ..torch_compat.modes import Unobserved
from ..torch_compat.tensors import map_tensors
from .coverage import CoverageWatch, covered
from .diagnostics import LeakWatch, explaining_out_of_memory
from .evaluation import losses_sliced
from .excess import ExcessWatch
from .from_graph import around_modules
from .offload import Scheduler
from .originals import watching_assignments
from .outputs import Outputs, Pool
from .policy import Policy
from .recorder import Recorder
from .regions import stock_region
from .states import States
from .tape import Tape
from .wrappers import Wrapping

Function = Callable[..., Any]
_FRAGMENTS = (
    "The budget leaves room for fragmentation only with expandable segments, and the allocator's "
    "settings rule those out. Add expandable_segments:True to PYTORCH_ALLOC_CONF, or plan again."
)


@dataclass
class Shared:
    """What the plans of one function have in common, so that switching between them is free."""

    tapes: weakref.WeakSet[Tape] = field(default_factory=weakref.WeakSet)
    stores: dict[tuple[Device, bool], Store] = field(default_factory=dict)
    pools: dict[tuple[Device, str], Pool] = field(default_factory=dict)
    states: States | None = None


class Runner:
    def __init__(
        self, plan: PlanData, offload_dir: PathLike | None, shared: Shared | None = None
    ) -> None:
        self.plan, self.offload_dir, self._shared = plan, offload_dir, shared or Shared()
        self.is_exact = plan.assumptions.exact
        self.store: Store | None = None
        self.states: States | None = None
        self._outputs: Outputs | None = None
        self._device: Device | None = None
        self._policy = None if (policy := Policy(plan)).keeps_all else policy
        self._is_idle = all(decision.action == "keep" for decision in plan.decisions)
        self._wrapping: Wrapping | None = None
        sizes_vary = any(decision.max_size_bytes for decision in plan.decisions)
        self.excess = ExcessWatch(plan, sizes_vary)
        self.coverage = CoverageWatch(plan)
        self._leaks = LeakWatch(plan)
        self._warner = Warner()
        self._running = self._is_prepared = self._has_run = False
        self._patches = ExitStack()
        self._unpatch = weakref.finalize(self, self._patches.close)
        self._unpatch.atexit = False

    def close(self) -> None:
        """Leave torch as it was found."""
        self._unpatch()
        self.coverage.close()
        if self.states:
            self.states.close()

    @cached_property
    def _compiled(self) -> CompiledPlan:
        return CompiledPlan(self.plan)

    @property
    def awaits_backward(self) -> bool:
        return self._leaks.awaits_backward

    def move_to(self, device: Device) -> None:
        """A model may be moved at any time after `apply`."""
        if device is self._device:
            return
        plan, folder, shared = self.plan, self.offload_dir, self._shared
        if any(d.action == "offload" for d in plan.activations):
            key = device, bool(plan.layout.window_bytes)
            if key not in shared.stores:
                shared.stores[key] = device.new_store(folder, key[1])
            self.store = shared.stores[key]
        moves = any(d.action == "offload" for d in (*plan.states, *plan.outputs))
        if moves and (refusal := why_no_host_memory()):
            raise PlannerError(f"This plan offloads states or outputs, but {refusal}.")
        self._outputs = Outputs(plan, device, folder, shared.pools)
        if plan.assumptions.offload_states:
            if not (shared.states and shared.states.serves(plan, device)):
                shared.states = States(plan, device, folder)
            self.states = shared.states
        self._device = device

    def with_states(self, model: nn.Module) -> AbstractContextManager[None]:
        """Around any forward, recorded or not."""
        if self._running or not self.plan.assumptions.offload_states:
            return nullcontext()
        with Unobserved():
            self.move_to(device_of(model.parameters()))
        assert self.states
        return self.states.forward(model)

    def _prepare(self, device: Device) -> None:
        self.move_to(device)
        assumed = self.plan.assumptions
        if not (self._has_run or self._is_idle):
            self._patches.enter_context(watching_assignments)
            if assumed.ddp and self.plan.layout.compiled_calls:
                self._patches.enter_context(modes_off_while_compiling)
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
        compiled: Function | None,
    ) -> Any:
        """If the whole model is being compiled, `compiled` runs a function under that compiler."""
        if not self._is_idle:
            refuse_graph_capture()
        self.coverage.on_forward()
        with self.with_states(model), covered():
            if self._running or self._is_bypassed():
                return forward(*args, **kwargs)
            output = self._run(model, forward, args, kwargs, compiled)
        if self._outputs:
            self._outputs.send(output, (args, kwargs))
        return output

    @contextmanager
    def evaluating(self, model: nn.Module) -> Iterator[None]:
        """Around a forward without gradients, of the model or of its parts."""
        if self.plan.assumptions.offload_states:
            refuse_graph_capture()
        with self.with_states(model), ExitStack() as stack:
            policy = self._policy
            if policy and policy.slicings and not (self._running or torch.is_grad_enabled()):
                paths = self._wrapping.paths if self._wrapping else module_paths(model)
                stack.enter_context(losses_sliced(policy, paths, model))
            yield

    def evaluate(
        self, model: nn.Module, forward: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        with self.evaluating(model):
            output = forward(*args, **kwargs)
        if any(isinstance(tensor, Deferred) for tensor in find_tensors(output)):
            output = map_tensors(made_real, output)
        if self._outputs and not self._running:
            self._outputs.send(output, (args, kwargs))
        return output

    def _run(
        self,
        model: nn.Module,
        forward: Function,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        compiled: Function | None,
    ) -> Any:
        wrapping, tape = self._wrapping_of(model), None
        with Unobserved():
            device = device_of(wrapping.witnesses() or find_tensors((args, kwargs)))
        self._prepare(device)
        if not (self._has_run or self.plan.assumptions.fsdp):  # It may have been cast since apply.
            with Unobserved():
                self.coverage.compare(model)
        self._has_run = True
        self._leaks.before_forward(model)
        first_node, self._running = next_sequence_number(), True
        call = partial(forward, *args, **kwargs)
        changes = [*wrapping.their_checkpoints, *_regions(wrapping, device, compiled)]
        try:
            with replaced(in_eager_code(changes) if self.is_exact else changes):
                if compiled:
                    with self._compiled.tagging("", wrapping.paths):
                        output = compiled(call_with, forward, args, kwargs)
                elif policy := self._policy:
                    tape = self._new_tape(policy, device)
                    output = self._record(model, call, policy, wrapping, tape)
                else:
                    output = call()
        finally:
            self._running = False
        is_compiled = bool(compiled or wrapping.compiled)
        if is_compiled:
            said = LEFT_TO_THE_COMPILER if self.is_exact else self._compiled.describe()
            self._warner.warn("compiled", said)
        self.excess.check(model, device, (args, kwargs), output, first_node, tape, is_compiled)
        self._leaks.after_forward(output)
        return output

    def _new_tape(self, policy: Policy, device: Device) -> Tape:
        window, order = policy.layout.window_bytes, policy.fetch_order
        scheduler = Scheduler(self.store, window, order) if self.store else None
        tape = Tape(device, scheduler, self._shared.tapes)
        if self.states and policy.layout.fetches_states:
            tape.before_reading = self.states.prefetcher.before_reading
        return tape

    def _record(
        self,
        model: nn.Module,
        call: Callable[[], Any],
        policy: Policy,
        wrapping: Wrapping,
        tape: Tape,
    ) -> Any:
        recorder = Recorder(policy, wrapping.paths, tape)

        def unrecorded(slot: Slot, /, *args: Any, **kwargs: Any) -> Any:
            with recorder.paused():
                return slot.function(*args, **kwargs)

        def carried(path: str, slot: Slot, /, *args: Any, **kwargs: Any) -> Any:
            with nullcontext() if self.is_exact else self._compiled.tagging(path, wrapping.paths):
                return unrecorded(slot, *args, **kwargs)

        changes: list[tuple[Slot, Function]] = []
        changes += [(slot, partial(unrecorded, slot)) for slot in wrapping.parallel_slots]
        changes += [(slot, partial(carried, path, slot)) for path, slot in wrapping.compiled]
        for _, slot in wrapping.regions:
            changes.append(
                (slot, partial(unrecorded, slot._replace(function=slot.holder[slot.key])))
            )
        if not (wrapping.compiled or policy.layout.compiled or policy.layout.compiled_calls):
            changes += around_modules(wrapping.roomy, policy, recorder)
        with replaced(changes), recorder.recording(model):
            return call()

    def _is_bypassed(self) -> bool:
        is_bypassed = in_functorch_transform() or bool(self._policy and active_pack_hook())
        if is_bypassed and (self._policy or self.plan.regions):
            self._warner.warn(
                "bypass",
                "The model runs inside torch.func, or inside saved-tensor hooks such as "
                "checkpoint or save_on_cpu. These exclude the plan's own hooks, so this forward "
                "is exact but saves no memory through the plan.",
            )
        return is_bypassed

    def _wrapping_of(self, model: nn.Module) -> Wrapping:
        if self._wrapping is None or not self._wrapping.is_current(model):
            self._wrapping = Wrapping(model, self.plan)
        sharded = self._wrapping.sharded_root()
        if sharded is not None and not (self.plan.assumptions.fsdp_no_sync or fsdp_syncs(sharded)):
            self._warner.warn(
                "sync",
                "FSDP's gradient sync is off, so whole gradients pile up, and the plan counted "
                "only their shards. Leave it on, or plan while it is off.",
            )
        return self._wrapping


def _regions(
    wrapping: Wrapping, device: Device, compiled: Function | None
) -> Iterator[tuple[Slot, Function]]:
    for region, slot in wrapping.regions:
        function = slot.holder.get(slot.key) or region.modules[0].forward
        yield (
            slot,
            partial(stock_region, function) if compiled else partial(region.run, function, device),
        )
