"""Estimates of what a plan costs on smaller calls, and of what a new plan would.

They decide only when to plan, and for which size. Whether a plan fits never rests on them.
"""

from typing import NamedTuple

import torch

from passes.ir.actions import KEEP
from passes.lower import SearchSpace
from passes.simulate import Solution

from .surroundings import Needs, needs_of

# In units of the hardware's `record_seconds`: to drop a node, and to plan again, for each op.
_PER_DROP, _PER_PLANNED_OP = 4, 30


class Cost(NamedTuple):
    """A `share` is a call's size over that of the call which was planned."""

    seconds: float
    """What the plan adds to that call, besides moving states, which any plan would."""
    host_seconds: float
    """What it adds to a call of no size."""
    planning_seconds: float
    resident_bytes: int
    varying_bytes: int
    """These two make up the peak, if all activations were kept."""

    def added_seconds(self, share: float) -> float:
        return self.seconds * share + self.host_seconds * max(0.0, 1 - share)

    def part_to_save(self, share: float, budget_bytes: int) -> float:
        """Of the bytes that vary."""
        varying = max(1.0, share * self.varying_bytes)
        return max(0.0, self.resident_bytes + varying - budget_bytes) / varying

    def gain(self, share: float, budget_bytes: int) -> float:
        """The part of the added time that a plan for this share would not add."""
        now = self.part_to_save(1, budget_bytes)
        return max(0.0, 1 - self.part_to_save(share, budget_bytes) / now) if now else 0.0


def cost_of(solution: Solution, needs: Needs, baseline: Solution, space: SearchSpace) -> Cost:
    hardware, varying = space.hardware, needs_of(baseline, space, 0).varying
    cores = torch.get_num_threads() if hardware.name == "cpu" else 1  # That preset is for one.
    drops = sum(choice.action is not KEEP for choice in solution.choices)
    return Cost(
        seconds=(solution.seconds - solution.lasting.seconds + solution.following_seconds) / cores,
        host_seconds=_PER_DROP * drops * hardware.record_seconds,
        planning_seconds=_PER_PLANNED_OP * len(solution.profile) * hardware.record_seconds,
        resident_bytes=solution.peak - needs.varying,
        varying_bytes=varying,
    )
