"""Watch each real step, to know what it took and whether it is the step that was planned.

A call costs a sum over the model's tensors, one walk over its autograd graph, and one hook. Only a
step that is larger somewhere than all that were measured before is followed node by node.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Adam, Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from cost_models.optimizer import optimizer_memory

from ...devices import device_at
from ...devices.base import Device
from ...introspect.tensors import all_storages, find_tensors, tensors_of_batch
from ...patches import Patch
from ...sandbox.stand_ins import has_stand_ins
from ...torch_compat.compiler import never_a_compiled_frame
from ...torch_compat.modes import Unobserved
from .checked import CheckedSteps
from .meter import LiveStorages, Meter
from .resident import Resident, Tables, bytes_of, gradients_of
from .step import Graph, Step, StepRecord

_WATCHING: weakref.WeakSet[Monitor] = weakref.WeakSet()
IS_A_TRIAL: ContextVar[bool] = ContextVar("is_a_trial", default=False)
"""Steps run on copies of the weights and the optimizer, so they say nothing of the user's loop."""


@contextmanager
def as_a_trial() -> Iterator[None]:
    token = IS_A_TRIAL.set(True)
    try:
        yield
    finally:
        IS_A_TRIAL.reset(token)


class Monitor:
    """One serves all plans of a model or a function."""

    def __init__(self) -> None:
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        """Those that have been seen to update any of its weights."""
        self.tables, self.meter = Tables([]), Meter(device_at("cpu"))
        self._outputs = LiveStorages(self.meter.device)
        self.graphs: weakref.WeakSet[Graph] = weakref.WeakSet()
        """Those that no backward has freed."""
        self._last: Step | None = None
        self._hooks = ExitStack()
        self.close = weakref.finalize(self, self._hooks.close)
        self.close.atexit = False

    @property
    def last_graphs_in_backward(self) -> int:
        return self._last.record.graphs_in_backward if self._last else 0

    def look(self, tables: Tables, device: Device, inputs: Any) -> Resident:
        """At a call, before it runs."""
        if device is not self.meter.device:
            self.meter, self._outputs = Meter(device), LiveStorages(device)
        self.tables, graphs = tables, self.graphs_alive()
        resident = tables.resident(self.optimizers, device)
        if self.meter.reads_the_allocator and not graphs:
            given = list(tensors_of_batch(inputs))
            own = resident.weights + resident.gradients + resident.buffers
            own += resident.optimizer_state + bytes_of(given, device)
            tensors = chain(tables.tensors(self.optimizers), given)
            self.meter.find_the_others(own, tensors, self._outputs)
        outputs, others = self._outputs.nbytes, self.meter.other_bytes
        return resident._replace(outputs=outputs, others=others, graphs=graphs)

    def begin(
        self,
        record: StepRecord,
        inputs: Any,
        checked: CheckedSteps,
        on_change: Callable[[StepRecord], None] | None,
    ) -> Step:
        if self not in _WATCHING and self.close.alive:
            self._hooks.enter_context(_watching_optimizers)
            _WATCHING.add(self)
        input_bytes = bytes_of(tensors_of_batch(inputs), self.meter.device)
        self._last = Step(self, record, input_bytes, checked, on_change)
        return self._last

    def note_output(self, output: Any, inputs: Any) -> None:
        """The loop may go on holding it."""
        with Unobserved():
            own = (t for t in tensors_of_batch(output) if not isinstance(t, nn.Parameter))
            made = set(all_storages(own)).difference(all_storages(tensors_of_batch(inputs)))
            self._outputs.note_storages(made)

    def note_resident(self) -> None:
        self.meter.note(self.tables.tensors(self.optimizers))
        self.meter.note_storages(self._outputs.storages())

    def graphs_alive(self) -> int:
        """Of how many calls."""
        return len({graph.step for graph in self.graphs})

    def unmeasured_bytes(self) -> int:
        """What the graphs hold that the meter has not been shown."""
        return sum(
            graph.held_bytes for graph in self.graphs if graph.is_whole and not graph.is_measured
        )

    def before_update(self, optimizer: Optimizer) -> None:
        if self._last:
            self._last.before_update()

    def after_update(self, optimizer: Optimizer) -> None:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        if optimizer not in self.optimizers:
            if set(map(id, self.tables.parameters())).isdisjoint(map(id, parameters)):
                return
            self.optimizers.add(optimizer)
        if step := self._last:
            gradients = gradients_of(parameters) if step.is_measured else []
            tensors = chain(parameters, gradients, find_tensors(optimizer.state))
            is_whole = not step.record.plan.assumptions.offload_states
            temporaries = _temporary_bytes(optimizer, gradients, self.meter.device) * is_whole
            step.after_update(tensors, temporaries)


def _temporary_bytes(optimizer: Optimizer, gradients: Iterable[Tensor], device: Device) -> int:
    """They are gone by now, and only Adam's are known."""
    has_own_path = any(optimizer.defaults.get(way) is not None for way in ("fused", "foreach"))
    if not isinstance(optimizer, Adam) or has_own_path:
        return 0
    sizes = [bytes_of([gradient], device) for gradient in gradients]
    return optimizer_memory("adam", sizes, device.kind).temporary_bytes


@never_a_compiled_frame
def _tell(
    event: Callable[[Monitor, Optimizer], None], optimizer: Optimizer, *arguments: Any
) -> None:
    if not (torch.compiler.is_compiling() or has_stand_ins() or IS_A_TRIAL.get()):
        with Unobserved():
            for monitor in (each for each in list(_WATCHING) if each.close.alive):
                event(monitor, optimizer)


@Patch
@contextmanager
def _watching_optimizers() -> Iterator[None]:
    """Global hooks, since an optimizer may be built later, or deep inside a trainer."""
    with (
        register_optimizer_step_pre_hook(partial(_tell, Monitor.before_update)),
        register_optimizer_step_post_hook(partial(_tell, Monitor.after_update)),
    ):
        yield
