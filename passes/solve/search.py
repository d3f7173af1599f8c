"""From a lowered step and a budget to choices that the simulator confirms."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property

from ..lower import Lowered, Profile
from ..problem import KEEP, Choices, How
from ..progress import Progress
from ..simulate import Outcome, simulate
from ..step import Step
from .bound import least_seconds
from .chain import Chain, Span
from .cpsat import Work
from .menus import drop_everything, greedy_menu, menu
from .nesting import nested_options
from .selection import Option, least_peak, select
from .variations import variations

# Steps in the menu of a span of one, two, ... cells. Longer spans only drop everything.
_MENU_POINTS = (16, 6, 4, 3)
_MOST_NODES_IN_A_MENU = 250
# The share of `time_limit` for the menus, and for each pick from them.
_MENU_SHARE = 0.5
_PICK_SHARE = 0.01
_NODE_TRIALS_PER_SECOND = 2000
# Nested options are built once the budget is this near to the least without them.
_NEAR_THE_FLOOR = 0.1
_ATTEMPTS = 5


@dataclass
class Solution:
    choices: Choices
    outcome: Outcome
    profile: Profile
    gap: float = 0.0
    """The share of the added time by which a better pick from the menus might be faster."""

    @property
    def peak(self) -> int:
        return int(self.profile.max())


def evaluate(lowered: Lowered, choices: Choices) -> Solution:
    outcome = simulate(lowered.problem, choices)
    return Solution(choices, outcome, lowered.fixed_total + outcome.profile())


class Solver:
    """Keeps its menus, so that several budgets cost little more than one."""

    def __init__(self, step: Step, lowered: Lowered, time_limit: float, progress: Progress) -> None:
        self._step, self._lowered = step, lowered
        self._time_limit, self._progress = time_limit, progress
        self._menu_work = Work(_MENU_SHARE * time_limit)
        self.baseline = evaluate(lowered, lowered.problem.keep_all())

    def fastest(self, budget: int) -> Solution:
        """The best within the budget, or else the lowest: check its peak."""
        if self.baseline.peak <= budget:
            return self.baseline
        options = self._plain_options
        floor = self._floor(options)
        if budget < floor + _NEAR_THE_FLOOR * (self.baseline.peak - floor):
            options = options + self._nested_options
            floor = self._floor(options)
        # The chain's sums are close but not exact, so steer by the simulator's error.
        fitting: list[Solution] = []
        tried: set[int] = set()
        target = max(budget, floor)
        while target not in tried and len(tried) < _ATTEMPTS:
            tried.add(target)
            solution, modelled = self._pick(options, target)
            error = solution.peak - modelled
            if solution.peak <= budget:
                fitting.append(solution)
                if error > -budget // 500:
                    break
                target = max(floor, budget - error)
            elif fitting:
                break
            else:
                target = max(floor, min(budget - error, modelled - 1))
        return min(fitting, key=lambda found: found.outcome.seconds) if fitting else self.lowest

    @cached_property
    def lowest(self) -> Solution:
        options = self._plain_options + self._nested_options
        solution, _ = self._pick(options, self._floor(options))
        return solution if solution.peak < self.baseline.peak else self.baseline

    def _floor(self, options: list[Option]) -> int:
        return least_peak(options, self._chain.turn_bytes)[0]

    def _pick(self, options: list[Option], target: int) -> tuple[Solution, int]:
        self._progress("Choosing", 0, 1)
        limit, turn_bytes = _PICK_SHARE * self._time_limit, self._chain.turn_bytes
        picked, bound = select(options, turn_bytes, target, Work(limit), limit)
        choices = list(self._lowered.problem.keep_all())
        for option in picked:
            for node, choice in zip(option.nodes, option.choices, strict=True):
                if choice != KEEP:
                    choices[node] = choice
        solution = evaluate(self._lowered, tuple(choices))
        seconds = sum(option.seconds for option in picked)
        if self._menu_work.remaining <= 0:
            tick, excess = int(self.baseline.profile.argmax()), self.baseline.peak - target
            bound = least_seconds(self._lowered.problem, tick, excess)
        solution.gap = max(0.0, 1 - bound / seconds) if seconds else 0.0
        return solution, least_peak(picked, turn_bytes)[0]

    @cached_property
    def _chain(self) -> Chain:
        return Chain(self._step, self._lowered)

    @cached_property
    def _kinds(self) -> list[list[Span]]:
        """Spans with equal problems, shortest first."""
        cells = self._chain.cells
        kinds: dict[Hashable, list[Span]] = {}
        for length in _span_lengths(cells):
            stride = 1 if length <= len(_MENU_POINTS) else max(1, length // 4)
            for first in sorted({*range(0, cells - length + 1, stride), cells - length}):
                span = self._chain.span(first, first + length)
                if all(span.crossings()):
                    kinds.setdefault((span.problem, span.cells, span.homes), []).append(span)
        return list(kinds.values())

    @cached_property
    def _plain_options(self) -> list[Option]:
        singles = sum(len(spans[0].cells) == 1 for spans in self._kinds)
        trials = int(min(self._time_limit, 30) * _NODE_TRIALS_PER_SECOND / max(8, singles))

        def candidates(span: Span) -> list[Choices]:
            problem, length = span.problem, len(span.cells)
            found = [problem.keep_all()] if length == 1 else []
            found += [drop_everything(problem, how) for how in (How.RECOMPUTE, How.OFFLOAD)]
            if len(problem.nodes) > _MOST_NODES_IN_A_MENU:
                return found + (greedy_menu(problem) if length == 1 else [])
            if length <= len(_MENU_POINTS):
                found += menu(span, _MENU_POINTS[length - 1], self._menu_work)
            if length == 1 or length == self._chain.cells:
                found += variations(span, found, trials // max(8, len(problem.nodes)))
            return found

        return self._options("Solving blocks", candidates)

    @cached_property
    def _nested_options(self) -> list[Option]:
        return self._options("Nesting regions", nested_options)

    def _options(self, stage: str, candidates: Callable[[Span], list[Choices]]) -> list[Option]:
        options = []
        for done, spans in enumerate(self._kinds):
            self._progress(stage, done, len(self._kinds))
            problem, turn = spans[0].problem, spans[0].turn
            outcomes = {c: simulate(problem, c) for c in dict.fromkeys(candidates(spans[0]))}
            priced = [(c, outcome.profile(), outcome.seconds) for c, outcome in outcomes.items()]
            for span in spans:
                options += _undominated(
                    [
                        Option(
                            span.first,
                            span.end,
                            int(profile[turn]),
                            int((span.fixed + profile).max()),
                            seconds,
                            span.nodes,
                            choices,
                        )
                        for choices, profile, seconds in priced
                    ]
                )
        return options


def _span_lengths(cells: int) -> list[int]:
    """Up to a few times the square root, past which a longer span no longer lowers the peak."""
    longest = min(cells, max(8, 4 * math.isqrt(cells)))
    lengths = {1, 2, 3, 4, longest} | {k << n for k in (2, 3) for n in range(longest.bit_length())}
    return sorted(length for length in lengths if length <= longest)


def _undominated(options: list[Option]) -> list[Option]:
    kept: list[Option] = []
    for option in sorted(options, key=lambda o: (o.seconds, o.held, o.peak)):
        if not any(other.held <= option.held and other.peak <= option.peak for other in kept):
            kept.append(option)
    return kept
