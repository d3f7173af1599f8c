"""The plans for one kind of call: which of them covers a call, and what to plan for next.

A plan covers the calls that are no larger in any dimension than the one it was made for.
"""

import operator
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from passes.ir.graph import GraphSize
from passes.lower import SearchSpace
from passes.simulate import Solution

from .costs import Cost
from .relaxed import RelaxedPlan, RelaxedPlans, at_a_telling_distance, axis_between
from .runnable import Fits, RunnablePlan
from .signature import Signature, Sizes, volume
from .surroundings import Surroundings

_MOST_REFINEMENTS = 36
# From here on, a batch that no plan covers is planned together with all before it.
MANY_PLANNINGS = 16
# A shape that makes up this much of the latest calls gets a plan of its own.
_FREQUENT, _RECENT = 24, 64
# A call that no plan covers is planned with room to grow, unless that would leave more than this
# part of its activations to save.
_MOST_TO_SAVE = 0.8
# A closer plan waits for a call from which it would gain this part of what the best one would.
_NEARLY_BEST = 0.8
# A plan for over this share of another's size is never worth making.
_AS_LARGE = 0.99
# A relaxed plan takes this part of the time of a traced one, and is taken to waste at least this
# part of what it adds.
_RELAXING, _WASTED_IF_RELAXED = 0.015, 0.1


@dataclass(eq=False, kw_only=True)
class CachedPlan(RunnablePlan):
    call: Signature
    space: SearchSpace
    """Without the plan's module regions."""
    cost: Cost
    size: GraphSize
    """Of the largest step that it is known to serve."""
    solution: Solution
    own_space: SearchSpace
    is_lowest: bool = False
    """It has the least peak. If it does not fit, it also serves the calls that are larger."""
    careful_calls: int = 0
    for_the_first_step: RunnablePlan | None = None
    """It runs instead until a backward has shown what the loop does."""
    is_static: bool = False
    """Its graphs were compiled for one shape, and serve no other."""
    relaxed: RelaxedPlans | None = None
    """Set once another trace has shown how the step's sizes depend on its length."""
    is_as_traced: bool = True
    """No real step has shown that its trace leaves something out."""

    def distrust_the_trace(self) -> None:
        """Nothing shows how much it leaves out at other lengths, so it predicts none of them."""
        self.is_as_traced, self.relaxed = False, None

    def borrowed_for(self, call: Signature) -> "CachedPlan":
        """For a call that cannot be planned. It is not expected to fit."""
        reserve = self.plan.budget_bytes << 10
        return replace(self, call=call, reserve=reserve, is_lowest=True, runner=None, relaxed=None)

    def covers(self, call: Signature) -> bool:
        return _covers(self.call, call) and not (self.is_static and call.sizes != self.call.sizes)

    def share_of(self, sizes: Sizes) -> float:
        return volume(sizes) / max(1, volume(self.call.sizes))

    def wastes(self, call: Sizes, closer: Sizes, fits: Fits) -> float:
        """The seconds that a plan for the `closer` sizes would spare this call."""
        if (share := self.share_of(closer)) > _AS_LARGE:
            return 0.0
        gain = self.cost.gain(share, self.plan.budget_bytes)
        added = self.cost.added_seconds(self.share_of(call))
        if not (relaxed := self.relaxed_for(call, fits)):
            return gain * added
        left = relaxed.seconds
        return min(gain * added, max(left - (1 - gain) * added, _WASTED_IF_RELAXED * left))

    def relaxed_for(self, call: Sizes, fits: Fits) -> RelaxedPlan | None:
        return self.relaxed.covering(call, fits) if self.relaxed else None

    def forget_runners(self) -> None:
        for each in filter(None, (self, *(self.relaxed.plans.values() if self.relaxed else ()))):
            each.runner = None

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


