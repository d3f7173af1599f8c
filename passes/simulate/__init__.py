"""Play a set of choices over a problem, to find its peak and its time."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from ..ir.actions import KEEP, Choices
from ..ir.problem import LastingCost, Moved, Profile
from ..lower.problem import Lowered
from .references import Outcome, simulate

_NO_COST = LastingCost()


@dataclass
class Solution:
    lowered: Lowered
    choices: Choices
    outcome: Outcome
    profile: Profile
    gap: float = 0.0
    """The share of the added time by which a better pick from the Pareto fronts might be faster."""
    moved: Moved = ()
    lasting: LastingCost = _NO_COST
    beside: Mapping[str, Profile] = field(default_factory=dict)
    """By kind, the part of `profile` that the loop has on the device and no trace shows."""

    @property
    def peak(self) -> int:
        return int(self.profile.max())

    def with_beside(self, beside: Mapping[str, Profile]) -> "Solution":
        """In the place of what it has."""
        profile = sum(beside.values(), self.profile - sum(self.beside.values()))
        return replace(self, profile=profile, beside=beside)

    def by_kind(self) -> dict[str, Profile]:
        kinds = dict(_after_moving(self.lowered, self.moved, self.lasting))
        for kind, profile in (("activations", self.outcome.profile()), *self.beside.items()):
            kinds[kind] = kinds.get(kind, 0) + profile
        return kinds

    @property
    def seconds(self) -> float:
        """What its choices add to the step."""
        return self.outcome.seconds + self.lowered.trace.added_seconds + self.lasting.seconds

    @property
    def host_bytes(self) -> int:
        return self.outcome.host_bytes + self.lasting.host_bytes

    @property
    def following_seconds(self) -> float:
        """Whatever a plan drops, the host then follows or guards every module call."""
        trace = self.lowered.trace
        is_recorded = trace.needs_recorder or any(
            choice.action is not KEEP for choice in self.choices
        )
        return len(trace.calls) * self.lowered.problem.record_seconds if is_recorded else 0.0

    @property
    def overhead(self) -> float:
        unplanned = self.lowered.step_seconds - self.lowered.trace.wrapped_seconds
        return (self.seconds + self.following_seconds) / max(1e-9, unplanned)


def evaluate(lowered: Lowered, choices: Choices, moved: Moved = ()) -> Solution:
    problem, cost = lowered.problem, _NO_COST
    # With a window, the action that copies works out its stalls over the whole step.
    hidden = (math.inf, math.inf) if lowered.window else problem.hidden_seconds
    outcome = simulate(problem._replace(hidden_seconds=hidden), choices)
    for action in dict.fromkeys(choice.action for choice in choices):
        action.simulate(lowered, choices, outcome)
    if lowered.lasting and moved:
        cost = lowered.lasting.cost(moved, outcome.fetch_seconds)
    profile = sum(_after_moving(lowered, moved, cost).values(), outcome.profile())
    solution = Solution(lowered, choices, outcome, profile, moved=moved, lasting=cost)
    if not lowered.other_graphs:
        return solution
    held = lowered.other_graphs * outcome.profile()[lowered.trace.backward_start]
    return solution.with_beside({"activations": np.repeat((held, 0), (len(profile) - 1, 1))})


def _after_moving(lowered: Lowered, moved: Moved, cost: LastingCost) -> dict[str, Profile]:
    if not (lowered.lasting and moved):
        return lowered.fixed
    op_count = lowered.problem.op_count
    left = {k: lowered.fixed[k] - n for k, n in lowered.lasting.saving(moved, op_count).items()}
    return lowered.fixed | left | {"states in transit": np.repeat(cost.transit, (op_count - 1, 1))}
