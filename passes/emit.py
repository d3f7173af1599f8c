"""Between the solver's numbered choices and a plan's named decisions."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from .introspect.modules import describe_modules
from .ir.actions import KEEP, KEPT, SavedTensorAction
from .ir.errors import PlannerError, plan_mismatch
from .ir.graph import NEVER, Storage, forward_ops, results_of, storages_in
from .ir.names import module_in, module_of, op_of
from .ir.plan import Decision, Layout, PlanData
from .ir.registry import Registry
from .ir.transforms import Transform
from .lower import SearchSpace
from .lower.problem import why_immovable
from .simulate import Solution, evaluate
from .simulate.drop_on_return import UnrecordedCall, calls_that_drop_on_return, writing_scopes
from .simulate.drop_together import calls_that_drop_together
from .simulate.levels import transient_bytes
from .simulate.room import Room
from .step.distributed import describe_units
from .step.workload import Workload


def describe_solution(
    solution: Solution, space: SearchSpace, layout: Layout, only: Transform | None = None
) -> dict[str, Any]:
    """The fields of a plan that its solution decides. Of `layout` it keeps what the model does.

    A plan that has `only` one transform's decisions needs no tape.
    """
    registry = space.registry
    if only:
        decisions, taping = only.decisions(solution, space), {"unneeded": ()}
    else:
        unrecorded = calls_that_drop_on_return(room := Room(solution))
        grad_fns = {storage: name for call in unrecorded for storage, name in call.drops.items()}
        decisions = _name_choices(solution, registry, grad_fns)
        decisions += [d for each in registry.transforms for d in each.decisions(solution, space)]
        taping = _for_the_tape(room, decisions, unrecorded)
    return {
        "predicted_peak_bytes": solution.peak,
        "predicted_host_bytes": solution.host_bytes + solution.lowered.trace.added_host_bytes,
        "predicted_overhead": round(solution.overhead, 5),
        "decisions": tuple(decisions),
        "layout": _layout_of(solution, registry, layout, taping),
    }


def layout_of_the_model(workload: Workload) -> Layout:
    return Layout(
        modules=describe_modules(workload.model),
        units=describe_units(workload.parallelism, workload.model),
        unneeded=(),
        no_grad_apart=workload.no_grad_apart,
    )


def _name_choices(
    solution: Solution, registry: Registry, grad_fns: Mapping[Storage, str]
) -> list[Decision]:
    """The decisions on saved tensors."""
    lowered, trace, outcome = solution.lowered, solution.lowered.trace, solution.outcome
    flops: Counter[Storage] = Counter()
    runs: Counter[int] = Counter()
    for op in forward_ops(trace):
        flops.update(dict.fromkeys(results_of(op.node), op.node.meta["cost"].flops))
    for value in lowered.problem.values:
        runs[value.node] = max(runs[value.node], outcome.runs[value.op])
    without_replay = tuple(dict.fromkeys(a.word for a in registry.actions if not a.replays))
    decisions = []
    for number, (storage, choice) in enumerate(
        zip(lowered.storages, solution.choices, strict=True)
    ):
        action, why_kept = choice.action, lowered.why_kept[number]
        is_listed = number in outcome.needed or action is not KEEP
        if not (is_listed and storage.made_by_step and storage.name):
            continue
        is_saved = bool(lowered.problem.nodes[number].releases)
        only = (KEEP.word,) if why_immovable(storage, trace) else why_kept and without_replay
        fields: Any = {action.flag: True} if action.flag else {}
        fields["max_size_bytes"] = "unbounded" if storage.max_bytes == NEVER else storage.max_bytes
        decisions.append(
            Decision(
                node=storage.name,
                module=module_in(storage.name),
                action=action.word,
                size_bytes=storage.nbytes,
                recompute_flops=flops[storage],
                reason=_reason(action, is_saved, runs[number], why_kept),
                stage=choice.stage,
                grad_fn=grad_fns.get(storage),
                **fields | {"only": only},
            )
        )
    return decisions


def _reason(action: SavedTensorAction, is_saved: bool, runs: int, why_kept: str | None) -> str:
    if why_kept:
        return f"not recomputed, since {why_kept}"
    if action.only_replays and runs > 1:
        return f"rebuilt {runs} times to lower the peak"
    if is_saved or action.packs:
        return action.reason
    return "on the way to a rebuilt tensor" if action.replays else "recomputing starts from it"


def _for_the_tape(
    room: Room, decisions: Sequence[Decision], unrecorded: Sequence[UnrecordedCall]
) -> dict[str, Any]:
    trace = room.solution.lowered.trace
    traced = {op_of(s.name) for s in storages_in(trace.graph) if s.made_by_step and s.name}
    return {
        "unneeded": tuple(traced - {op_of(decision.node) for decision in decisions}),
        "writers": tuple(writing_scopes(forward_ops(trace))),
        "drop_on_return": tuple({module_of(call.scope) for call in unrecorded}),
        "drop_together": tuple(calls_that_drop_together(unrecorded, room)),
    }


def _layout_of(
    solution: Solution, registry: Registry, of_the_model: Layout, taping: Mapping[str, Any]
) -> Layout:
    trace = solution.lowered.trace
    sections = filter(None, (technique.section(solution) for technique in registry.techniques))
    stored = {each.key: each.model_dump(mode="json", exclude_defaults=True) for each in sections}
    return Layout(
        modules=of_the_model.modules,
        units=of_the_model.units,
        unhooked=tuple(trace.unhooked),
        intercepted=tuple(trace.intercepted),
        compiled=tuple(trace.compiled),
        compiled_calls=trace.compiled_calls,
        compiled_graphs=tuple(trace.compiled_graphs),
        sections={key: own for key, own in stored.items() if own},
        no_grad_apart=of_the_model.no_grad_apart,
        replaces_checkpointing=trace.replaces_checkpointing,
        calls_backward=trace.calls_backward,
        has_forward_in_backward=trace.has_forward_in_backward,
        graph_size=trace.graph_size,
        transient_bytes=transient_bytes(solution),
        **taping,
    )


def solution_of(plan: PlanData, space: SearchSpace) -> Solution:
    """Simulate a saved plan, as it stands after any edits."""
    registry = space.registry
    # A transform lists what it had to leave alone, but does not claim it.
    others = {node.name for each in registry.transforms for node in each.pinnable(space)}
    decisions = {d.node: d for d in registry.choices_in(plan) if d.node not in others}
    known = {op_of(name) for name in (*decisions, *plan.layout.unneeded)}
    lowered = space.lowered({t: t.variant_in(plan, space) for t in registry.techniques})

    choices = []
    for node, storage, why in zip(
        lowered.problem.nodes, lowered.storages, lowered.why_kept, strict=True
    ):
        name = storage.name if storage.made_by_step else ""
        if name and op_of(name) not in known and not plan.assumptions.regions:
            raise plan_mismatch(f"The step makes {name}, which the plan does not know")
        decision = decisions.pop(name, None)
        decision = decision if storage.nbytes else None  # A transform has spared it.
        choices.append(registry.choice_of(decision) if decision else KEPT)
        if decision and choices[-1].action not in node.allowed:
            cause = why or "that action does not suit this tensor, or is not allowed"
            raise PlannerError(f"{name} cannot take the action {decision.action}: {cause}.")
    if decisions:
        raise plan_mismatch(
            f"The plan decides {next(iter(decisions))}, which the step does not make"
        )
    (moved,) = lowered.lasting.selections() if lowered.lasting else [()]  # A plan leaves just one.
    return evaluate(lowered, tuple(choices), moved)
