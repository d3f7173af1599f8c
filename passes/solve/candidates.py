"""The ways to run each span of one forward, priced by the simulator."""

import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterable
from functools import cached_property

import numpy as np

from ..ir import Progress
from ..ir.actions import Choices
from ..ir.problem import Profile
from ..lower.problem import Lowered
from ..simulate.references import simulate
from . import Work
from .greedy import drop_everything, greedy_front, with_the_rest_on_the_host
from .local_search import local_search
from .nesting import nested_choices
from .pareto import pareto_front
from .segments import Place, Segments, Span
from .selection import Candidate, unbeaten
from .similar_spans import exemplars

# Points on the front of a span of one, two, ... segments. Longer ones serve only near the floor.
_FRONT_POINTS = (16, 6, 4, 3)
_MOST_NODES_IN_AN_ILP = 250
# A hidden copy is free, so where the host's memory is short, a second front charges this share of
# its time. That is above recomputing an elementwise op.
_HOST_PRICE = 0.15
_NODE_TRIALS_PER_SECOND = 2000
_QUICK_LENGTH, _LONGEST_BLOCK = 2, 24
# The shares of `time_limit`: for the spans' ILPs, for simulated trials, and for all picks. Once a
# share is spent, only what any plan needs is still done.
_FRONT_SHARE, _TRIAL_SHARE, _PICKING_SHARE = 0.5, 0.25, 0.25

Kind = tuple[Span, list[Place]]
"""A span, and all the places that have it."""
Priced = list[tuple[Choices, Profile, float, int]]
"""Each choice for a span, with its memory, its seconds and its bytes on the host."""


class ParetoCache:
    """Shared by the variants of one step, most of whose spans are the same."""

    def __init__(self, time_limit: float) -> None:
        self.time_limit, self.work = time_limit, Work(_FRONT_SHARE * time_limit)
        self.trials = Work(_TRIAL_SHARE * time_limit)
        self.start_picking()
        self.priced: dict[Hashable, Priced] = {}

    @property
    def is_spent(self) -> bool:
        return self.time_limit > 0 and min(self.work.remaining, self.trials.remaining) <= 0

    def start_picking(self) -> None:
        """Each budget has this much, so that its plan does not depend on those before."""
        self.picking = Work(_PICKING_SHARE * self.time_limit)


