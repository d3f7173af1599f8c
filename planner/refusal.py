"""The error for a budget that no plan meets."""

import math
from typing import NamedTuple

from passes.actions.states import STATES
from passes.ir.errors import BudgetError
from passes.ir.units import format_bytes, format_rounded_up
from passes.lower import SearchSpace
from passes.simulate import Solution

from .report.advice import breakdown
from .report.summary import describe_breakdown

_WORTH_A_NOTE = 0.03


class Suggestion(NamedTuple):
    change: str
    least_bytes: int


def refusal(
    budget: int,
    lowest: Solution,
    space: SearchSpace,
    notes: list[str],
    suggestions: list[Suggestion],
    is_quick: bool,
    least_host_bytes: int | None,
) -> BudgetError:
    """`least_host_bytes` is a `host_budget` under which a plan would fit."""
    fixed = lowest.by_kind()
    kinds = ("parameters", "gradients", "optimizer state")
    state = sum(int(fixed[kind][-1]) for kind in kinds if kind in fixed)
    may_leave = STATES.options_in(space).update
    if least_host_bytes:
        advice = (
            f"The host is what does not suffice: host_budget allows "
            f"{format_bytes(space.host_budget or 0)}, and the least that works for this budget is "
            f"{format_rounded_up(least_host_bytes)} ({least_host_bytes} bytes)."
        )
    elif may_leave and lowest.host_bytes + state > (space.host_budget or math.inf):
        advice = (
            f"More states could leave the device, but host_budget allows only "
            f"{format_bytes(space.host_budget or 0)}. Raise it if the host has the memory."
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
        for way in sorted(suggestions, key=lambda way: way.least_bytes)
        if way.least_bytes <= max(budget, (1 - _WORTH_A_NOTE) * lowest.peak)
    ]
    return BudgetError(" ".join([least, advice, *notes]) + "".join(listed), lowest.peak)
