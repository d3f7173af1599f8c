"""For the lowest budgets: rebuild or fetch some nodes more than once, to lower a replay's peak."""

from bisect import bisect_right

import numpy as np

from ..ir.actions import KEEP, Choice, Choices
from . import Work
from .greedy import drop_everything, with_the_rest_on_the_host
from .segments import Span

_ROUNDS = 12
_MOVES_PER_ROUND = 6
# A candidate may replay its forward this many times over, which about doubles the step.
_MOST_FORWARDS = 3.0
_MOST_SEGMENTS = 3
_MOST_NODES, _FEW_NODES = 150, 48


def nested_choices(span: Span, work: Work, uses_the_host: bool) -> list[Choices]:
    dropped = drop_everything(span.problem, replays=True)
    starts = (
        [dropped] if len(span.segments) == 1 else [dropped, _one_stage_per_segment(span, dropped)]
    )
    if len(span.problem.nodes) > (
        _FEW_NODES if len(span.segments) > _MOST_SEGMENTS else _MOST_NODES
    ):
        found = starts
    else:
        found = starts + _descend(span, starts[-1], work)
    if not uses_the_host:
        return found
    sent = [with_the_rest_on_the_host(span.problem, each) for each in found]
    # Copies that overlap with compute are scheduled once each.
    may_fetch_twice = len(found) > len(starts) and not any(span.problem.hidden_seconds)
    return found + sent + (_descend(span, sent[-1], work) if may_fetch_twice else [])


def _one_stage_per_segment(span: Span, dropped: Choices) -> Choices:
    """Regions within a region: the first replay leaves only what crosses a segment's border."""
    problem = span.problem
    segment_of = {value.node: bisect_right(span.segments, value.born) for value in problem.values}
    crossing = set().union(*span.crossings())
    return tuple(
        choice
        if choice.action is KEEP or node in crossing
        else Choice(choice.action, segment_of[node])
        for node, choice in enumerate(dropped)
    )


def _descend(span: Span, choices: Choices, work: Work) -> list[Choices]:
    """Repeatedly give a stage of its own to a node that waits idly at the backward's peak."""
    problem, found = span.problem, []
    once = sum(op.seconds + 2 * problem.record_seconds for op in problem.ops)
    most_seconds = _MOST_FORWARDS * once + len(problem.nodes) * problem.region_seconds

    def assess(choices: Choices) -> tuple[tuple[int, int, float], list[int]]:
        outcome = work.simulate(problem, choices)
        backward = (span.fixed + outcome.profile())[span.turn + 1 :]
        if not len(backward) or outcome.seconds > most_seconds:
            return (np.iinfo(np.int64).max, 0, 0.0), []
        peak, op_index = int(backward.max()), span.turn + 1 + int(backward.argmax())
        # A replay's own results count from the next op.
        there = sorted(s for s in outcome.lifetimes if s.start <= op_index + 1 and op_index < s.end)
        idle = [
            s.node for s in reversed(there) if s.node >= 0 and choices[s.node].action is not KEEP
        ]
        return (peak, int((backward >= 0.999 * peak).sum()), outcome.seconds), idle

    def alone(nodes: list[int]) -> Choices:
        stages = {node: len(span.segments) + 1 + node for node in nodes}
        return tuple(c._replace(stage=stages.get(n, c.stage)) for n, c in enumerate(choices))

    score, idle = assess(choices)
    for _ in range(_ROUNDS if work.remaining > 0 else 0):
        idle = [node for node in idle if choices[node].stage <= len(span.segments)]
        moves = [[node] for node in idle[:_MOVES_PER_ROUND]] + [idle, idle[:2], idle[:4]]
        tried = [(assess(moved), moved) for moved in dict.fromkeys(map(alone, moves))]
        (best, best_idle), moved = min(tried, key=lambda trial: trial[0][0])
        if best[:2] >= score[:2]:
            break
        score, idle, choices = best, best_idle, moved
        found.append(choices)
    return found
