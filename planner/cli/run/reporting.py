"""Say what `run` has planned, and what came of it."""

import sys
from typing import Any

import torch

from passes.devices import device_at
from passes.ir.units import format_bytes

from ...integrations.trainers import StepPlanner


class ReportingPlanner(StepPlanner):
    _has_shown_the_plan = False

    def step(self, *args: Any, **kwargs: Any) -> Any:
        loss = super().step(*args, **kwargs)
        if not self._has_shown_the_plan and self.plan:
            self._has_shown_the_plan = True
            _say(f"the plan for this trainer is\n{self.plan}")
        return loss

    def finish(self) -> None:
        if not (plan := self.plan):
            _say(
                "no step of this trainer was planned, since none called its function for the loss."
            )
            return
        if (device := device_at(plan.assumptions.device)).kind.is_host:
            # The monitor cannot see the buffers of DDP and FSDP there.
            peak = self.peak_bytes + (plan.peak_breakdown or {}).get("communication", 0)
        else:  # A step that stays under an earlier peak of the allocator's is not measured.
            peak = self.peak_bytes or device.allocated().peak
        _say(
            f"the peak was {format_bytes(peak)}, of a budget of {format_bytes(plan.budget_bytes)}."
        )


def _say(text: str) -> None:
    has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
    if not (has_ranks and torch.distributed.get_rank()):
        print(f"planner: {text}", file=sys.stderr, flush=True)
