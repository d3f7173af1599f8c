"""What a running step should have on the device at a few points, for the monitor to compare."""

import numpy as np

from ..ir.graph import costs_of
from ..ir.names import enclosing, is_in_a_block
from ..ir.plan import PlanData
from . import Solution

_COME_LATE = ("gradients", "communication")


def transient_bytes(solution: Solution) -> tuple[int, int]:
    """By how much the forward, and then the loss and backward, rise above the forward's end."""
    solution = solution.with_beside({})
    trace, kinds = solution.lowered.trace, solution.by_kind()
    end = trace.forwards[0].op_indices.stop
    if len(trace.forwards) > 1 or not 0 < end < len(solution.profile) - 1:
        return 0, 0
    own = solution.profile - sum(kinds[kind] for kind in _COME_LATE if kind in kinds)
    first = costs_of(trace.graph)[end]
    at_rest = own[end] - first.bytes - first.scratch_bytes
    return int(own[:end].max() - own[end - 1]), int(np.max(own[end:-1]) - at_rest)


def levels_at_blocks(solution: Solution, plan: PlanData) -> dict[str, int]:
    """By path, the most that the step has as one of its large modules is called."""
    # Inside these, what is dropped stays until they return.
    late = {
        outer for d in plan.decisions if d.grad_fn for outer in (d.module, *enclosing(d.module))
    }
    late.intersection_update(plan.layout.drop_on_return)
    levels: dict[str, int] = {}
    for call in solution.lowered.trace.calls:
        outer = call.path.rpartition(".")[0]
        is_large = "." not in outer or (is_in_a_block(call.path) and not is_in_a_block(outer))
        if is_large and late.isdisjoint(enclosing(call.path)):
            level = int(solution.profile[call.op_indices.start])
            levels[call.path] = max(levels.get(call.path, 0), level)
    return levels
