"""A call in its loop: what is resident now, and what the steps before it have shown."""

import weakref
from dataclasses import replace
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from passes.devices import device_of
from passes.runtime.monitor import Monitor
from passes.runtime.monitor.resident import Resident, Tables
from passes.step.optimizers import checked_optimizers, instances, is_described
from passes.torch_compat.modules import is_sharded

from ..options import Options
from .feedback import Feedback
from .function_module import Models, state_of
from .planning import Planning
from .plans import Plans
from .signature import Arguments, Signature
from .surroundings import GUESSED_GRAPHS, Surroundings


class Call(NamedTuple):
    signature: Signature
    resident: Resident
    around: Surroundings


class Calls:
    def __init__(
        self, monitor: Monitor, feedback: Feedback, plans: Plans, planning: Planning
    ) -> None:
        self._monitor, self._feedback = monitor, feedback
        self._plans, self._planning = plans, planning
        self.with_gradients: set[int] = set()
        """The ids of the weights that have had a gradient at a call."""
        self._known: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def describe(
        self, signature: Signature, models: Models, arguments: Arguments, options: Options
    ) -> Call:
        """It also discards the plans that the loop has outgrown."""
        state, modules, parameters = state_of(models.root)
        # Planning does this. If only some ranks planned, the others would skip a gather.
        for module in filter(is_sharded, modules) if torch.distributed.is_initialized() else ():
            module.reshard()  # type: ignore[operator]
        self._meet_the_optimizers(options)
        device = device_of(parameters[:1] + parameters[-1:])
        resident = self._monitor.look(Tables(modules), device, arguments)
        around, habits = self._review(resident, options), self._feedback.habits
        trained = (p for p in parameters if p.requires_grad and p.is_leaf)
        accumulating = [id(p) for p in trained if p.grad is not None] if resident.gradients else []
        self.with_gradients.update(accumulating)
        gradients = len(self.with_gradients) if accumulating else 0
        if habits.repeats_backward:
            gradients = max(1, len(self.with_gradients))
        signature = replace(
            signature,
            kind=(models.identity, state, signature.kind),
            gradients=0 if options.grad_accumulation else gradients,
            retains_graph=habits.retains_graph,
        )
        return Call(signature, resident, around)

    def _meet_the_optimizers(self, options: Options) -> None:
        """One that the options do not describe makes all plans stale."""
        given = checked_optimizers(options.optimizer)
        self._monitor.optimizers.update(instances(given))
        if len(self._known) != len(self._monitor.optimizers):
            new = [each for each in self._monitor.optimizers if each not in self._known]
            self._known.update(new)
            counted = {each for entry in self._plans for each in entry.space.trace.updates}
            if not all(each in counted or is_described(each, given) for each in new):
                self._plans.discard(self._plans)

    def _review(self, resident: Resident, options: Options) -> Surroundings:
        feedback, earlier = self._feedback, self._feedback.habits
        runs = feedback.finished(resident.graphs)
        others = feedback.habits.other_graphs
        if others > earlier.other_graphs:  # Until then their number was a guess.
            self._plans.discard(e for e in self._plans if e.around.graphs_in_backward > others)
        # A call that finds more graphs than are known leaves room for as many again.
        waiting = feedback.waiting_calls(resident.graphs)
        if waiting > others:
            others = max(GUESSED_GRAPHS, (1 << waiting.bit_length()) - 1)
        is_counted = checked_optimizers(options.optimizer) != ["none"]
        around = Surroundings(
            buffer_bytes=resident.buffers,
            state_bytes=resident.optimizer_state * is_counted,
            output_bytes=resident.outputs,
            other_bytes=resident.idle_gradients
            + self._planning.taken_from_the_budget(resident.others),
            graphs_in_forward=resident.graphs,
            graphs_in_backward=others,
            backward_bytes=max((e.needs.backward for e in self._plans if others), default=0),
        )
        for run in runs:
            if run.entry in (entries := list(self._plans)):
                budget_bytes = self._planning.budget_bytes
                self._plans.discard(feedback.stale_after(run, entries, around, budget_bytes))
        return around