class PlanCache:
    def __init__(self, first: Signature) -> None:
        self.entries: list[CachedPlan] = []
        self.plannings = 0
        self.failed: deque[Sizes] = deque(maxlen=_RECENT)
        """Enlarged calls that could not be traced, or did not fit."""
        self.needs_round_sizes = False
        """A `telling_target` has failed, as it does if the length must be a multiple of a block."""
        self._has_made_a_closer, self._high = False, first.sizes
        self._recent: deque[Signature] = deque(maxlen=_RECENT)
        self.wasted_seconds = 0.0
        """By plans that were made for larger calls, less what closer plans have cost."""

    def note(self, call: Signature, entry: CachedPlan, fits: Fits) -> None:
        self._high = _each(max, self._high, call.sizes)
        self._recent.append(replace(call, kind=None))  # That is the same, and slow to compare.
        if not entry.is_free:
            self.wasted_seconds += entry.wastes(call.sizes, self._closest(call), fits)

    def add(self, entry: CachedPlan) -> None:
        for other in (each for each in self.entries if each.is_as_traced):
            entry.relaxed = entry.relaxed or RelaxedPlans.of(entry, other)
            other.relaxed = other.relaxed or RelaxedPlans.of(other, entry)
        self.entries.append(entry)
        self.plannings += 1
        self._high = _each(max, self._high, entry.call.sizes)

    def relax(
        self, call: Signature, entry: CachedPlan, around: Surroundings, budget_bytes: int
    ) -> None:
        """Relax the plan that serves this call, once the time that was wasted has paid for that."""
        seconds = _RELAXING * entry.cost.planning_seconds
        if not entry.relaxed or around.graphs or self.wasted_seconds < seconds:
            return
        if length := entry.relaxed.missing(call.sizes, lambda own: own.fits(around, budget_bytes)):
            self.wasted_seconds -= seconds
            entry.relaxed.add(entry, length, around, budget_bytes)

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

    def closer_target(
        self, call: Signature, entry: CachedPlan, fits: Fits, may_enlarge: bool
    ) -> Signature | None:
        """What to plan for now, once the time that was wasted would have paid for that.

        `entry` is the plan that serves this call.
        """
        seconds = entry.cost.planning_seconds
        if self.wasted_seconds < seconds or self.plannings >= _MOST_REFINEMENTS or entry.is_free:
            return None
        kind, call = call.kind, replace(call, kind=None)
        recent = Counter((*self._recent, call))
        served = [(own, n, e) for own, n in recent.items() if (e := self.fastest(own, fits))]
        targets = {replace(own, sizes=self._closest(own)) for own in recent if may_enlarge}
        gains = {
            target: sum(
                count * used.wastes(own.sizes, target.sizes, fits)
                for own, count, used in served
                if _covers(target, own)
            )
            for target in sorted(targets or recent, key=lambda each: (each.sizes, each.padded))
            if not self._has_failed(target.sizes)
        }
        if may_enlarge and not self._has_made_a_closer:
            gains = {t: gains[t] for t in self._short_among(gains, entry) if gains[t]} or gains
        own = (t for t in gains if t == (replace(call, sizes=t.sizes) if may_enlarge else call))
        best = max((t for t in own if _covers(t, call)), key=gains.__getitem__, default=None)
        if best and gains[best] > _NEARLY_BEST * max(gains.values()):
            self.wasted_seconds -= seconds
            self._has_made_a_closer = True
            return replace(best, kind=kind)
        self.wasted_seconds *= 0.98  # Or it would ask in every call, where no plan would gain.
        return None

    def _short_among(self, targets: Iterable[Signature], entry: CachedPlan) -> list[Signature]:
        """Plans are relaxed only between two traces, so few calls should be left to gain below."""
        volumes = sorted(volume(self._closest(own)) for own in self._recent)
        low, budget_bytes = volumes[len(volumes) // 4], entry.plan.budget_bytes

        def is_short(sizes: Sizes) -> bool:
            is_free = not entry.cost.part_to_save(entry.share_of(sizes), budget_bytes)
            return is_free or volume(sizes) <= low

        on_an_axis = (each for each in targets if axis_between(entry.call.sizes, each.sizes))
        return [each for each in on_an_axis if is_short(each.sizes)]

    def telling_target(self, target: Signature, entry: CachedPlan) -> Signature:
        """One near `target` whose trace shows, with the entry's, how the step's sizes vary."""
        if self.needs_round_sizes or self._is_frequent(target):
            return target
        return replace(target, sizes=at_a_telling_distance(target.sizes, entry.call.sizes))

    def _closest(self, call: Signature) -> Sizes:
        return call.sizes if self._is_frequent(call) else self._bucket(call.sizes)

    def _is_frequent(self, call: Signature) -> bool:
        return sum(own.sizes == call.sizes for own in self._recent) >= _FREQUENT

    def _has_failed(self, sizes: Sizes) -> bool:
        return any(is_within(bad, sizes) for bad in self.failed)

    def _bucket(self, sizes: Sizes, digits: int = 3) -> Sizes:
        """Only a new record goes past the largest size so far, so what never varies stays."""

        def rounded(size: int, high: int) -> int:
            larger = rounded_up(size, digits)
            return larger if size > high else min(larger, high)

        return _each(rounded, sizes, self._high)

    def is_record(self, call: Signature) -> bool:
        return not is_within(call.sizes, self._high)

    def targets(self, call: Signature, budget_bytes: int) -> Iterator[Signature]:
        """Larger calls to try before this one itself, which no plan serves."""
        wanted = [self._closest(call)]
        if wanted[0] != call.sizes or self.is_record(call):
            largest = max(self.entries, key=lambda each: volume(each.call.sizes), default=None)
            roomy = _each(max, self._bucket(call.sizes, 1), self._high)
            share = largest.share_of(roomy) if largest else 0
            is_likely = largest and largest.cost.part_to_save(share, budget_bytes) <= _MOST_TO_SAVE
            if is_likely or self.plannings >= MANY_PLANNINGS:
                wanted.insert(0, roomy)
        for sizes in dict.fromkeys(wanted):
            if sizes != call.sizes and not self._has_failed(sizes):
                yield replace(call, sizes=sizes)
