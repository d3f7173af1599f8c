"""From a lowered step and a budget to choices that the simulator confirms."""

from functools import cached_property
from typing import NamedTuple

from ..ir import Progress
from ..ir.actions import KEPT
from ..lower.forwards import by_forward
from ..lower.problem import Lowered
from ..simulate import Solution, evaluate
from . import Work
from .candidates import Candidates, ParetoCache, undominated
from .experts import evened_out
from .greedy import least_seconds
from .selection import Candidate, least_budget, least_host_bytes, least_peak, select

# The share of `time_limit` for the ILP of one pick.
_PICK_SHARE = 0.01
# What a candidate adds to a pick, and how many more sweeps a host budget takes.
_SECONDS_PER_CANDIDATE, _HOST_SWEEPS = 3e-5, 8
# Nested candidates are built once the budget is this near to the least without them.
_NEAR_THE_FLOOR = 0.1
_ATTEMPTS = 5
ABOUT_AS_FAST = 0.01
"""A plan may take this share of the step's time longer, if it then needs none of the host."""

# To record this share fewer ops, it may add these shares of the step's time and of its own cost.
_FEWER, _OF_THE_STEP, _OF_ITS_COST = 1 / 3, 0.015, 0.3
_MANY_RECORDS = 32
# To record over this share of the ops takes the host longer than stock checkpointing does. Then
# any share fewer will do, if that is this many times what it adds to the plan's own cost.
_HOST_BOUND, _BARGAIN = 1 / 3, 2


class Price(NamedTuple):
    """In seconds, for what a step does not wait for."""

    byte: float = 0.0
    """Of the host's memory."""
    record: float = 0.0

    def of(self, candidate: Candidate) -> float:
        return self.byte * candidate.host_bytes + self.record * candidate.records


_FREE = Price()


