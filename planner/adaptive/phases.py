"""What a trainer does outside its training steps, under the same budget."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

from torch import Tensor, nn

from passes.actions.states.host_storage import HostPool
from passes.actions.states.waiting import movable, on_the_host
from passes.devices import device_of
from passes.devices.base import Device
from passes.devices.extents import HostBudget
from passes.devices.host_memory import why_no_host_memory
from passes.introspect.modules import on_module_calls
from passes.introspect.tensors import find_tensors
from passes.introspect.user_code import Warner
from passes.ir.errors import BudgetError
from passes.ir.units import format_bytes, format_rounded_up
from passes.runtime.monitor.phase import PhaseMeter
from passes.runtime.monitor.resident import Tables, bytes_of, gradients_of
from passes.step.optimizers import checked_optimizers, instances
from passes.torch_compat.modes import Unobserved

from ..budget import Budget
from ..options import Options


class Phase(NamedTuple):
    name: str
    setting: str
    """The trainer's own, which would shrink it."""


class Held(NamedTuple):
    """What the trainer has on the device."""

    models: Iterable[nn.Module]
    optimizers: Any
    batches: Any = None


@dataclass
class _Need:
    """In bytes, the most that each has been."""

    resident: int = 0
    """Without optimizer state."""
    staying: int = 0
    """What of all that is resident cannot wait on the host."""
    state: int = 0
    taken: int = 0


class Phases:
    def __init__(self, budget: Budget, options: Options, shared: dict[Any, Any]) -> None:
        self._budget, self._options, self._shared = budget, options, shared
        self._needs: dict[Phase, _Need] = {}
        self.budget_bytes = int(budget.amount) if budget.kind == "bytes" else 0
        self.peak_bytes = self._state_bytes = 0
        self._others: int | None = None
        self._pool: HostPool | None = None
        self._is_running = self._may_wait = False
        self._warner = Warner()

    def covering(
        self, state_bytes: int, unplanned: int, least: Callable[[], int], room: int
    ) -> Budget:
        """The budget in the light of the phases before the first step, whose figures these are."""
        self._state_bytes, (kind, amount) = state_bytes, self._budget
        if not self._needs:
            return self._budget
        phase = max(self._needs, key=self._least)
        if kind == "min":
            nbytes = max(least(), self._least(phase))
        elif kind == "share":
            nbytes = math.floor(amount * max(unplanned, *map(self._unplanned, self._needs)))
        else:
            nbytes = int(amount) or room
        if self._least(phase) > nbytes:
            raise self._refusal(phase, nbytes, least())
        return Budget("bytes", Fraction(nbytes))

    def _unplanned(self, phase: Phase) -> int:
        need = self._needs[phase]
        return need.resident + max(need.state, self._state_bytes) + need.taken

    def _least(self, phase: Phase) -> int:
        need = self._needs[phase]
        return need.staying + need.taken if self._may_wait else self._unplanned(phase)

    def _refusal(self, phase: Phase, budget_bytes: int, least_of_a_step: int = 0) -> BudgetError:
        least = max(self._least(phase), least_of_a_step)
        return BudgetError(
            f"The trainer's {phase.name} does not fit in {format_bytes(budget_bytes)}. The least "
            f"budget that works is {format_rounded_up(least)} ({least} bytes), of which "
            f"{format_bytes(self._needs[phase].taken)} are the {phase.name}'s own. Raise the "
            f"budget, or lower {phase.setting}.",
            least,
        )

    @contextmanager
    def running(
        self, phase: Phase, held: Callable[[], Held], awaits_a_plan: bool
    ) -> Iterator[None]:
        """It begins with the first call of a module, so one that calls none costs nothing."""
        if self._is_running:
            yield
            return
        is_new = phase not in self._needs
        meters: list[tuple[PhaseMeter, int]] = []

        def begin(module: nn.Module, args: Any) -> None:
            if not meters:
                meters.append(self._begin(phase, held(), args, stack))
                stack.enter_context(meters[0][0].measuring(module, is_new))

        self._is_running = True
        try:
            with on_module_calls(begin, lambda *_: None), ExitStack() as stack:
                yield
        finally:
            self._is_running = False
        for meter, level in meters:
            need = self._needs[phase]
            if is_new:  # What it has left behind is there the next time.
                left = bytes_of(find_tensors(held().batches), meter.device)
                need.resident, need.staying = need.resident + left, need.staying + left
            need.taken, peak = max(need.taken, meter.taken_bytes), level + meter.taken_bytes
            self.peak_bytes = max(self.peak_bytes, peak)
            if self.budget_bytes and not awaits_a_plan:
                self._judge(phase, peak, is_new)
            if max(map(self._unplanned, self._needs)) <= self.budget_bytes:
                self._pool = None  # Nothing will have to wait.

    def _begin(
        self, phase: Phase, held: Held, args: Any, stack: ExitStack
    ) -> tuple[PhaseMeter, int]:
        """Send to the host what has to wait there. Also returns what then is on the device."""
        options, is_new = self._options, phase not in self._needs
        tables = Tables([module for model in held.models for module in model.modules()])
        optimizers = instances(checked_optimizers(held.optimizers))
        with Unobserved():
            weights, device = tables.parameters(), device_of(tables.parameters())
            state = list(find_tensors([optimizer.state for optimizer in optimizers]))
            meter = PhaseMeter(
                device, [*tables.tensors(optimizers), *find_tensors([held.batches, args])]
            )
            level = self._level(meter, device)
            has_a_host = not (device.kind.is_host and options.offload_dir is None)
            self._may_wait = options.offload and has_a_host and not why_no_host_memory()
            idle: list[Tensor] = state * self._may_wait
            if self._may_wait and options.offload_states:
                idle += [*gradients_of(weights), *weights]
            storages, own = movable(idle, device), bytes_of(state, device)
        need = self._needs.setdefault(phase, _Need())
        need.resident, need.state = max(need.resident, level - own), max(need.state, own)
        need.staying = max(need.staying, level - sum(each.nbytes() for each in storages))
        # What a phase takes is not known before its first time.
        excess = own if is_new else level + need.taken - self.budget_bytes
        if storages and excess > 0 and (host := self._shared.get(HostBudget)):
            self._pool = self._pool or HostPool(device, options.offload_dir, host)
            stack.enter_context(on_the_host(storages, excess, self._pool))
        return meter, self._level(meter, device)

    def _level(self, meter: PhaseMeter, device: Device) -> int:
        meter.storages.recount()
        if device.kind.is_host:
            return meter.storages.nbytes
        if self._others is None:
            own = meter.storages.nbytes + device.card()["workspace_bytes"]
            self._others = max(0, device.allocated().now - own)
        return device.allocated().now - self._others

    def _judge(self, phase: Phase, peak: int, is_new: bool) -> None:
        kind, amount = self._budget
        if kind == "min":
            self.budget_bytes = max(self.budget_bytes, peak)
        elif kind == "share":
            self.budget_bytes = max(self.budget_bytes, math.floor(amount * self._unplanned(phase)))
        if peak <= self.budget_bytes:
            return
        if self._may_wait and self._least(phase) <= self.budget_bytes and not is_new:
            return  # Next time, more waits on the host.
        need = self._needs[phase]
        need.staying = max(need.staying, peak - need.taken)  # The host may have been full.
        if is_new:
            raise self._refusal(phase, self.budget_bytes)
        self._warner.warn(  # To stop a run that is under way would lose more.
            phase.name,
            f"The trainer's {phase.name} has grown to {format_rounded_up(peak)}, which is over "
            f"its budget of {format_bytes(self.budget_bytes)}. Lower {phase.setting}.",
        )
