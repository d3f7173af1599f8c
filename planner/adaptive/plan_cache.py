"""The plans for one kind of call: which of them covers a call, and what to plan for next.

A plan covers the calls that are no larger in any dimension than the one it was made for.
"""

import operator
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from passes.ir.graph import GraphSize
from passes.lower import SearchSpace
from passes.runtime.runner import Runner

from ..plan import Plan
from .signature import Signature, Sizes, volume
from .surroundings import Needs, Surroundings

# After each such number of plannings, a plan may be twice as much too large for its batch.
_PLANNINGS_PER_DOUBLING, _MOST_REFINEMENTS = 12, 36
# From here on, a batch that no plan covers is planned together with all before it.
MANY_PLANNINGS = 16
# A shape that makes up this much of the latest calls gets a plan of its own.
_FREQUENT, _RECENT = 24, 64


@dataclass(eq=False)
class CachedPlan:
    call: Signature
    plan: Plan
    space: SearchSpace
    """Without the plan's module regions."""
    needs: Needs
    around: Surroundings
    """Those that it was made for."""
    size: GraphSize
    """Of the largest step that it is known to serve."""
    reserve: int = 0
    """Bytes that it leaves for what real steps have taken beyond their traces."""
    growth: float = 1.0
    """By how much steps have grown since."""
    is_lowest: bool = False
    """It has the least peak. If it does not fit, it also serves the calls that are larger."""
    careful_calls: int = 0
    own_space: SearchSpace | None = None
    levels: Mapping[str, int] = field(default_factory=dict)
    for_the_first_step: "CachedPlan | None" = None
    """It runs instead until a backward has shown what the loop does."""
    runner: Runner | None = None
    is_static: bool = False
    """Its graphs were compiled for one shape, and serve no other."""

    def peak_in(self, around: Surroundings) -> int:
        now, then = self.needs.in_all(around), self.needs.in_all(self.around)
        peak = (self.plan.predicted_peak_bytes or 0) + max(map(operator.sub, now, then))
        return peak + self.reserve + int((self.growth - 1) * self.needs.varying)

    def allowance_in(self, around: Surroundings, spare_bytes: int) -> int:
        """How far a forward may rise above `levels`."""
        beside = self.needs.in_all(around).forward - self.needs.in_all(self.around).forward
        grown = int((self.growth - 1) * self.needs.varying) + self.reserve
        return beside + grown + spare_bytes // 2 + self.plan.budget_bytes // 100

    def borrowed_for(self, call: Signature) -> "CachedPlan":
        """For a call that cannot be planned. It is not expected to fit."""
        reserve = self.plan.budget_bytes << 10
        return replace(self, call=call, reserve=reserve, is_lowest=True, runner=None)

    def covers(self, call: Signature) -> bool:
        return _covers(self.call, call) and not (self.is_static and call.sizes != self.call.sizes)

    def fits(self, around: Surroundings, budget_bytes: int) -> bool:
        return self.peak_in(around) <= budget_bytes

    @property
    def is_free(self) -> bool:
        return not self.plan.predicted_overhead

    @property
    def tightness(self) -> float:
        """It ranks plans by speed. Their overheads cannot, being shares of unequal steps."""
        return (
            0.0 if self.is_free else (self.plan.baseline_peak_bytes or 0) / self.plan.budget_bytes
        )


def rounded_up(size: int, digits: int = 3) -> int:
    """To that many binary digits. Three give 128, 160, 192, 224, 256, 320 and so on."""
    step = 1 << max(0, size.bit_length() - digits)
    return -(-size // step) * step


def _each(function: Callable[..., int], *sizes: Sizes) -> Sizes:
    return tuple(tuple(map(function, *own)) for own in zip(*sizes, strict=True))


def is_within(sizes: Sizes, other: Sizes) -> bool:
    return all(all(map(operator.le, a, b)) for a, b in zip(sizes, other, strict=True))


def _covers(planned: Signature, call: Signature) -> bool:
    is_smaller = is_within((*call.sizes, call.padded), (*planned.sizes, planned.padded))
    is_lighter = call.gradients <= planned.gradients and call.retains_graph <= planned.retains_graph
    return is_smaller and is_lighter


Fits = Callable[[CachedPlan], bool]
"""Whether a plan keeps to the budget, with what the loop has on the device now."""


class PlanCache:
    def __init__(self, first: Signature) -> None:
        self.entries: list[CachedPlan] = []
        self.plannings = 0
        self.failed: deque[Sizes] = deque(maxlen=_RECENT)
        """Enlarged calls that could not be traced, or did not fit."""
        self._high = first.sizes
        self._recent: deque[Sizes] = deque(maxlen=_RECENT)

    def note(self, call: Signature) -> None:
        self._high = _each(max, self._high, call.sizes)
        self._recent.append(call.sizes)

    def add(self, entry: CachedPlan) -> None:
        self.entries.append(entry)
        self.plannings += 1
        self._high = _each(max, self._high, entry.call.sizes)

    def _covering(self, call: Signature, fits: Fits) -> list[CachedPlan]:
        return [entry for entry in self.entries if entry.covers(call) and fits(entry)]

    def fastest(self, call: Signature, fits: Fits) -> CachedPlan | None:
        if covering := self._covering(call, fits):
            return min(covering, key=lambda e: (e.tightness, volume(e.call.sizes)))
        # One that fitted when it was made may do so again with other choices, or another budget.
        over = (
            e for e in self.entries if e.is_lowest and not e.fits(e.around, e.plan.budget_bytes)
        )
        smaller = (entry for entry in over if _covers(call, entry.call) and not fits(entry))
        return max(smaller, key=lambda entry: volume(entry.call.sizes), default=None)

    def deserves_a_closer_plan(self, call: Signature, fits: Fits) -> bool:
        covering = self._covering(call, fits)
        if not covering or self.plannings >= _MOST_REFINEMENTS or any(e.is_free for e in covering):
            return False
        closest = min(volume(entry.call.sizes) for entry in covering)
        if self._recent.count(call.sizes) >= _FREQUENT:
            return closest > volume(call.sizes)
        slack = 1 << self.plannings // _PLANNINGS_PER_DOUBLING
        return closest > slack * volume(self._bucket(call.sizes))

    def _bucket(self, sizes: Sizes, digits: int = 3) -> Sizes:
        """Only a new record goes past the largest size so far, so what never varies stays."""

        def rounded(size: int, high: int) -> int:
            larger = rounded_up(size, digits)
            return larger if size > high else min(larger, high)

        return _each(rounded, sizes, self._high)

    def is_record(self, call: Signature) -> bool:
        return not is_within(call.sizes, self._high)

    def targets(self, call: Signature, fits: Fits) -> Iterator[Signature]:
        """Larger calls to try before this one itself, which has not been noted yet."""
        if self._recent.count(call.sizes) >= _FREQUENT:
            return
        wanted = [self._bucket(call.sizes)]
        if self.plannings >= MANY_PLANNINGS and not self._covering(call, fits):
            wanted.insert(0, _each(max, self._bucket(call.sizes, 1), self._high))
        for sizes in dict.fromkeys(wanted):
            if sizes != call.sizes and not any(is_within(bad, sizes) for bad in self.failed):
                yield replace(call, sizes=sizes)
