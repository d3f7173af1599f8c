"""A plan on one screen."""

import textwrap
from collections import Counter
from collections.abc import Mapping

from tabulate import tabulate

from passes.actions import REGISTRY
from passes.ir.names import split_name
from passes.ir.plan import PlanData
from passes.ir.units import format_bytes

from .terminal import printable, table

_GAP_WORTH_A_NOTE = 0.2


def headline(plan: PlanData) -> list[tuple[str, str]]:
    assumed = plan.assumptions
    rows = [("Budget", format_bytes(plan.budget_bytes))]
    if plan.predicted_peak_bytes is None or plan.baseline_peak_bytes is None:
        rows.append(("Predictions", "none: the plan was edited. Run `python -m planner check`."))
    else:
        peak, baseline = plan.predicted_peak_bytes, plan.baseline_peak_bytes
        share = f"{peak / baseline:.0%} of {format_bytes(baseline)} unplanned"
        rows += [
            ("Predicted peak", f"{format_bytes(peak)}, {share}"),
            ("Predicted time", f"{plan.predicted_overhead:+.1%} per step"),
            ("At the peak", describe_breakdown(plan.peak_breakdown or {})),
        ]
        if plan.predicted_host_bytes:
            rows.insert(2, ("On the host", format_bytes(plan.predicted_host_bytes)))
        if theirs := plan.checkpointing_peak_bytes:
            figures = (
                f"about {format_bytes(theirs)} and {plan.checkpointing_overhead:+.1%} per step"
            )
            rows.append(("For comparison", f"Checkpointing every block: {figures}, predicted"))
    step = [f"optimizer {assumed.optimizer}", assumed.precision, f"hardware {assumed.hardware}"]
    step += [f"{assumed.autocast} autocast"] if assumed.autocast else []
    step += ["gradient accumulation"] if assumed.grad_accumulation else []
    step += [said for transform in REGISTRY.transforms for said in transform.assumptions(plan)]
    step += (
        ["the plan replaces gradient checkpointing"] if plan.layout.replaces_checkpointing else []
    )
    step += assumed.settings
    step += [] if assumed.exact else ["exact=False"]
    step += ["DDP"] if assumed.ddp else []
    step += [f"FSDP over {assumed.fsdp} ranks"] if assumed.fsdp else []
    step += [f"gathered in {assumed.fsdp_dtype}"] if assumed.fsdp_dtype else []
    rows.append(("Assumes", ", ".join([*assumed.inputs[:6], *step])))
    rows += [("Note", note) for note in plan.notes]
    if (plan.solver_gap or 0) >= _GAP_WORTH_A_NOTE:
        rows.append(
            ("Note", "The search stopped early, so a faster plan may exist: raise time_limit.")
        )
    return rows


def summarize(plan: PlanData) -> str:
    lines = [
        line
        for label, text in headline(plan)
        for line in textwrap.wrap(
            printable(text), 100, initial_indent=f"{label:<16}", subsequent_indent=" " * 16
        )
    ]
    return "\n".join([*lines, "", table(_actions(plan), right=(1, 2))])


def as_html(plan: PlanData) -> str:
    """`tabulate` escapes each cell."""
    header, *actions = _actions(plan)
    facts = tabulate(headline(plan), tablefmt="html", disable_numparse=True)
    return facts + "\n" + tabulate(actions, header, tablefmt="html", disable_numparse=True)


def _actions(plan: PlanData) -> list[list[str]]:
    rows = [["Action", "Tensors", "Bytes", "Largest tensors"]]
    labels = {d: c.action.flag and c.action.feature for d, c in REGISTRY.choices_in(plan).items()}
    labels |= {d: t.label(d) or "" for t in REGISTRY.transforms for d in t.decisions_in(plan)}
    for action in REGISTRY.words:
        chosen = [decision for decision in plan.decisions if decision.action == action]
        by_op: Counter[str] = Counter()
        for decision in chosen:
            op = split_name(decision.node)[1].partition("#")[0]
            by_op[labels[decision] or op] += decision.size_bytes
        largest = ", ".join(op for op, _ in by_op.most_common(4))
        rows.append([action, str(len(chosen)), format_bytes(by_op.total()), largest])
    return rows


def describe_breakdown(breakdown: Mapping[str, int]) -> str:
    total = sum(breakdown.values())
    parts = sorted(breakdown.items(), key=lambda part: -part[1])
    return ", ".join(f"{kind} {format_bytes(n)}" for kind, n in parts if n >= total / 200)
