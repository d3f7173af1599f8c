"""The ILP over the nodes of one span: the least time for each amount held until backward."""

from collections.abc import Iterable

from ortools.sat.python import cp_model
from ortools.sat.python.cp_model import IntVar, LinearExpr

from ..ir.actions import KEEP, KEPT, Choice, Choices
from ..ir.problem import PackedCost, Problem
from . import Work, nanoseconds
from .greedy import greedy_front
from .segments import Span

_WORK_PER_SOLVE = 0.05


class NodeIlp:
    """One Boolean for each node and action. `turn` is an op index between forward and backward."""

    def __init__(self, problem: Problem, turn: int) -> None:
        self.model = model = cp_model.CpModel()
        self._actions = [
            {action: model.new_bool_var("") for action in node.allowed} for node in problem.nodes
        ]
        self._needed = needed = [model.new_bool_var("") for _ in problem.values]
        runs = [model.new_bool_var("") for _ in problem.ops]
        held: list[tuple[int, IntVar]] = []
        time: list[tuple[float, IntVar]] = []

        packed: list[tuple[PackedCost, IntVar]] = []
        consumers: list[list[IntVar]] = [[] for _ in problem.values]
        for op, run in zip(problem.ops, runs, strict=True):
            time.append((op.seconds + 2 * problem.record_seconds, run))
            held.append((op.tape_bytes, run))
            for read in op.reads:
                model.add_implication(run, needed[read])
                consumers[read].append(run)
        for number, value in enumerate(problem.values):
            node = problem.nodes[value.node]
            for action, chosen in self._actions[value.node].items():
                if action is KEEP:
                    if value.until <= turn:
                        held.append((node.nbytes, self._both(needed[number], chosen)))
                elif packed_cost := node.packed_cost(action, number):
                    packed.append((packed_cost, self._both(needed[number], chosen)))
                else:
                    model.add_bool_or([~needed[number], ~chosen, runs[value.op]])
        for op, run in zip(problem.ops, runs, strict=True):
            owners = (self._actions[problem.values[result].node] for result in op.results)
            dropped = [flag for a in owners for action, flag in a.items() if action.replays]
            model.add_bool_or([~run, *dropped])
            model.add_bool_or([~run, *(needed[result] for result in op.results)])
        for number, node in enumerate(problem.nodes):
            actions = self._actions[number]
            model.add_exactly_one(actions.values())
            time += [
                (node.watch_seconds, actions[action]) for action in actions if action is not KEEP
            ]
            if node.releases:
                model.add(needed[node.final] == 1)
                ends_a_region = model.new_bool_var("")
                time.append((problem.region_seconds, ends_a_region))
                for action in (action for action in actions if action.replays):
                    model.add_bool_or([~actions[action], ends_a_region, *consumers[node.final]])
        for number, value in enumerate(problem.values):
            node = problem.nodes[value.node]
            if not (node.releases and node.final == number):
                model.add_bool_or([~needed[number], *consumers[number]])

        for packed_cost, chosen in packed:
            held.append((packed_cost.device_bytes, chosen))
            time.append((sum(packed_cost.seconds), chosen))
        for way, hidden in enumerate(problem.hidden_seconds):
            busy = [
                (nanoseconds(packed_cost.link_seconds[way]), chosen)
                for packed_cost, chosen in packed
            ]
            stall = model.new_int_var(0, sum(length for length, _ in busy), "stall")
            model.add(stall >= LinearExpr.weighted_sum(*_columns(busy)) - nanoseconds(hidden))
            time.append((1e-9, stall))

        self._problem = problem
        most = sum(nbytes for nbytes, _ in held)
        self.held = model.new_int_var(0, most, "held")
        model.add(self.held == LinearExpr.weighted_sum(*_columns(held)))
        self.time = LinearExpr.weighted_sum(*_columns([(nanoseconds(s), v) for s, v in time]))

    def require_recomputing_one_of(self, nodes: Iterable[int]) -> None:
        self.model.add_bool_or(
            self._both(chosen, self._needed[self._problem.nodes[node].final])
            for node in nodes
            for action, chosen in self._actions[node].items()
            if action.only_replays
        )

    def _both(self, first: IntVar, second: IntVar) -> IntVar:
        result = self.model.new_bool_var("")
        self.model.add_bool_and([first, second]).only_enforce_if(result)
        self.model.add_bool_or([~first, ~second, result])
        return result

    def fastest(self, most_held: int | None, work: Work) -> tuple[Choices, int] | None:
        """The fastest choices that hold no more than this, and what they hold."""
        model = self.model.clone()
        if most_held is not None:
            model.add(self.held <= most_held)
        model.minimize(self.time)
        solver = work.solve(model, _WORK_PER_SOLVE, gap=0.0)
        return None if solver is None else (self._choices(solver), solver.value(self.held))

    def least_held(self, work: Work) -> int | None:
        model = self.model.clone()
        model.minimize(self.held)
        solver = work.solve(model, _WORK_PER_SOLVE, gap=0.0)
        return None if solver is None else solver.value(self.held)

    def _choices(self, solver: cp_model.CpSolver) -> Choices:
        needed = zip(self._problem.values, self._needed, strict=True)
        used = {value.node for value, flag in needed if solver.value(flag)}
        return tuple(
            Choice(next(action for action, chosen in actions.items() if solver.value(chosen)))
            if number in used
            else KEPT
            for number, actions in enumerate(self._actions)
        )


def _columns(terms: list[tuple[int, IntVar]]) -> tuple[list[IntVar], list[int]]:
    return [variable for _, variable in terms], [weight for weight, _ in terms]


def pareto_front(span: Span, points: int, work: Work) -> list[Choices]:
    """Walk down the front of time against held bytes, in about `points` steps."""
    problem = span.problem
    if all(len(node.allowed) == 1 for node in problem.nodes):
        return []
    if work.remaining <= 0:
        return greedy_front(problem) if len(span.segments) == 1 else []
    ilp = NodeIlp(problem, span.turn)
    for crossing in span.crossings():
        ilp.require_recomputing_one_of(crossing)  # Otherwise shorter spans offer the same.
    least, solution = ilp.least_held(work), ilp.fastest(None, work)
    if least is None or solution is None:
        return []
    stride, found = max(1, (solution[1] - least) // points), []
    while solution:
        choices, held = solution
        found.append(choices)
        solution = ilp.fastest(max(least, held - stride), work) if held > least else None
    return found
