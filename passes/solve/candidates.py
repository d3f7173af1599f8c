"""The ways to run each span of one forward, priced by the simulator."""

import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cached_property, partial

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
from .similar_spans import SolvedSpans, exemplars

# Points on the front of a span of one, two, ... segments. Longer ones serve only near the floor.
_FRONT_POINTS = (16, 6, 4, 3)
_MOST_NODES_IN_AN_ILP = 250
_NODE_TRIALS_PER_SECOND = 2000
_QUICK_LENGTH, _LONGEST_BLOCK = 2, 24
# The shares of `time_limit`: for the spans' ILPs, for simulated trials, and for all picks. Once a
# share is spent, only what any plan needs is still done.
_FRONT_SHARE, _TRIAL_SHARE, _PICKING_SHARE = 0.5, 0.25, 0.25

Kind = tuple[Span, list[Place]]
"""A span, and all the places that have it."""
Priced = list[tuple[Choices, Profile, float, int, int]]
"""Each choice for a span, with its memory, seconds, bytes on the host and recorded ops."""


class ParetoCache:
    """Shared by the variants of one step, most of whose spans are the same."""

    def __init__(self, time_limit: float) -> None:
        self.time_limit, self.work = time_limit, Work(_FRONT_SHARE * time_limit)
        self.trials = Work(_TRIAL_SHARE * time_limit)
        self.start_picking()
        self.priced: dict[Hashable, Priced] = {}
        self.solved, self.earlier = SolvedSpans(), SolvedSpans()
        """Those that it has solved, and those of the same step at other sizes."""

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

        fronts = self._fronts

        def by_ilp(span: Span, work: Work) -> list[Choices]:
            problem, length = span.problem, len(span.segments)
            if len(problem.nodes) > _MOST_NODES_IN_AN_ILP:
                return greedy_front(problem) if length == 1 else []
            return pareto_front(span, _FRONT_POINTS[length - 1], work)

        def simple(span: Span) -> list[Choices]:
            found = [span.problem.keep_unless_pinned()] if len(span.segments) == 1 else []
            return found + [drop_everything(span.problem, replays) for replays in (True, False)]

        def choices_for(spans: list[Span]) -> Iterator[list[Choices]]:
            if self._is_quick:
                yield from map(simple, spans)
                return
            known = [fronts.earlier.nearest(span) for span in spans]
            new = [span for span, own in zip(spans, known, strict=True) if own is None]
            solutions = fronts.work.side_by_side(by_ilp, new)
            for span, found in zip(spans, known, strict=True):
                if found is None:
                    found, nodes = simple(span) + next(solutions), len(span.problem.nodes)
                    is_searched = len(span.segments) in (1, self.segments.count)
                    if is_searched and nodes <= _MOST_NODES_IN_AN_ILP:
                        found += local_search(span, found, trials // max(8, nodes), fronts.trials)
                    fronts.solved.add(span, found)
                yield found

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
        return self._candidates("Sharing out the host", kinds, partial(map, choices_for))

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

        return self._candidates("Lowering the peak", kinds, partial(map, choices_for))

    def _candidates(
        self,
        task: str,
        kinds: list[Kind],
        choices_for: Callable[[list[Span]], Iterator[list[Choices]]],
    ) -> list[Candidate]:
        known, spans = self._fronts.priced, [span for span, _ in kinds]

        def key_of(span: Span, exemplar: Span) -> Hashable:
            forms = ((each.problem, each.segments, each.owners) for each in (span, exemplar))
            return task, self._prices_the_host, *forms

        pairs = list(zip(spans, exemplars(spans), strict=True))
        new = {key_of(own, own): own for own, exemplar in pairs if own is exemplar}
        solutions = choices_for([span for key, span in new.items() if key not in known])

        def price(span: Span, exemplar: Span) -> Priced:
            if (priced := known.get(key := key_of(span, exemplar))) is None:
                if exemplar is span:
                    found = next(solutions)
                else:
                    found = [choices for choices, *_ in price(exemplar, exemplar)]
                outcomes = {c: simulate(span.problem, c) for c in dict.fromkeys(found)}
                priced = [
                    (c, o.profile(), o.seconds, o.host_bytes, o.records)
                    for c, o in outcomes.items()
                ]
                known[key] = priced
            return priced

        candidates = []
        for done, (span, places) in enumerate(kinds):
            self._progress(task, done, len(kinds))
            priced = price(*pairs[done])
            profiles = np.stack([profile for _, profile, *_ in priced])
            holds = (self.segments.graphs * profiles[:, span.turn]).tolist()
            for first, end, own, fixed, _ in places:
                nodes = [self._nodes[number] for number in own]
                peaks = (profiles + fixed).max(1).tolist()
                candidates += undominated(
                    [
                        Candidate(
                            1 + first, 1 + end, held, peak, seconds, nodes, choices, host, (), ops
                        )
                        for (choices, _, seconds, host, ops), held, peak in zip(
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