class Candidates:
    def __init__(
        self,
        lowered: Lowered,
        nodes: list[int],
        fronts: ParetoCache,
        progress: Progress,
        prices_the_host: bool,
        is_quick: bool,
    ) -> None:
        """`nodes` has the whole step's number for each node of this forward."""
        self.segments, self._nodes = Segments(lowered), nodes
        self._fronts, self._progress = fronts, progress
        self._prices_the_host, self._is_quick = prices_the_host, is_quick

    @cached_property
    def _short_kinds(self) -> list[Kind]:
        longest = _QUICK_LENGTH if self._is_quick else len(_FRONT_POINTS)
        return self._kinds(range(1, 1 + min(self.segments.count, longest)))

    def _kinds(self, lengths: Iterable[int], at_each_place: bool = False) -> list[Kind]:
        """Shortest first."""
        segments = self.segments.count
        forms: dict[Hashable, list[Place]] = {}
        for length in lengths:
            stride = 1 if at_each_place or length <= len(_FRONT_POINTS) else max(1, length // 4)
            for first in sorted({*range(0, segments - length + 1, stride), segments - length}):
                place = self.segments.place(first, first + length)
                forms.setdefault(place.form, []).append(place._replace(form=None))
        kinds = ((self.segments.span(places[0]), places) for places in forms.values())
        return [(span, places) for span, places in kinds if all(span.crossings())]

    @cached_property
    def plain(self) -> list[Candidate]:
        singles = sum(len(span.segments) == 1 for span, _ in self._short_kinds)
        trials = int(min(self._fronts.time_limit, 30) * _NODE_TRIALS_PER_SECOND / max(8, singles))

        def choices_for(span: Span) -> list[Choices]:
            problem, length = span.problem, len(span.segments)
            found = [problem.keep_unless_pinned()] if length == 1 else []
            found += [drop_everything(problem, replays) for replays in (True, False)]
            if self._is_quick:
                return found
            if len(problem.nodes) > _MOST_NODES_IN_AN_ILP:
                return found + (greedy_front(problem) if length == 1 else [])
            found += pareto_front(span, _FRONT_POINTS[length - 1], self._fronts.work)
            if self._prices_the_host:
                found += pareto_front(span, _FRONT_POINTS[-1], self._fronts.work, _HOST_PRICE)
            if length == 1 or length == self.segments.count:
                found += local_search(
                    span, found, trials // max(8, len(problem.nodes)), self._fronts.trials
                )
            return found

        found = self._candidates("Solving blocks", self._short_kinds, choices_for)
        return found + self._mixes

    @cached_property
    def _mixes(self) -> list[Candidate]:
        """Recompute up to some price, and offload the rest. Of a whole block, that is its input."""
        if not any(node.host_bytes for node in self.segments.problem.nodes):
            return []

        def choices_for(span: Span) -> list[Choices]:
            starts = [drop_everything(span.problem, replays=True)]
            starts += [] if self._is_quick else greedy_front(span.problem)
            return starts + [with_the_rest_on_the_host(span.problem, each) for each in starts]

        kinds = self._short_kinds + (self._block_kinds if self._prices_the_host else [])
        return self._candidates("Sharing out the host", kinds, choices_for)

    @cached_property
    def _block_kinds(self) -> list[Kind]:
        """Spans as long as the model's repeating block, at each place in it."""
        forms = [self.segments.place(n, n + 1).form for n in range(self.segments.count)]

        def repeats(length: int) -> int:
            return sum(map(operator.eq, forms, forms[length:]))

        length = max(range(1, 1 + _LONGEST_BLOCK), key=repeats)
        is_new = len(_FRONT_POINTS) < length < self.segments.count
        return self._kinds([length] * is_new, at_each_place=True)

    @cached_property
    def nested(self) -> list[Candidate]:
        if self._is_quick:
            return []
        kinds = self._short_kinds + self._kinds(_long_lengths(self.segments.count))
        kinds += self._block_kinds if self._prices_the_host else []

        def choices_for(span: Span) -> list[Choices]:
            return nested_choices(span, self._fronts.trials, self._prices_the_host)

        return self._candidates("Lowering the peak", kinds, choices_for)

    def _candidates(
        self, task: str, kinds: list[Kind], choices_for: Callable[[Span], list[Choices]]
    ) -> list[Candidate]:
        def price(span: Span, exemplar: Span) -> Priced:
            forms = ((each.problem, each.segments, each.owners) for each in (span, exemplar))
            key = task, self._prices_the_host, *forms
            if (priced := self._fronts.priced.get(key)) is None:
                if exemplar is span:
                    found = choices_for(span)
                else:
                    found = [choices for choices, *_ in price(exemplar, exemplar)]
                outcomes = {c: simulate(span.problem, c) for c in dict.fromkeys(found)}
                priced = [(c, o.profile(), o.seconds, o.host_bytes) for c, o in outcomes.items()]
                self._fronts.priced[key] = priced
            return priced

        candidates, alike = [], exemplars(span for span, _ in kinds)
        for done, (span, places) in enumerate(kinds):
            self._progress(task, done, len(kinds))
            priced = price(span, next(alike))
            profiles = np.stack([profile for _, profile, _, _ in priced])
            holds = (self.segments.graphs * profiles[:, span.turn]).tolist()
            for first, end, own, fixed, _ in places:
                nodes = [self._nodes[number] for number in own]
                peaks = (profiles + fixed).max(1).tolist()
                candidates += undominated(
                    [
                        Candidate(1 + first, 1 + end, held, peak, seconds, nodes, choices, host)
                        for (choices, _, seconds, host), held, peak in zip(
                            priced, holds, peaks, strict=True
                        )
                    ]
                )
        return candidates


def _long_lengths(segments: int) -> list[int]:
    """Up to a few times the square root, past which a longer span no longer lowers the peak."""
    longest = min(segments, max(8, 4 * math.isqrt(segments)))
    lengths = {longest} | {k << n for k in (2, 3) for n in range(longest.bit_length())}
    return sorted(length for length in lengths if len(_FRONT_POINTS) < length <= longest)


def undominated(candidates: list[Candidate]) -> list[Candidate]:
    ordered = sorted(candidates, key=lambda each: (each.seconds, each.held, each.peak))
    scores = np.array([(each.seconds, each.held, each.peak, each.host_bytes) for each in ordered])
    return list(itertools.compress(ordered, unbeaten(scores.T)))
