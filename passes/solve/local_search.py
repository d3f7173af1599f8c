"""Candidates that give up a little time or held memory for a lower peak within the span.

The ILP over nodes does not see that peak, which decides the last segments and shallow models.
"""

from collections import deque
from collections.abc import Iterator

from ..ir.actions import KEPT, Choice, Choices
from ..ir.problem import Problem
from . import Work
from .segments import Span

Score = tuple[int, int, float]
"""The bytes that a span holds, its peak, and its seconds."""


def local_search(span: Span, starts: list[Choices], trials: int, work: Work) -> list[Choices]:
    """Change one node at a time, and go on from every result that nothing else beats."""
    problem = span.problem
    front: dict[Choices, Score] = {}
    seen: set[Choices] = set()
    waiting: deque[tuple[Choices, set[int]]] = deque()

    def consider(choices: Choices) -> None:
        seen.add(choices)
        outcome = work.simulate(problem, choices)
        if any(c != KEPT and node not in outcome.needed for node, c in enumerate(choices)):
            return
        profile = outcome.profile()
        score = int(profile[span.turn]), int((span.fixed + profile).max()), outcome.seconds
        if not any(_no_worse(other, score) for other in front.values()):
            for beaten in [c for c, other in front.items() if _no_worse(score, other)]:
                del front[beaten]
            front[choices] = score
        elif len(front) >= _PATIENCE or len(seen) > trials // 2:
            return
        waiting.append((choices, outcome.needed))

    for choices in reversed(starts):  # Those that hold least are the likeliest to meet a peak.
        consider(choices)
    while waiting and len(seen) < trials and work.remaining > 0:
        for changed in _neighbours(problem, *waiting.popleft()):
            if changed not in seen and len(seen) < trials:
                consider(changed)
    return list(front)


# While the front is smaller than this, beaten results are followed up too: small spans have few
# choices, and their better ones are often two changes away.
_PATIENCE = 8


def _no_worse(first: Score, second: Score) -> bool:
    return first[0] <= second[0] and first[1] <= second[1] and first[2] <= second[2]


def _neighbours(problem: Problem, choices: Choices, needed: set[int]) -> Iterator[Choices]:
    for number in sorted(needed, key=lambda number: (-problem.nodes[number].nbytes, number)):
        for action in problem.nodes[number].allowed:
            yield (*choices[:number], Choice(action), *choices[number + 1 :])
