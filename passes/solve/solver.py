"""From a lowered step and a budget to choices that the simulator confirms."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable
from functools import cached_property

import numpy as np

from ..ir import Progress
from ..ir.actions import KEPT, Choices
from ..ir.problem import Profile
from ..lower.problem import Lowered
from ..simulate import Solution, evaluate
from ..simulate.references import simulate
from . import Work
from .greedy import drop_everything, greedy_front, least_seconds
from .local_search import local_search
from .nesting import nested_choices
from .pareto import pareto_front
from .segments import Place, Segments, Span
from .selection import Candidate, least_budget, least_peak, select, unbeaten
from .similar_spans import exemplars

# Points on the front of a span of one, two, ... segments. Longer ones serve only near the floor.
_FRONT_POINTS = (16, 6, 4, 3)
_MOST_NODES_IN_AN_ILP = 250
# A hidden copy is free, so where the host's memory is short, a second front charges this share of
# its time. That is above recomputing an elementwise op.
_HOST_PRICE = 0.15
# The shares of `time_limit`: for the spans' ILPs, for simulated trials, for all picks, and for the
# ILP of one pick. Once a share is spent, only what any plan needs is still done.
_FRONT_SHARE, _TRIAL_SHARE, _PICKING_SHARE, _PICK_SHARE = 0.5, 0.25, 0.25, 0.01
# What a candidate adds to a pick, and how many more sweeps a host budget takes.
_SECONDS_PER_CANDIDATE, _HOST_SWEEPS = 3e-5, 8
_NODE_TRIALS_PER_SECOND = 2000
# Nested candidates are built once the budget is this near to the least without them.
_NEAR_THE_FLOOR = 0.1
_ATTEMPTS = 5
_QUICK_LENGTH = 2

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

    def start_picking(self) -> None:
        """Each budget has this much, so that its plan does not depend on those before."""
        self.picking = Work(_PICKING_SHARE * self.time_limit)


class Solver:
    """Keeps its Pareto fronts, so that several budgets cost little more than one."""

    def __init__(
        self,
        lowered: Lowered,
        fronts: ParetoCache,
        host_budget: int | None,
        progress: Progress,
        is_quick: bool = False,
    ) -> None:
        self._is_quick = is_quick
        self._lasting = _undominated(_lasting_candidates(lowered))
        most = sum(node.host_bytes for node in lowered.problem.nodes)
        self._prices_the_host = host_budget is not None and bool(most)
        most += max(candidate.host_bytes for candidate in self._lasting)
        self._host_budget = host_budget if host_budget is not None and host_budget < most else None
        self._prices_the_host &= self._host_budget is not None
        self._lowered, self._fronts, self._progress = lowered, fronts, progress
        self._is_pinned = lowered.problem.keep_unless_pinned() != lowered.problem.keep_all()
        pinned = min((candidate.moved for candidate in self._lasting), key=len)
        self._is_pinned |= bool(pinned)
        floor = int(lowered.floor[:-1].max(initial=0))
        # Gradients that are kept may come only late in backward.
        self.fixed_peak = min(max(floor, candidate.peak) for candidate in self._lasting)
        """No choices give a lower peak."""
        self.baseline = evaluate(lowered, lowered.problem.keep_all())

    def fastest(self, budget: int) -> Solution:
        """The best within the budget, or else the lowest: check its peak."""
        if self.baseline.peak <= budget and not self._is_pinned:
            return self.baseline
        candidates = self._plain_candidates
        floor = self._plain_floor
        if budget < floor + _NEAR_THE_FLOOR * (self.baseline.peak - floor):
            candidates, floor = candidates + self._nested_candidates, self._nested_floor
        # The chain's sums are close but not exact, so steer by the simulator's error.
        fitting: list[Solution] = []
        tried: set[int] = set()
        target = max(budget, floor)
        while target not in tried and len(tried) < _ATTEMPTS:
            tried.add(target)
            solution, modelled = self._pick(candidates, target)
            error = solution.peak - modelled
            if solution.peak <= budget:
                fitting.append(solution)
                if error > -budget // 500 or self._fronts.picking.remaining <= 0:
                    break
                target = max(floor, budget - error)
            elif fitting:
                break
            else:
                target = max(floor, min(budget - error, modelled - 1))
        return min(fitting, key=lambda found: found.seconds) if fitting else self.lowest

    @cached_property
    def lowest(self) -> Solution:
        solution, _ = self._pick(
            self._plain_candidates + self._nested_candidates, self._nested_floor
        )
        return solution if solution.peak < self.baseline.peak or self._is_pinned else self.baseline

    @cached_property
    def _plain_floor(self) -> int:
        return least_budget(self._plain_candidates, self._segments.turn_bytes, self._host_budget)

    @cached_property
    def _nested_floor(self) -> int:
        candidates = self._plain_candidates + self._nested_candidates
        return least_budget(candidates, self._segments.turn_bytes, self._host_budget)

    def _pick(self, candidates: list[Candidate], target: int) -> tuple[Solution, int]:
        self._progress("Choosing", 0, 1)
        limit, turn_bytes = _PICK_SHARE * self._fronts.time_limit, self._segments.turn_bytes
        picked, bound = select(
            candidates, turn_bytes, target, Work(limit), limit, self._host_budget
        )
        sweeps = 1 if self._host_budget is None else _HOST_SWEEPS
        self._fronts.picking.remaining -= limit + sweeps * _SECONDS_PER_CANDIDATE * len(candidates)
        choices = list(self._lowered.problem.keep_all())
        for candidate in picked:
            for node, choice in zip(candidate.nodes, candidate.choices, strict=True):
                if choice != KEPT:
                    choices[node] = choice
        moved = next(candidate.moved for candidate in picked if not candidate.first)
        solution = evaluate(self._lowered, tuple(choices), moved)
        seconds = sum(candidate.seconds for candidate in picked)
        if self._fronts.work.remaining <= 0 and not moved:
            op_index, excess = int(self.baseline.profile.argmax()), self.baseline.peak - target
            bound = least_seconds(self._lowered.problem, op_index, excess)
        solution.gap = max(0.0, seconds - bound) / max(seconds, solution.seconds, 1e-9)
        return solution, least_peak(picked, turn_bytes)[0]

    @cached_property
    def _segments(self) -> Segments:
        return Segments(self._lowered)

    @cached_property
    def _short_kinds(self) -> list[Kind]:
        longest = _QUICK_LENGTH if self._is_quick else len(_FRONT_POINTS)
        return self._kinds(range(1, 1 + min(self._segments.count, longest)))

    def _kinds(self, lengths: Iterable[int]) -> list[Kind]:
        """Shortest first."""
        segments = self._segments.count
        forms: dict[Hashable, list[Place]] = {}
        for length in lengths:
            stride = 1 if length <= len(_FRONT_POINTS) else max(1, length // 4)
            for first in sorted({*range(0, segments - length + 1, stride), segments - length}):
                place = self._segments.place(first, first + length)
                forms.setdefault(place.form, []).append(place._replace(form=None))
        kinds = ((self._segments.span(places[0]), places) for places in forms.values())
        return [(span, places) for span, places in kinds if all(span.crossings())]

    @cached_property
    def _plain_candidates(self) -> list[Candidate]:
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
            if length == 1 or length == self._segments.count:
                found += local_search(
                    span, found, trials // max(8, len(problem.nodes)), self._fronts.trials
                )
            return found

        return self._lasting + self._candidates("Solving blocks", self._short_kinds, choices_for)

    @cached_property
    def _nested_candidates(self) -> list[Candidate]:
        if self._is_quick:
            return []
        kinds = self._short_kinds + self._kinds(_long_lengths(self._segments.count))
        return self._candidates(
            "Lowering the peak", kinds, lambda span: nested_choices(span, self._fronts.trials)
        )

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
            holds = profiles[:, span.turn].tolist()
            for first, end, nodes, fixed, _ in places:
                peaks = (profiles + fixed).max(1).tolist()
                candidates += _undominated(
                    [
                        Candidate(1 + first, 1 + end, held, peak, seconds, nodes, choices, host)
                        for (choices, _, seconds, host), held, peak in zip(
                            priced, holds, peaks, strict=True
                        )
                    ]
                )
        return candidates


def _lasting_candidates(lowered: Lowered) -> list[Candidate]:
    """What outlives the step is a span before the first. Its peak is the optimizer's step."""
    lasting, in_update = lowered.lasting, int(lowered.fixed_total[-1])
    if not lasting:
        return [Candidate(0, 1, 0, in_update, 0.0)]
    return [
        Candidate(
            0,
            1,
            held=lasting.nbytes + cost.during,
            peak=in_update + cost.in_update,
            seconds=cost.seconds,
            host_bytes=cost.host_bytes,
            moved=moved,
        )
        for moved in dict.fromkeys(lasting.selections())
        for cost in [lasting.cost(moved)]
    ]


def _long_lengths(segments: int) -> list[int]:
    """Up to a few times the square root, past which a longer span no longer lowers the peak."""
    longest = min(segments, max(8, 4 * math.isqrt(segments)))
    lengths = {longest} | {k << n for k in (2, 3) for n in range(longest.bit_length())}
    return sorted(length for length in lengths if len(_FRONT_POINTS) < length <= longest)


def _undominated(candidates: list[Candidate]) -> list[Candidate]:
    ordered = sorted(candidates, key=lambda each: (each.seconds, each.held, each.peak))
    scores = np.array([(each.seconds, each.held, each.peak, each.host_bytes) for each in ordered])
    return list(itertools.compress(ordered, unbeaten(scores.T)))
