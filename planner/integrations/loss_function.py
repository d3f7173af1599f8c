"""Plan the function that a trainer calls for a batch's loss, and leave the model itself alone.

So whatever that function does is in the budget, and evaluation, generation and saving see no plan.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from torch import nn

from passes.rewrite import evaluating
from passes.torch.devices import device_of
from passes.torch.distributed import process_groups
from passes.torch.draws import OpsAside
from passes.torch.sandbox import state_restored
from passes.torch.tensors import count_elements, find_tensors

from ..analysis import Analysis
from ..assumptions import workload_of
from ..budget import parse_budget
from ..options import Options
from ..plan import Plan
from ..ranks import planned_together


class LossFunction(nn.Module):
    def __init__(self, model: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.function = model, function

    def forward(self, batch: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.function(batch, *args, **kwargs)


class StepPlanner:
    """It plans in the first step, where autocast, wrappers and the optimizer are all in place."""

    def __init__(self, budget: int | str, options: dict[str, Any]) -> None:
        self.plan: Plan | None = None
        self._budget, self._given = parse_budget(budget), dict(options)
        self.sample_input = self._given.pop("sample_input", None)
        Options.of(self._given, for_a_trainer=True)  # A mistake shows now, not in the first step.
        self._step: LossFunction | None = None
        self._elements, self._is_alone = 0, True

    def plan_for(
        self, model: nn.Module, sample: Callable[[], Any], waiting_batches: int, **known: Any
    ) -> Plan:
        """`known` has the options that the trainer knows. The user's own win."""

        def plan() -> Plan:
            options = Options(**known | self._given)
            workload = workload_of(model, sample(), options)
            workload = replace(workload, traces_eagerly=True, waiting_batches=waiting_batches)
            return Analysis(workload, options).plan_alone(self._budget)

        return planned_together(model, plan)

    def evaluating(self) -> AbstractContextManager[None]:
        """Evaluation gets the sliced loss, and offloaded weights are fetched ahead for it."""
        return evaluating(self._step) if self._step else nullcontext()

    def planned(
        self,
        step: LossFunction,
        call: tuple[Any, Any, Any],
        largest: Callable[[Any], Any],
        **loop: Any,
    ) -> LossFunction:
        """The function to run in the place of this one.

        `largest` makes a batch of the user's sample or, given None, looks for one in the data.
        """
        batch, args, kwargs = call
        known = self._step is not None and self._step.model is step.model
        # Ranks cannot plan again on their own, so there a larger batch only warns.
        if self._step and known and not (self._is_alone and count_elements(batch) > self._elements):
            self._step.function = step.function
            return self._step

        def sample() -> tuple[Any, ...]:
            with state_restored(step, device_of(find_tensors(batch))), OpsAside():  # It may draw.
                found = None if known else largest(self.sample_input)
            chosen = batch if found is None else max(found, batch, key=count_elements)
            self._elements = count_elements(chosen)
            return chosen, args, kwargs

        self._step = None
        self.plan = self.plan_for(step, sample, **loop)
        self._step, self._is_alone = self.plan.apply(step), not process_groups(step)
        return step
