"""What the trainers share. They plan the function that gives a batch's loss, as `within` does.

So whatever that function does is in the budget, and generation and saving see no plan.
"""

from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from typing import Any

from passes.devices import device_of
from passes.introspect.tensors import find_tensors
from passes.ir.errors import StepFailed
from passes.sandbox import state_restored
from passes.sandbox.rng import PrivateRngMode, private_rng

from ..adaptive.budgeted import Budgeted, Loop
from ..options import Options
from ..plan import Plan


class StepPlanner(Budgeted):
    """It plans in the first step, where autocast, wrappers and the optimizer are all in place."""

    def __init__(self, budget: float | str, options: Mapping[str, Any]) -> None:
        self._given, options = (budget, dict(options)), dict(options)
        self._sample_input = options.pop("sample_input", None)
        Options.of(options, for_a_trainer=True)
        super().__init__(budget, options)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._given

    @property
    def plan(self) -> Plan | None:
        """That of the largest batch so far."""
        return plans[-1] if (plans := self.plans) else None

    def step(
        self, function: Callable[[Any], Any], batch: Any, loop: Loop, largest: Callable[[Any], Any]
    ) -> Any:
        """`largest` makes a batch of the user's sample or, given None, looks for one in the data.

        Only a share, or the least, needs that: it says what the budget is a share of.
        """
        wants_one = self._sample_input is not None or self.planning.is_relative
        if wants_one and not self.planning.has_begun:
            with (
                state_restored(function, private_rng(device_of(find_tensors(batch)))),
                PrivateRngMode(),
            ):  # It may draw.
                sample = largest(self._sample_input)
            if sample is not None:
                with suppress(StepFailed) if self._sample_input is None else nullcontext():
                    self.plan_ahead(function, ((sample,), {}), loop)
            del sample
        return self(function, ((batch,), {}), loop)
