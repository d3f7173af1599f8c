"""What fills the memory, and what the user can do about it."""

from passes.ir.graph import ops_of
from passes.ir.units import format_bytes
from passes.lower import SearchSpace
from passes.simulate import Solution

_MUCH = 0.25


def breakdown(solution: Solution) -> dict[str, int]:
    op_index = int(solution.profile.argmax())
    parts = {kind: int(profile[op_index]) for kind, profile in solution.by_kind().items()}
    return {kind: n for kind, n in sorted(parts.items(), key=lambda part: -part[1]) if n}


def _held_output_advice(solution: Solution) -> list[str]:
    held = breakdown(solution).get("held output", 0)
    if held < _MUCH * solution.peak:
        return []
    return [
        f"The held output takes {format_bytes(held)} at the peak: a loop keeps it through backward "
        "and the next forward. If you need only the loss, plan and train a wrapper module that "
        "computes it and returns nothing else, and pass use_cache=False to a model with a cache."
    ]


def advice(space: SearchSpace, solution: Solution, baseline: Solution) -> list[str]:
    trace, notes = space.trace, _held_output_advice(solution)
    if forked := next((op for op in ops_of(trace.graph) if op.side_stream), None):
        notes.append(
            f"{forked.scope or 'The root'} runs on a CUDA stream of its own. What such a stream "
            "reads or makes is kept, so a step on one stream can save more."
        )
    for transform in space.registry.transforms:
        notes += transform.advice(space, solution, baseline)
    return notes
