"""What fills the memory, and what the user can do about it."""

import math
from typing import NamedTuple

from passes.cross_entropy.cost import saved_bytes
from passes.cross_entropy.kernel import default_rows
from passes.ir.errors import BudgetError
from passes.ir.graph import ops_of
from passes.ir.units import format_bytes, format_rounded_up
from passes.lower import Setting
from passes.simulate import Solution, evaluate

from .summary import describe_breakdown

_MUCH = 0.25
_WORTH_A_NOTE = 0.03


def breakdown(solution: Solution) -> dict[str, int]:
    tick = int(solution.profile.argmax())
    parts = {kind: int(profile[tick]) for kind, profile in solution.by_kind().items()}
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


def advice(setting: Setting, solution: Solution, baseline: Solution) -> list[str]:
    trace, notes = setting.trace, _held_output_advice(solution)
    if trace.compiled:
        notes.append(
            f"{trace.compiled[0]} is compiled, so what its kernels save is kept. To recompute "
            "inside it, with other rounding, plan with exact=False and compile afterwards."
        )
    if forked := next((op for op in ops_of(trace.graph) if op.side_stream), None):
        notes.append(
            f"{forked.scope or 'The root'} runs on a CUDA stream of its own. What such a stream "
            "reads or makes is kept, so a step on one stream can save more."
        )
    outside = [site for site in trace.losses if not site.in_forward and not site.refusal]
    if outside:
        rows = {site.name: default_rows(site.shape[0]) for site in outside}
        lowered = setting.lowered(rows)
        saving = baseline.peak - evaluate(lowered, lowered.problem.keep_all()).peak
        if saving >= _WORTH_A_NOTE * solution.peak:
            notes.append(
                f"Slicing loss_fn's cross-entropy would save about {format_bytes(saving)}, "
                "with the same bits: plan and train with planner.sliced_loss(loss_fn)."
            )
    for site in trace.losses:
        if site.refusal and saved_bytes(trace, site) >= _WORTH_A_NOTE * solution.peak:
            notes.append(f"{site.name} is left alone, since {site.refusal}.")
    return notes


class WayOut(NamedTuple):
    change: str
    least_bytes: int


def refusal(
    budget: int,
    lowest: Solution,
    setting: Setting,
    notes: list[str],
    ways_out: list[WayOut],
    is_quick: bool,
) -> BudgetError:
    fixed = lowest.by_kind()
    kinds = ("parameters", "gradients", "optimizer state")
    state = sum(int(fixed[kind][-1]) for kind in kinds if kind in fixed)
    if setting.update and lowest.host_bytes + state > (setting.host_budget or math.inf):
        advice = (
            f"More states could leave the device, but host_budget allows only "
            f"{format_bytes(setting.host_budget or 0)}. Raise it if the host has the memory."
        )
    elif state > budget:
        advice = (
            f"Parameters, gradients and optimizer state alone take {format_bytes(state)}, so no "
            "activation plan can help. Shard them with FSDP, train adapters on a frozen base, or "
            "use lower-precision weights or an optimizer with less state."
        )
    else:
        advice = "Raise the budget, or use a smaller batch with gradient accumulation."
    found = "a quick search found to work" if is_quick else "works"
    least = (
        f"No plan fits in {format_bytes(budget)}. The least budget that {found} is "
        f"{format_rounded_up(lowest.peak)} ({lowest.peak} bytes), filled by "
        f"{describe_breakdown(breakdown(lowest))}."
    )
    listed = [
        f"\n- With {way.change}, {format_rounded_up(way.least_bytes)} works"
        + (", which is enough." if way.least_bytes <= budget else ".")
        for way in sorted(ways_out, key=lambda way: way.least_bytes)
        if way.least_bytes <= max(budget, (1 - _WORTH_A_NOTE) * lowest.peak)
    ]
    return BudgetError(" ".join([least, advice, *notes]) + "".join(listed), lowest.peak)