class _Chain(NamedTuple):
    """The candidates for one forward."""

    candidates: list[Candidate]
    turn_bytes: int
    floor: int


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
        self._is_quick, self._most_on_the_host = is_quick, host_budget
        self._known_chains: dict[bool, list[_Chain]] = {}
        self._lasting = undominated(_lasting_candidates(lowered))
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
        floor = self._floor(nests=False)
        nests = budget < floor + _NEAR_THE_FLOOR * (self.baseline.peak - floor)
        floor = self._floor(nests)
        # The chain's sums are close but not exact, so steer by the simulator's error.
        fitting: list[tuple[Solution, int]] = []
        tried: set[int] = set()
        target, price = max(budget, floor), Price()
        while target not in tried and len(tried) < _ATTEMPTS:
            tried.add(target)
            solution, modelled = self._pick(nests, target, price)
            if solution.host_bytes and not price.byte:
                price = Price(ABOUT_AS_FAST * self._lowered.step_seconds / solution.host_bytes)
                solution, modelled = self._pick(nests, target, price)
            error = solution.peak - modelled
            if solution.peak <= budget:
                fitting.append((solution, target))
                if error > -budget // 500 or self._fronts.picking.remaining <= 0:
                    break
                target = max(floor, budget - error)
            elif fitting:
                break
            else:
                target = max(floor, min(budget - error, modelled - 1))
        if not fitting:
            return self.lowest
        best, target = min(fitting, key=lambda found: found[0].seconds)
        return self._with_fewer_records(best, budget, nests, target, price)

    def _with_fewer_records(
        self, best: Solution, budget: int, nests: bool, target: int, price: Price
    ) -> Solution:
        """A plan also serves smaller batches, on which the host's time is all that it costs."""
        records = best.outcome.records
        spares = _OF_THE_STEP * self._lowered.step_seconds, _OF_ITS_COST * best.seconds
        if records < _MANY_RECORDS or self._fronts.picking.remaining <= 0:
            return best
        is_host_bound = records > _HOST_BOUND * len(self._lowered.problem.ops)
        each = (max(spares) if is_host_bound else spares[0]) / (_FEWER * records)
        other, _ = self._pick(nests, target, price._replace(record=each))
        fewer, added = 1 - other.outcome.records / records, other.seconds - best.seconds
        is_lighter = fewer >= _FEWER or (is_host_bound and fewer * best.seconds > _BARGAIN * added)
        is_as_good = other.peak <= budget and added <= min(spares)
        return other if is_lighter and is_as_good and other.host_bytes <= best.host_bytes else best

    @cached_property
    def lowest(self) -> Solution:
        solution, _ = self._pick(True, self._floor(nests=True))
        return solution if solution.peak < self.baseline.peak or self._is_pinned else self.baseline

    def least_host_bytes(self, budget: int) -> int | None:
        """By the chains' sums, for a plan within the budget. None if no amount is enough."""
        amounts = [
            least_host_bytes(self._lasting + own, turn_bytes, budget)
            for own, turn_bytes, _ in self._chains(nests=True)
        ]
        return None if None in amounts else max(filter(None, amounts), default=0)

    @cached_property
    def _forwards(self) -> list[Candidates]:
        how = self._fronts, self._progress, self._prices_the_host, self._is_quick
        return [Candidates(own, nodes, *how) for own, nodes in by_forward(self._lowered)]

    def _chains(self, nests: bool) -> list[_Chain]:
        """One for each forward, with the highest floor first."""
        if nests not in self._known_chains:
            chains = []
            for forward in self._forwards:
                own = forward.plain + (forward.nested if nests else [])
                turn_bytes = forward.segments.turn_bytes
                floor = least_budget(self._lasting + own, turn_bytes, self._host_budget)
                chains.append(_Chain(own, turn_bytes, floor))
            self._known_chains[nests] = sorted(chains, key=lambda chain: -chain.floor)
        return self._known_chains[nests]

    def _floor(self, nests: bool) -> int:
        return self._chains(nests)[0].floor

    def _pick(self, nests: bool, target: int, price: Price = _FREE) -> tuple[Solution, int]:
        """Also returns its peak by the chains' sums."""
        limit, host_budget = self._most_on_the_host, self._host_budget
        least = min(candidate.host_bytes for candidate in self._lasting)
        for attempt in range(_ATTEMPTS + 1):
            solution, modelled, counted = self._pick_within(nests, target, price, host_budget)
            if limit is None or solution.host_bytes <= limit or counted <= least:
                break
            # The chains' sums are not exact, and forwards that overlap need the host together.
            host_budget = counted * limit // solution.host_bytes * (attempt + 1 < _ATTEMPTS)
            host_budget = max(least, host_budget)
        return solution, modelled

    def _pick_within(
        self, nests: bool, target: int, price: Price, host_budget: int | None
    ) -> tuple[Solution, int, int]:
        """Last comes what it takes of the host, by the chains' sums."""
        self._progress("Choosing", 0, 1)
        chains, lasting = self._chains(nests), _priced(self._lasting, price)
        limit = _PICK_SHARE * self._fronts.time_limit / len(chains)
        sweeps = 1 if host_budget is None else _HOST_SWEEPS
        picked: list[Candidate] = []
        bound, modelled, counted = 0.0, 0, 0
        for own, turn_bytes, _ in chains:
            candidates, is_known = lasting + _priced(own, price), host_budget == self._host_budget
            least = (
                0 if is_known and not picked else least_budget(candidates, turn_bytes, host_budget)
            )
            found, least_time = select(
                candidates, turn_bytes, max(target, least), Work(limit), limit, host_budget
            )
            work = limit + sweeps * _SECONDS_PER_CANDIDATE * len(candidates)
            self._fronts.picking.remaining -= work
            # What outlives the step is chosen once, and paid for once.
            lasting = [
                candidate._replace(seconds=0.0) for candidate in found if not candidate.first
            ]
            picked, bound = picked + found, bound + least_time
            modelled = max(modelled, least_peak(found, turn_bytes)[0])
            counted = max(counted, sum(candidate.host_bytes for candidate in found))
        choices = list(self._lowered.problem.keep_all())
        for candidate in picked:
            for node, choice in zip(candidate.nodes, candidate.choices, strict=True):
                if choice != KEPT:
                    choices[node] = choice
        moved = lasting[0].moved
        solution = evened_out(self._lowered, choices, moved, target)
        if idle := self._is_pinned and _packed_in_vain(solution):
            choices = [KEPT if node in idle else own for node, own in enumerate(solution.choices)]
            solution = evaluate(self._lowered, tuple(choices), moved)
        seconds = sum(candidate.seconds for candidate in picked)
        if self._fronts.work.remaining <= 0 and not moved:
            op_index, excess = int(self.baseline.profile.argmax()), self.baseline.peak - target
            bound = least_seconds(self._lowered.problem, op_index, excess)
        solution.gap = max(0.0, seconds - bound) / max(seconds, solution.seconds, 1e-9)
        return solution, modelled, counted


def _packed_in_vain(solution: Solution) -> set[int]:
    """Nodes that a pin would move, but that neither autograd nor a replay needs."""
    actions = enumerate(choice.action for choice in solution.choices)
    moved = {node for node, action in actions if action.packs and not action.replays}
    return moved - solution.outcome.needed


def _priced(candidates: list[Candidate], price: Price) -> list[Candidate]:
    if price == _FREE:
        return candidates
    return [each._replace(seconds=each.seconds + price.of(each)) for each in candidates]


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
