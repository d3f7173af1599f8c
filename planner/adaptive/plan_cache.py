"""The plans for one kind of call: which of them covers a call, and what to plan for next.

A plan covers the calls that are no larger in any dimension than the one it was made for.
"""

import operator
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace

from passes.lower import SearchSpace
from passes.runtime.runner import Runner

from ..plan import Plan
from .signature import Path, Signature, Sizes, volume

# After each such number of plannings, a plan may be twice as much too large for its batch.
_PLANNINGS_PER_DOUBLING, _MOST_REFINEMENTS = 12, 36
# From here on, a batch that no plan covers is planned together with all before it.
MANY_PLANNINGS = 16
# A shape that makes up this much of the latest calls gets a plan of its own.
_FREQUENT, _RECENT = 24, 64
# A setting is taken not to matter once this many of its values have given the same trace.
_HARMLESS_VALUES = 4


@dataclass(eq=False)
class CachedPlan:
    call: Signature
    plan: Plan
    space: SearchSpace
    """Without the plan's module regions."""
    fits: bool
    """If not, it has the least peak, and also serves the calls that are larger."""
    output_room: int
    """The most that the loop may still hold of earlier outputs."""
    own_space: SearchSpace | None = None
    runner: Runner | None = None

    @property
    def is_free(self) -> bool:
        return not self.plan.predicted_overhead

    @property
    def tightness(self) -> float:
        """It ranks plans by speed. Their overheads cannot, being shares of unequal steps."""
        return (
            0.0 if self.is_free else (self.plan.baseline_peak_bytes or 0) / self.plan.budget_bytes
        )

    @property
    def signature(self) -> Hashable:
        return self.plan.baseline_peak_bytes, len(self.space.trace.graph.nodes)


def rounded_up(size: int, digits: int = 3) -> int:
    """To that many binary digits. Three give 128, 160, 192, 224, 256, 320 and so on."""
    step = 1 << max(0, size.bit_length() - digits)
    return -(-size // step) * step


def _each(function: Callable[..., int], *sizes: Sizes) -> Sizes:
    return tuple(tuple(map(function, *own)) for own in zip(*sizes, strict=True))


def _is_within(sizes: Sizes, other: Sizes) -> bool:
    return all(all(map(operator.le, a, b)) for a, b in zip(sizes, other, strict=True))


class PlanCache:
    def __init__(self, first: Signature) -> None:
        self.entries: list[CachedPlan] = []
        self.plannings = 0
        self.failed: deque[Sizes] = deque(maxlen=_RECENT)
        """Enlarged calls that could not be traced, or did not fit."""
        self._high = first.sizes
        self._recent: deque[Sizes] = deque(maxlen=_RECENT)
        self._alike: dict[Path, set[Hashable]] = defaultdict(set)

    def note(self, call: Signature) -> None:
        self._high = _each(max, self._high, call.sizes)
        self._recent.append(call.sizes)

    def add(self, entry: CachedPlan) -> None:
        for other in self.entries:
            if (other.call.sizes, other.signature) == (entry.call.sizes, entry.signature):
                for path, value in entry.call.settings.items():
                    if other.call.settings[path] != value:
                        self._alike[path] |= {value, other.call.settings[path]}
        self.entries.append(entry)
        self.plannings += 1
        self._high = _each(max, self._high, entry.call.sizes)

    def _covers(self, planned: Signature, call: Signature) -> bool:
        return _is_within((*call.sizes, call.levels), (*planned.sizes, planned.levels)) and all(
            self._agree(path, planned.settings[path], v) for path, v in call.settings.items()
        )

    def _agree(self, path: Path, planned: object, value: object) -> bool:
        if planned == value or len(self._alike.get(path, ())) >= _HARMLESS_VALUES:
            return True
        # A number that matters and has many values is a size.
        are_numbers = isinstance(planned, int) and isinstance(value, int)
        return are_numbers and self.plannings >= _MOST_REFINEMENTS and value <= planned  # type: ignore[operator]

    def _covering(self, call: Signature, held: int) -> list[CachedPlan]:
        with_room = (entry for entry in self.entries if entry.fits and held <= entry.output_room)
        return [entry for entry in with_room if self._covers(entry.call, call)]

    def fastest(self, call: Signature, held: int) -> CachedPlan | None:
        """`held` is what the loop still holds of earlier outputs."""
        if covering := self._covering(call, held):
            return min(covering, key=lambda e: (e.tightness, volume(e.call.sizes)))
        over = (entry for entry in self.entries if not entry.fits and held >= entry.output_room)
        smaller = (entry for entry in over if self._covers(call, entry.call))
        return max(smaller, key=lambda entry: volume(entry.call.sizes), default=None)

    def deserves_a_closer_plan(self, call: Signature, held: int) -> bool:
        covering = self._covering(call, held)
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
        return not _is_within(call.sizes, self._high)

    def targets(self, call: Signature, held: int) -> Iterator[Signature]:
        """Larger calls to try before this one itself, which has not been noted yet."""
        if self._recent.count(call.sizes) >= _FREQUENT:
            return
        wanted = [self._bucket(call.sizes)]
        if self.plannings >= MANY_PLANNINGS and not self._covering(call, held):
            wanted.insert(0, _each(max, self._bucket(call.sizes, 1), self._high))
        for sizes in dict.fromkeys(wanted):
            if sizes != call.sizes and not any(_is_within(bad, sizes) for bad in self.failed):
                yield replace(call, sizes=sizes)
