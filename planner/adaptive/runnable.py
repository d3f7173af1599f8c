"""A plan, with what it takes to say whether it fits among the other things on the device."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from passes.runtime.runner import Runner

from ..plan import Plan
from .surroundings import Needs, Surroundings


@dataclass(eq=False, kw_only=True)
class RunnablePlan:
    plan: Plan
    needs: Needs
    around: Surroundings
    """Those that it was made for."""
    levels: Mapping[str, int]
    reserve: int = 0
    """Bytes that it leaves for what real steps have taken beyond their traces."""
    growth: float = 1.0
    """By how much steps have grown since."""
    runner: Runner | None = None

    def peak_in(self, around: Surroundings) -> int:
        now, then = self.needs.in_all(around), self.needs.in_all(self.around)
        peak = (self.plan.predicted_peak_bytes or 0) + max(map(operator.sub, now, then))
        return peak + self._unplanned_bytes

    def allowance_in(self, around: Surroundings, spare_bytes: int) -> int:
        """How far a forward may rise above `levels`."""
        beside = self.needs.in_all(around).forward - self.needs.in_all(self.around).forward
        return beside + self._unplanned_bytes + spare_bytes // 2 + self.plan.budget_bytes // 100

    def fits(self, around: Surroundings, budget_bytes: int) -> bool:
        return self.peak_in(around) <= budget_bytes

    @property
    def is_free(self) -> bool:
        return not self.plan.predicted_overhead

    @property
    def _unplanned_bytes(self) -> int:
        return self.reserve + int((self.growth - 1) * self.needs.varying)


Fits = Callable[[RunnablePlan], bool]
"""Whether a plan keeps to the budget, with what the loop has on the device now."""
