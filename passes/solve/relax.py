"""Keep as much of what some choices drop as there is room for. It needs no solver."""

from ..ir.actions import KEEP, KEPT, Choices
from ..ir.problem import Problem
from ..lower.problem import Lowered
from ..simulate import Solution, evaluate

# What is kept is no longer rebuilt, which makes room for more.
_PASSES = 4


def relaxed(solution: Solution, lowered: Lowered, budget: int) -> Solution | None:
    """`lowered` is the solution's step in other sizes. None if not even all its drops fit."""
    choices, moved = _carried_over(solution, lowered), solution.moved
    if (best := evaluate(lowered, lowered.problem.keep_unless_pinned(), moved)).peak <= budget:
        return best
    if (best := evaluate(lowered, choices, moved)).peak > budget:
        return None
    target = budget
    for _ in range(_PASSES):
        if (fewer := _with_more_kept(best, target)) == best.choices:
            break
        found = evaluate(lowered, fewer, moved)
        if found.peak <= budget:
            best = found
        else:
            target -= found.peak - budget
    return best


def _carried_over(solution: Solution, lowered: Lowered) -> Choices:
    """By name, since another variant has other nodes."""
    names = (storage.name for storage in solution.lowered.storages)
    by_name = dict(zip(names, solution.choices, strict=True))
    choices = list(lowered.problem.keep_unless_pinned())
    for number, storage in enumerate(lowered.storages):
        if (choice := by_name.get(storage.name, KEPT)).action in lowered.problem.nodes[
            number
        ].allowed:
            choices[number] = choice
    return tuple(choices)


def _with_more_kept(solution: Solution, budget: int) -> Choices:
    """What costs most for each byte goes first. Among equals it is the last, held least long."""
    problem, outcome, choices = solution.lowered.problem, solution.outcome, list(solution.choices)
    profile = solution.profile.copy()
    rebuilt = {
        each.node: each.start - 1
        for each in reversed(outcome.lifetimes)
        if each.node >= 0 and each.nbytes == problem.nodes[each.node].nbytes
    }
    dropped = [
        number
        for number, node in enumerate(problem.nodes)
        if choices[number].action is not KEEP and KEEP in node.allowed
    ]
    prices = {
        number: _seconds_of(solution, number) / problem.nodes[number].nbytes
        for number in dropped
        if problem.nodes[number].releases
    }
    for number in sorted(prices, key=lambda number: (prices[number], number), reverse=True):
        node = problem.nodes[number]
        held = profile[problem.values[node.final].until : rebuilt.get(number, node.releases[-1])]
        if held.max(initial=0) + node.nbytes <= budget:
            held += node.nbytes
            choices[number] = KEPT
    needed = _needed(problem, tuple(choices))
    for number in (number for number in dropped if number not in needed):
        choices[number] = KEPT
    return tuple(choices)


def _seconds_of(solution: Solution, number: int) -> float:
    """To drop a saved node, with the nodes that are rebuilt only on the way to it."""
    problem, choices = solution.lowered.problem, solution.choices
    seconds, waiting = 0.0, [problem.nodes[number].final]
    for value in waiting:
        own, op = problem.values[value].node, problem.values[value].op
        node = problem.nodes[own]
        seconds += node.watch_seconds
        if packed := node.packed_cost(choices[own].action, value):
            seconds += sum(packed.seconds) + sum(packed.link_seconds) * (
                not solution.lowered.window
            )
            continue
        seconds += (problem.ops[op].seconds + 2 * problem.record_seconds) * solution.outcome.runs[
            op
        ]
        for read in problem.ops[op].reads:
            source = problem.values[read].node
            is_on_the_way = source == own or not problem.nodes[source].releases
            if is_on_the_way and choices[source].action is not KEEP and read not in waiting:
                waiting.append(read)
    return seconds


def _needed(problem: Problem, choices: Choices) -> set[int]:
    """The nodes that backward reads, itself or through a replay."""
    waiting = [node.final for node in problem.nodes if node.releases]
    seen = set(waiting)
    for number in waiting:
        value = problem.values[number]
        action = choices[value.node].action
        if action.replays and not problem.nodes[value.node].packed_cost(action, number):
            waiting += (new := set(problem.ops[value.op].reads) - seen)
            seen |= new
    return {problem.values[number].node for number in seen}
