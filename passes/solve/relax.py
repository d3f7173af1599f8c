"""Keep as much of what some choices drop as there is room for. It needs no solver."""

from ..ir.actions import KEEP, KEPT, Choices
from ..lower.problem import Lowered
from ..simulate import Solution, evaluate

# What is kept is no longer rebuilt, which makes room for more.
_PASSES = 4


def relaxed(solution: Solution, lowered: Lowered, budget: int) -> Solution | None:
    """`lowered` is the solution's step in other sizes. None if not even all its drops fit."""
    moved = solution.moved
    if (best := evaluate(lowered, lowered.problem.keep_unless_pinned(), moved)).peak <= budget:
        return best
    if (best := evaluate(lowered, _carried_over(solution, lowered), moved)).peak > budget:
        return None
    target = budget
    for _ in range(_PASSES):
        if (fewer := _with_more_kept(best, target)) == best.choices:
            break
        found = _without_needless_drops(evaluate(lowered, fewer, moved))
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
    for number, node in enumerate(lowered.problem.nodes):
        choice = by_name.get(lowered.storages[number].name, KEPT)
        if choice.action in node.allowed:
            choices[number] = choice
    return tuple(choices)


def _without_needless_drops(solution: Solution) -> Solution:
    """Those that were only on the way to a node which is now kept."""
    nodes, needed = solution.lowered.problem.nodes, solution.outcome.needed
    choices = tuple(
        choice if number in needed or KEEP not in nodes[number].allowed else KEPT
        for number, choice in enumerate(solution.choices)
    )
    if choices == solution.choices:
        return solution
    return evaluate(solution.lowered, choices, solution.moved)


def _with_more_kept(solution: Solution, budget: int) -> Choices:
    """What costs most for each byte goes first. Among equals it is the last, held least long."""
    problem, outcome, choices = solution.lowered.problem, solution.outcome, list(solution.choices)
    profile = solution.profile.copy()
    rebuilt = {
        each.node: each.start - 1
        for each in reversed(outcome.lifetimes)
        if each.node >= 0 and each.nbytes == problem.nodes[each.node].nbytes
    }
    prices = {
        number: _seconds_of(solution, number) / node.nbytes
        for number, node in enumerate(problem.nodes)
        if node.releases and choices[number].action is not KEEP and KEEP in node.allowed
        if not solution.lowered.storages[number].routing_depth  # An idle expert may get busy.
    }
    for number in sorted(prices, key=lambda number: (prices[number], number), reverse=True):
        node = problem.nodes[number]
        held = profile[problem.values[node.final].until : rebuilt.get(number, node.releases[-1])]
        if held.max(initial=0) + node.nbytes <= budget:
            held += node.nbytes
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
            waiting_for_the_link = 0 if solution.lowered.window else sum(packed.link_seconds)
            seconds += sum(packed.seconds) + waiting_for_the_link
            continue
        runs = solution.outcome.runs[op]
        seconds += runs * (problem.ops[op].seconds + 2 * problem.record_seconds)
        for read in problem.ops[op].reads:
            source = problem.values[read].node
            is_on_the_way = source == own or not problem.nodes[source].releases
            if is_on_the_way and choices[source].action is not KEEP and read not in waiting:
                waiting.append(read)
    return seconds
