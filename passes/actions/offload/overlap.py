"""Simulate the scheduler's window over a whole step: what it holds, and how long it stalls."""

from collections import deque
from collections.abc import Mapping, Sequence

from ...ir.actions import Choices, SavedTensorAction
from ...ir.problem import Problem
from ...lower.problem import Lowered
from ...simulate.references import Lifetime, Outcome

Link = Mapping[int, tuple[float, float]]
"""By node, the seconds that its copy takes to the host, and back."""


def fetch_order(problem: Problem, outcome: Outcome) -> list[int]:
    """Offloaded nodes, in the order in which backward first needs their last values."""
    nodes = ((problem.values[value].node, value) for _, value in outcome.fetches)
    return list(dict.fromkeys(n for n, value in nodes if problem.nodes[n].final == value))


def add_overlap(
    action: SavedTensorAction, lowered: Lowered, choices: Choices, outcome: Outcome
) -> None:
    problem, window = lowered.problem, lowered.window
    clock, forward_end = (lowered.clock / 1e9).tolist(), lowered.forward.op_indices.stop
    starts = {}  # Node -> the op index, and the order within it, at which its copy starts.
    offloaded = (n for n, choice in enumerate(choices) if choice.action is action)
    for node in offloaded:  # Also those of a dead branch, which never come back.
        saves = lowered.storages[node].saves
        packed = min(((s.packed, s.order) for s in saves), default=(forward_end, 0))
        starts[node] = max(packed, (problem.values[problem.nodes[node].final].born + 1, -1))
    for op in (problem.ops[number] for number in outcome.taped):
        for position, read in enumerate(op.reads):
            node = problem.values[read].node
            if choices[node].action is action and problem.nodes[node].final == read:
                starts[node] = min(starts[node], (op.op_index, (1 << 62) + position))
    link = {
        n: cost.link_seconds for n in starts if (cost := problem.nodes[n].packed_cost(action, -1))
    }
    stalled, scope = _leave(lowered, outcome, starts, link, clock)
    outcome.seconds += stalled
    outcome.seconds += _return(problem, outcome, window, link, clock)
    outcome.watched |= {} if scope is None else {action: scope}


def _leave(
    lowered: Lowered,
    outcome: Outcome,
    starts: dict[int, tuple[int, int]],
    link: Link,
    clock: Sequence[float],
) -> tuple[float, str | None]:
    """Also returns the module call at which the last copies are waited for, if before the end."""
    problem, window = lowered.problem, lowered.window
    leaving: deque[tuple[int, float]] = deque()
    stalled = link_free = 0.0

    def drain(down_to: int, op_index: int) -> None:
        nonlocal stalled
        while sum(problem.nodes[number].nbytes for number, _ in leaving) > down_to:
            number, done = leaving.popleft()
            node = problem.nodes[number]
            stalled = max(stalled, done - clock[op_index])
            if problem.values[node.final].until < op_index:
                outcome.lifetimes.append(
                    Lifetime(node.nbytes, problem.values[node.final].until, op_index, number)
                )

    for number in sorted(starts, key=starts.__getitem__):
        op_index = starts[number][0]
        link_free = max(link_free, clock[op_index] + stalled) + link[number][0]
        leaving.append((number, link_free))
        drain(window, op_index)
    # Free the last copies at the first change of module after they should be done.
    end, changes = lowered.forward.op_indices.stop, lowered.changes_of_scope
    last = max((op_index for op_index, _ in starts.values()), default=end)
    op_index = next((t for t in changes if t > last and clock[t] + stalled >= link_free), end)
    drain(0, op_index)
    return stalled, changes.get(op_index)


def _return(
    problem: Problem, outcome: Outcome, window: int, link: Link, clock: Sequence[float]
) -> float:
    waiting = deque(fetch_order(problem, outcome))
    ahead: dict[int, tuple[int, float]] = {}  # Node -> when its copy was started, and is done.
    stalled = link_free = 0.0
    last_op = -1

    def start(number: int, op_index: int) -> tuple[int, float]:
        nonlocal link_free
        link_free = max(link_free, clock[op_index] + stalled) + link[number][1]
        return op_index, link_free

    for op_index, value in outcome.fetches:
        number = problem.values[value].node
        is_final = problem.nodes[number].final == value
        if is_final and number in ahead:
            since, done = ahead.pop(number)
            # Later in a replay, it also waits beside whatever the replay makes before it.
            until = op_index + (op_index == last_op)
            outcome.lifetimes.append(Lifetime(problem.nodes[number].nbytes, since, until, number))
        else:
            _, done = start(number, op_index)
        if is_final and waiting and waiting[0] == number:
            waiting.popleft()
        room = window - sum(problem.nodes[node].nbytes for node in ahead)
        while waiting and (room := room - problem.nodes[waiting[0]].nbytes) >= 0:
            ahead[waiting[0]] = start(waiting[0], op_index)
            waiting.popleft()
        stalled, last_op = max(stalled, done - clock[op_index]), op_index
    return stalled
