"""Solve the step with its losses as they are, and sliced, and take whichever is faster."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property

from cost_models.hardware import Hardware

from ..lower import Lowered
from ..progress import Progress
from ..slice_losses import saved_bytes, slice_sizes, with_sliced_losses
from ..step import Step
from .search import MenuCache, Solution, Solver

# A loss that saves less than this share of the unplanned peak is not worth a second solve.
_WORTH_SLICING = 0.005


class Search:
    def __init__(
        self,
        step: Step,
        lower: Callable[[Step], Lowered],
        hardware: Hardware,
        may_slice: Callable[[str], bool],
        time_limit: float,
        progress: Progress,
    ) -> None:
        self._step, self._hardware, self._may_slice = step, hardware, may_slice
        menus = MenuCache(time_limit)
        self._solver_for: Callable[[Step], Solver] = lambda variant: Solver(
            lower(variant), menus, progress
        )
        self._solvers: dict[tuple[int, ...], Solver] = {(): self._solver_for(step)}
        self.baseline = self._solvers[()].baseline

    def fastest(self, budget: int) -> Solution:
        """The best within the budget, or else the lowest: check its peak."""
        if self.baseline.peak <= budget:
            return self.baseline
        best = None
        for solver in self._variants():
            if best and best.seconds <= solver.baseline.seconds:
                break
            if solver.fixed_peak <= budget:
                found = solver.fastest(budget)
                if found.peak <= budget and (best is None or found.seconds < best.seconds):
                    best = found
            if best and best.lowered.step.slices and not self._loss_is_at_the_peak(best):
                break
        return best or self.lowest

    @cached_property
    def lowest(self) -> Solution:
        best = self.baseline
        for solver in reversed(list(self._variants())):
            if solver.fixed_peak <= best.peak:
                best = min(best, solver.lowest, key=lambda found: (found.peak, found.seconds))
        return best

    def _variants(self) -> Iterator[Solver]:
        """In the order of what their slicing costs."""
        yield self._solvers[()]
        step, least = self._step, _WORTH_SLICING * self.baseline.peak
        sites = [
            site
            for site in step.losses
            if site.in_forward and not site.refusal and self._may_slice(site.name)
        ]
        sizes = {
            s.name: slice_sizes(step, s, self._hardware)
            for s in sites
            if saved_bytes(step, s) >= least
        }
        for key in dict.fromkeys(zip(*sizes.values(), strict=True)):
            if key not in self._solvers:
                rows = dict(zip(sizes, key, strict=True))
                self._solvers[key] = self._solver_for(
                    with_sliced_losses(step, rows, self._hardware)
                )
            yield self._solvers[key]

    def _loss_is_at_the_peak(self, solution: Solution) -> bool:
        """Only then could finer slices help."""
        ticks = [t for site in self._step.losses for t in (*site.forward, *site.backward)]
        return bool(solution.profile[ticks].max() >= 0.99 * solution.peak)
