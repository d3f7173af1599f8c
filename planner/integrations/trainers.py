"""What the trainers share. They plan the function that gives a batch's loss, as `within` does.

So whatever that function does is in the budget. Generation and evaluation are measured as they run.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

from passes.actions.states.waiting import loaded_to_the_host
from passes.devices import device_of
from passes.devices.host_memory import why_no_host_memory
from passes.introspect.tensors import find_tensors
from passes.ir.errors import BudgetError, StepFailed
from passes.sandbox import state_restored
from passes.sandbox.rng import PrivateRngMode, private_rng

from ..adaptive.budgeted import Budgeted
from ..adaptive.new_plans import Loop
from ..adaptive.phases import Held, Phase, Phases
from ..analysis import Analysis
from ..budget import Budget, parse_budget
from ..options import Options
from ..plan import Plan


class StepPlanner(Budgeted):
    """It plans in the first step, where autocast, wrappers and the optimizer are all in place."""

    def __init__(self, budget: float | str, options: Mapping[str, Any]) -> None:
        self._given, options = (budget, dict(options)), dict(options)
        self._sample_input = options.pop("sample_input", None)
        self.options = Options.of(options, for_a_trainer=True)
        super().__init__(budget, options)
        self._phases = phases = Phases(parse_budget(budget), self.options, self._shared)

        def first_budget(analysis: Analysis) -> Budget:
            search, room = analysis.search, analysis.room.auto_bytes
            state_bytes, unplanned = search.space.optimizer.state_bytes, search.baseline.peak
            with analysis.working():
                return phases.covering(state_bytes, unplanned, lambda: search.lowest.peak, room)

        self.planning.first_budget = first_budget

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._given

    @property
    def plan(self) -> Plan | None:
        """That of the largest batch so far."""
        if not (plans := self.plans) or plans[-1].budget_bytes == self.planning.budget_bytes:
            return plans[-1] if plans else None
        return plans[-1].model_copy(update={"budget_bytes": self.planning.budget_bytes})

    @property
    def peak_bytes(self) -> int:
        """The highest that the monitor has seen, in any step or phase."""
        return max(self._feedback.peak_bytes, self._phases.peak_bytes)

    def finish(self) -> None:
        """Training has ended."""

    def resuming(self) -> AbstractContextManager[None]:
        """While the trainer loads its optimizer's state."""
        may_leave = self.options.offload_states and not why_no_host_memory()
        return loaded_to_the_host() if may_leave else nullcontext()

    @contextmanager
    def phase(self, phase: Phase, held: Callable[[], Held], is_training: bool) -> Iterator[None]:
        phases, planning = self._phases, self.planning
        phases.budget_bytes = planning.budget_bytes
        with phases.running(phase, held, awaits_a_plan=is_training and not planning.has_begun):
            yield
        planning.budget_bytes = phases.budget_bytes

    def step(
        self,
        function: Callable[[Any], Any],
        batch: Any,
        loop: Loop,
        largest: Callable[[Any, bool], Any],
    ) -> Any:
        """`largest` makes a batch of the user's sample or, given None, looks for one in the data.

        That batch is planned first, so that training need not stop for it. A share, or the least,
        also refers to it, so then `largest` is told to look at every example.
        """
        if not self.planning.has_begun:
            is_given, is_relative = self._sample_input is not None, self.planning.is_relative
            # For a budget in bytes it only saves time, and that batch may never come.
            is_needed, sample = is_given or is_relative, None
            with (
                state_restored(function, private_rng(device_of(find_tensors(batch)))),
                PrivateRngMode(),  # It may draw.
                nullcontext() if is_needed else suppress(Exception),
            ):
                sample = largest(self._sample_input, is_relative)
            if sample is not None:
                excused = (StepFailed,) if is_needed else (StepFailed, BudgetError)
                with nullcontext() if is_given else suppress(*excused):
                    self.plan_ahead(function, ((sample,), {}), loop)
            del sample
        return self(function, ((batch,), {}), loop)
