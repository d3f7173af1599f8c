"""On a shorter call, a plan keeps what there is then room for, with no trace and no solver."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from passes.emit import describe_solution
from passes.lower.lengths import LengthModel, is_a_telling_distance, length_model
from passes.lower.problem import Lowered
from passes.simulate import Solution
from passes.simulate.levels import levels_at_blocks
from passes.solve.relax import relaxed

from .runnable import Fits, RunnablePlan
from .signature import Sizes
from .surroundings import Surroundings, in_surroundings, needs_of

if TYPE_CHECKING:
    from .plan_cache import CachedPlan

# A call's length is rounded up to one of this many steps of the plan's own.
_STEPS = 32
# No kernel has been measured at such a length, so it leaves this share of the budget.
_MARGIN = 0.01


class Axis(NamedTuple):
    """The one length in which two calls differ."""

    places: tuple[tuple[int, int], ...]
    """Each argument that has it, and the dimension."""
    length: int
    other_length: int

    def length_of(self, sizes: Sizes) -> int:
        return max(sizes[argument][dim] for argument, dim in self.places)

    def with_length(self, sizes: Sizes, length: int) -> Sizes:
        return tuple(
            tuple(length if (at, dim) in self.places else size for dim, size in enumerate(own))
            for at, own in enumerate(sizes)
        )


def axis_between(sizes: Sizes, other: Sizes) -> Axis | None:
    pairs = {
        (argument, dim): pair
        for argument, both in enumerate(zip(sizes, other, strict=True))
        for dim, pair in enumerate(zip(*both, strict=True))
        if pair[0] != pair[1]
    }
    lengths = set(pairs.values())
    return Axis(tuple(pairs), *lengths.pop()) if len(lengths) == 1 else None


def at_a_telling_distance(sizes: Sizes, planned: Sizes) -> Sizes:
    """A little larger, if their trace and the `planned` one then allow relaxed plans."""
    if axis := axis_between(planned, sizes):
        for length in range(axis.other_length, min(axis.length, 5 * axis.other_length // 4)):
            if is_a_telling_distance(axis.length - length):
                return axis.with_length(sizes, length)
    return sizes


@dataclass(eq=False, kw_only=True)
class RelaxedPlan(RunnablePlan):
    seconds: float
    """What it adds to a call of its length."""


@dataclass
class RelaxedPlans:
    """Those of one plan, by their length."""

    axis: Axis
    model: LengthModel
    plans: dict[int, RelaxedPlan | None] = field(default_factory=dict)
    """None where it could keep no more."""
    _variants: list[Lowered] = field(default_factory=list)

    @staticmethod
    def of(entry: CachedPlan, other: CachedPlan) -> RelaxedPlans | None:
        axis = axis_between(entry.call.sizes, other.call.sizes)
        if not axis or entry.is_free:
            return None
        own, kind = entry.own_space.trace, entry.space.hardware.kind
        model = length_model(own, axis.length, other.own_space.trace, axis.other_length, kind)
        return RelaxedPlans(axis, model) if model else None

    def covering(self, sizes: Sizes, fits: Fits) -> RelaxedPlan | None:
        length = self.axis.length_of(sizes)
        longer = (self.plans[own] for own in sorted(self.plans) if own >= length)
        return next(filter(fits, filter(None, longer)), None)

    def missing(self, sizes: Sizes, fits: Fits) -> int | None:
        """The length of a plan that would serve these sizes better."""
        step = math.ceil(self.axis.length / _STEPS)
        length = step * math.ceil(max(self.axis.length_of(sizes), self.axis.other_length) / step)
        if length >= self.axis.length or ((known := self.covering(sizes, fits)) and known.is_free):
            return None
        is_outgrown = (own := self.plans.get(length)) and not fits(own)
        return length if is_outgrown or length not in self.plans else None

    def add(self, entry: CachedPlan, length: int, around: Surroundings, budget_bytes: int) -> None:
        beside = entry.reserve + max(entry.needs.in_all(around))
        target, own = int((1 - _MARGIN) * budget_bytes) - beside, entry.solution
        best: Solution | None = None
        for lowered in self._variants_of(entry):
            if best is None or lowered.trace.added_seconds < best.outcome.seconds:
                found = relaxed(own, self.model.shortened(lowered, length), target)
                best = min(filter(None, (best, found)), key=lambda each: each.seconds, default=None)
        plan = _plan_of(best, entry, around) if best and _differ(best, own) else None
        self.plans[length] = plan if plan and plan.fits(around, budget_bytes) else None

    def _variants_of(self, entry: CachedPlan) -> list[Lowered]:
        """First without what adds time of its own, such as a loss in slices."""
        if not self._variants:
            space, own = entry.own_space, entry.solution.lowered
            graded = (technique for technique in own.variants if technique.is_graded)
            least = {each: each.variants(space, entry.solution)[0].value for each in graded}
            plain = {**own.variants, **least}
            self._variants = [own] if plain == own.variants else [space.lowered(plain), own]
        return self._variants


def _differ(first: Solution, second: Solution) -> bool:
    return first.choices != second.choices or first.lowered.variants != second.lowered.variants


def _plan_of(solution: Solution, entry: CachedPlan, around: Surroundings) -> RelaxedPlan:
    needs = needs_of(solution, entry.space, around.buffer_bytes)
    solution = in_surroundings(solution, needs, around)
    fields = describe_solution(solution, entry.own_space, entry.plan.layout)
    plan = entry.plan.model_copy(update=fields)
    return RelaxedPlan(
        plan=plan,
        needs=needs,
        around=around,
        levels=levels_at_blocks(solution, plan),
        reserve=entry.reserve,
        seconds=entry.cost.seconds * solution.seconds / max(1e-9, entry.solution.seconds),
    )
