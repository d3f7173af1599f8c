"""Module regions, where the tape does not reach a budget or may not be used.

An ILP picks them by their estimates. Then the step is traced again with them, and solved as usual,
so a plan's figures never rest on an estimate.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import pairwise

from ortools.sat.python import cp_model
from ortools.sat.python.cp_model import LinearExpr

from ...ir import Progress
from ...ir.actions import KEEP
from ...ir.errors import IllegalTransform, PlannerError
from ...ir.graph import Trace, costs_of
from ...ir.plan import PlanData
from ...ir.problem import Profile
from ...lower import SearchSpace
from ...simulate import Solution
from ...solve import Work, nanoseconds
from ...solve.search import Search
from ..offload import OFFLOAD
from ..recompute import RECOMPUTE
from . import MODULE_CHECKPOINT, ModuleOptions
from .estimates import ModuleEstimate, checkpoint_seconds, estimates_of, peak_and_seconds
from .nodes import WORDS, Regions, regions_in

_ATTEMPTS = 4
_WORK = 1.0
# Estimates are this close, so regions that promise no more than that are not traced.
_ESTIMATES_ERROR = 1.03
_WORTH_A_REGION = 0.02


def pick(
    estimates: list[ModuleEstimate],
    profile: Profile,
    target: int,
    host_budget: int | None,
    forced: Mapping[str, bool],
) -> tuple[dict[str, bool], int]:
    """The fastest regions for the target, or else for the least peak, and that peak.

    With a `host_budget` of 0 no inputs are offloaded.
    """
    model = cp_model.CpModel()
    taken = {estimate.path: model.new_bool_var("") for estimate in estimates}
    sent = {estimate.path: model.new_bool_var("") for estimate in estimates}
    changes: dict[int, list[LinearExpr]] = defaultdict(list)
    for estimate in estimates:
        model.add(sent[estimate.path] <= taken[estimate.path] * bool(estimate.input_savings))
        for inner in estimate.inside & taken.keys():
            model.add_at_most_one([taken[estimate.path], taken[inner]])
        if estimate.path in forced:
            model.add(taken[estimate.path] == 1)
            model.add(
                sent[estimate.path] >= (forced[estimate.path] and bool(estimate.input_savings))
            )
        for chosen, savings in ((taken, estimate.savings), (sent, estimate.input_savings)):
            for nbytes, start, end in (saving for saving in savings if saving[1] < saving[2]):
                # Within a call, what it has let go of so far does not decide the peak.
                calls = (op_indices for op_indices, _ in estimate.reruns if start in op_indices)
                changes[next(calls, range(start)).stop].append(nbytes * chosen[estimate.path])
                changes[end].append(-nbytes * chosen[estimate.path])
    if host_budget is not None:
        model.add(sum(max(1, o.host_bytes) * sent[o.path] for o in estimates) <= host_budget)
    most = int(profile.max())
    peak, saving = model.new_int_var(min(target, most), 4 * most, "peak"), LinearExpr.sum([])
    for start, end in pairwise(sorted({0, *changes, len(profile)})):
        earlier, saving = saving, model.new_int_var(-4 * most, 4 * most, "")
        model.add(saving == earlier + sum(changes[start]))
        model.add(int(profile[start:end].max(initial=0)) - saving <= peak)
    seconds = sum(
        nanoseconds(o.seconds) * taken[o.path] + nanoseconds(o.copy_seconds) * sent[o.path]
        for o in estimates
    )
    regions, least = dict(forced), most
    for objective, gap in ((peak, 0.0), (seconds, 0.01)):
        model.minimize(objective)
        if solver := Work(_WORK).solve(model, _WORK, gap):
            regions = {p: bool(solver.value(sent[p])) for p in taken if solver.value(taken[p])}
            least = solver.value(peak)
            model.add(peak <= least)
            model.clear_hints()
            for variable in (*taken.values(), *sent.values()):
                model.add_hint(variable, solver.value(variable))
    return regions, least


class Retracer:
    """Shared by the searches of one step."""

    def __init__(self, first: Trace, retrace: Callable[[Regions], Trace]) -> None:
        self._retrace, self._seconds = retrace, _seconds(first)
        self._traces: dict[frozenset[tuple[str, bool]], Trace] = {frozenset(): first}
        self.illegal: dict[str, tuple[str, str]] = {}
        """By class, a module that cannot be a region, and why."""

    def __call__(self, regions: Regions) -> Trace:
        if (key := frozenset(regions.items())) not in self._traces:
            trace = self._retrace(regions)
            self._traces[key] = replace(trace, wrapped_seconds=_seconds(trace) - self._seconds)
        return self._traces[key]


def _seconds(trace: Trace) -> float:
    return sum(cost.seconds for cost in costs_of(trace.graph))


class ModuleSearch(Search):
    def __init__(
        self,
        space: SearchSpace,
        time_limit: float,
        progress: Progress,
        retracer: Retracer,
        modules_only: bool,
    ) -> None:
        super().__init__(space, time_limit, progress)
        self._retracer, self._modules_only = retracer, modules_only
        self._searches: dict[frozenset[tuple[str, bool]], Search] = {}

    def varied(self, space: SearchSpace) -> "ModuleSearch":
        search = ModuleSearch(space, 0, self._progress, self._retracer, self._modules_only)
        search._fronts = self._fronts
        return search

    @cached_property
    def estimates(self) -> list[ModuleEstimate]:
        return estimates_of(self.space.trace, self.space.hardware)

    @cached_property
    def every_block(self) -> tuple[int, float] | None:
        """An estimate of the peak and the overhead under stock checkpointing."""
        if not (blocks := [estimate for estimate in self.estimates if estimate.is_block]):
            return None
        peak, seconds = peak_and_seconds(self.baseline.profile, blocks)
        return peak, seconds / max(1e-9, self.baseline.lowered.step_seconds)

    @property
    def notes(self) -> list[str]:
        reasons = list(self._retracer.illegal.values())[:2]
        return [f"{path} cannot be checkpointed whole, since {why}." for path, why in reasons]

    def space_with(self, regions: Regions) -> SearchSpace:
        space, trace = self.space, self._retracer(regions)
        if regions:
            estimates = [estimate for estimate in self.estimates if estimate.path in regions]
            sent = [estimate for estimate in estimates if regions[estimate.path]]
            host = space.host_budget and max(0, space.host_budget - sum(o.host_bytes for o in sent))
            apart = sum(o.copy_seconds for o in sent)
            apart += sum(len(o.reruns) for o in estimates) * checkpoint_seconds(space.hardware)
            trace = replace(trace, added_seconds=trace.wrapped_seconds + apart)
            trace.added_host_bytes = sum(estimate.host_bytes for estimate in sent)
            space = replace(space, trace=trace, host_budget=host)
        own = ModuleOptions(self.estimates, lists_blocks=self._modules_only)
        space = replace(space, options={**space.options, MODULE_CHECKPOINT: own})
        if not self._modules_only:
            return space
        alone = replace(space.registry, transforms=(MODULE_CHECKPOINT,))
        return replace(space, registry=alone, allowed=frozenset(), pins={})

    def space_of(self, solution: Solution) -> SearchSpace:
        return self.space_with(MODULE_CHECKPOINT.traced_in(solution).regions)

    def space_for(self, plan: PlanData) -> SearchSpace:
        try:
            return self.space_with(regions_in(plan))
        except IllegalTransform as error:
            path, why = next(iter(error.args[0].items()))
            raise PlannerError(f"{path} cannot be checkpointed whole, since {why}.") from None

    def _search(self, regions: Regions) -> Search | None:
        """None if one of them turns out to be illegal."""
        if (key := frozenset(regions.items())) not in self._searches:
            try:
                self._searches[key] = super().varied(self.space_with(regions))
            except IllegalTransform as error:
                kinds = {estimate.path: estimate.kind for estimate in self.estimates}
                for path, why in error.args[0].items():
                    self._retracer.illegal.setdefault(kinds[path], (path, why))
                return None
        return self._searches[key]

    @property
    def _tape(self) -> Search:
        search = self._search({})
        assert search
        return search

    def least_host_budget(self, budget: int) -> int | None:
        return self._tape.least_host_budget(budget)

    @cached_property
    def quick(self) -> Solution:
        return self.lowest if self._modules_only else self._tape.quick

    def fastest(self, budget: int) -> Solution:
        found = self._tape.fastest(budget)
        if found.peak <= budget and not self._forced():
            return found
        fitting: list[Solution] = []
        tried: list[Regions] = []
        target = budget
        while len(tried) < _ATTEMPTS:
            regions, modelled = self._pick(target)
            if regions in tried or not regions:
                break
            if search := self._search(regions):
                tried.append(regions)
                if (found := search.fastest(budget)).peak <= budget:
                    fitting.append(found)
                if (fitting and not self._modules_only) or 0 <= budget - found.peak < budget // 100:
                    break
                target = budget - (found.peak - modelled)
        return min(fitting, key=lambda each: each.seconds, default=None) or self.lowest

    @cached_property
    def lowest(self) -> Solution:
        """It is never above that of every block, where those are legal."""
        found = [] if self._forced() else [self._tape.lowest]
        best = self._tape.lowest.peak
        for choose in (self._least, self._blocks):
            search = None
            while search is None and (regions := choose(best)):
                search = self._search(regions)
            if search:
                found.append(search.lowest)
                best = min(best, search.lowest.peak)
        return min(found or [self._tape.lowest], key=lambda each: (each.peak, each.seconds))

    def _least(self, best: int) -> Regions:
        regions, modelled = self._pick(0)
        is_worth_it = self._modules_only or modelled < (1 - _WORTH_A_REGION) * best
        return regions if is_worth_it else {}

    def _blocks(self, best: int) -> Regions:
        blocks = [estimate for estimate in self._legal() if estimate.is_block]
        forced = self._forced()
        is_allowed = blocks and forced.keys() <= {estimate.path for estimate in blocks}
        # Estimates are worse where the tape cannot go, which is where other regions have helped.
        is_unsure = best < self._tape.lowest.peak
        if is_allowed and (
            is_unsure
            or peak_and_seconds(self.baseline.profile, blocks)[0] < _ESTIMATES_ERROR * best
        ):
            return {estimate.path: forced.get(estimate.path, False) for estimate in blocks}
        return {}

    def _legal(self) -> list[ModuleEstimate]:
        pins, illegal = self.space.pins, self._retracer.illegal
        return [
            estimate
            for estimate in (self.estimates if RECOMPUTE in self.space.allowed else ())
            if estimate.kind not in illegal
            if all(pins.get(storage.name) != KEEP.word for storage in estimate.freed)
        ]

    def _forced(self) -> dict[str, bool]:
        """Where only modules can be chosen, the outermost that are pinned throughout."""
        pins, forced, inside = self.space.pins, {}, set()
        for estimate in self._legal() if self._modules_only and pins else ():
            words = {pins.get(storage.name) for storage in estimate.freed if storage.name}
            if words and None not in words and estimate.path not in inside:
                forced[estimate.path] = WORDS[True] in words and self._host_budget != 0
                inside |= estimate.inside
        return forced

    @property
    def _host_budget(self) -> int | None:
        """On the CPU, `save_on_cpu` frees nothing."""
        may_offload = OFFLOAD in self.space.allowed and not self.space.hardware.kind.is_host
        return self.space.host_budget if may_offload else 0

    def _pick(self, target: int) -> tuple[dict[str, bool], int]:
        estimates, lowest = self._legal(), self._tape.lowest
        if not self._modules_only:  # Regions can free only what the tape still holds.
            estimates = _beyond_the_tape(estimates, lowest)
        if not estimates:
            return {}, lowest.peak
        self._progress("Choosing modules", 0, 1)
        # The tape offloads the inputs of a region as it does any other save.
        host_budget = self._host_budget if self._modules_only else 0
        return pick(estimates, lowest.profile, target, host_budget, self._forced())


def _beyond_the_tape(estimates: list[ModuleEstimate], lowest: Solution) -> list[ModuleEstimate]:
    lowered = lowest.lowered
    blocked = {
        (storage.born, storage.nbytes)
        for storage, why, choice in zip(
            lowered.storages, lowered.why_kept, lowest.choices, strict=True
        )
        if why and choice.action is not OFFLOAD
    }
    found = []
    for estimate in estimates:
        freed = [saving for saving in estimate.savings if saving[0] > 0]
        own = [
            r for r, s in zip(freed, estimate.freed, strict=False) if (s.born, s.nbytes) in blocked
        ]
        if own:
            found.append(replace(estimate, savings=own))
    return found
