"""Choose an action for each node: the least time within the budget.

The forward is cut into `segments`. For each distinct span of them, an ILP over its nodes gives the
candidates on the Pareto front of time and memory (`pareto`, `local_search`, `nesting`). A second
ILP picks spans that cover the forward, and a candidate for each (`selection`). `solver` checks the
result with the simulator, and `search` does all that for each variant of the step.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from ortools.sat.python import cp_model

from ..ir import Result
from ..ir.actions import Choices
from ..ir.problem import Problem
from ..simulate.references import Outcome, simulate

# On models as small as ours, CP-SAT's own count of work runs well behind the clock.
_SECONDS_PER_UNIT = 3.0
_SETUP_SECONDS = 0.005
_SECONDS_PER_VALUE = 5e-6
_TOGETHER = 8

Item = TypeVar("Item")


@dataclass
class Work:
    """What is left of `time_limit`, in deterministic units of about a second."""

    remaining: float

    def simulate(self, problem: Problem, choices: Choices) -> Outcome:
        self.remaining -= _SECONDS_PER_VALUE * len(problem.values)
        return simulate(problem, choices)

    def side_by_side(
        self, solve: Callable[[Item, "Work"], Result], items: Sequence[Item]
    ) -> Iterator[Result]:
        """CP-SAT lets go of the interpreter. The results do not depend on the number of cores."""
        for start in range(0, len(items), _TOGETHER):
            batch, before = items[start : start + _TOGETHER], self.remaining
            shares = [Work(before) for _ in batch]
            with ThreadPoolExecutor(min(len(batch), os.cpu_count() or 1)) as pool:
                results = list(pool.map(solve, batch, shares))
            self.remaining -= sum(before - share.remaining for share in shares)
            yield from results

    def solve(
        self, model: cp_model.CpModel, most: float, gap: float, is_small: bool = True
    ) -> cp_model.CpSolver | None:
        """The solver with its best solution, or None if it found none."""
        if self.remaining <= 0:
            return None
        solver = cp_model.CpSolver()
        solver.parameters.num_workers = 1
        solver.parameters.random_seed = 0
        solver.parameters.max_deterministic_time = min(most, self.remaining) / _SECONDS_PER_UNIT
        solver.parameters.relative_gap_limit = gap
        solver.parameters.cp_model_presolve = is_small
        if is_small:  # With all its clauses in the LP, a span's bound is close to its optimum.
            solver.parameters.linearization_level = 2
            solver.parameters.add_lp_constraints_lazily = False
            solver.parameters.cut_level = 0
        solver.parameters.max_presolve_iterations = 1
        solver.parameters.cp_model_probing_level = 0
        solver.parameters.symmetry_level = 0
        solver.parameters.catch_sigint_signal = False  # Ctrl-C belongs to the user's program.
        status = solver.solve(model)
        self.remaining -= _SECONDS_PER_UNIT * solver.deterministic_time + _SETUP_SECONDS
        return solver if status in (cp_model.OPTIMAL, cp_model.FEASIBLE) else None


def nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)
