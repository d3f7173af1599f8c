"""Between the solver's numbered choices and a plan's named decisions."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .cross_entropy.cost import saved_bytes
from .cross_entropy.kernel import default_rows
from .introspect.modules import buffer_bytes, describe_modules
from .introspect.tensors import count_elements
from .ir.actions import KEEP, KEPT, OFFLOAD, RECOMPUTE, Action
from .ir.errors import PlannerError
from .ir.graph import NEVER, LossSite, Storage, Trace, op_nodes, ops_of, storages_in
from .ir.names import module_of, node_name, op_of, split_name
from .ir.plan import Decision, Layout, PlanData
from .ir.regions import MODULE_CALL, Regions
from .ir.states import OUTPUT
from .lower import Setting
from .lower.fixed import freed_without_our_saves
from .lower.problem import why_immovable
from .lower.regions import Offer
from .lower.states import state_nodes
from .simulate import Solution, evaluate
from .simulate.copies import fetch_order
from .simulate.room import roomy_modules, writing_scopes
from .step.distributed import describe_units
from .step.workload import Workload

_VARYING = ("inputs", "activations", "temporaries", "held output")


def name_decisions(solution: Solution) -> list[Decision]:
    lowered, trace, outcome = solution.lowered, solution.lowered.trace, solution.outcome
    flops: Counter[Storage] = Counter()
    runs: Counter[int] = Counter()
    for node in op_nodes(trace.graph)[: trace.forward_end]:
        op = node.meta["op"]
        flops.update(dict.fromkeys((*op.makes, *op.writes), node.meta["cost"].flops))
    for value in lowered.problem.values:
        runs[value.node] = max(runs[value.node], outcome.runs[value.op])
    decisions, grad_fns = [], roomy_modules(solution)[1]
    for number, (storage, choice) in enumerate(
        zip(lowered.storages, solution.choices, strict=True)
    ):
        action, why_kept = choice.action, lowered.why_kept[number]
        is_listed = number in outcome.needed or action is not KEEP
        if not (is_listed and storage.made_by_step and storage.name):
            continue
        is_saved = bool(lowered.problem.nodes[number].releases)
        only = ("keep",) if why_immovable(storage, trace) else why_kept and ("keep", "offload")
        fields: Any = {action.flag: True} if action.flag else {}
        fields["max_size_bytes"] = "unbounded" if storage.max_bytes == NEVER else storage.max_bytes
        decisions.append(
            Decision(
                node=storage.name,
                module=module_of(split_name(storage.name)[0]),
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


def _reason(action: Action, is_saved: bool, runs: int, why_kept: str | None) -> str:
    if why_kept:
        return f"not recomputed, since {why_kept}"
    if action is RECOMPUTE and runs > 1:
        return f"rebuilt {runs} times to lower the peak"
    on_the_way = {KEEP: "recomputing starts from it", RECOMPUTE: "on the way to a rebuilt tensor"}
    return action.reason if is_saved else on_the_way.get(action, action.reason)


def name_regions(offers: Sequence[Offer], regions: Regions, lists_blocks: bool) -> list[Decision]:
    """With `lists_blocks`, those that are kept are there too, for a reviewer to change."""
    words = {True: "offload", False: "checkpoint", None: "keep"}
    reasons = {
        True: "checkpointed whole, with its inputs on the host",
        False: "checkpointed whole",
        None: KEEP.reason,
    }
    return [
        Decision(
            node=node_name(offer.path, MODULE_CALL),
            module=offer.path,
            action=words[regions.get(offer.path)],  # type: ignore[arg-type]
            size_bytes=sum(storage.nbytes for storage in offer.freed),
            recompute_flops=offer.flops,
            reason=reasons[regions.get(offer.path)],
        )
        for offer in offers
        if offer.path in regions
        or (lists_blocks and offer.is_block and offer.inside.isdisjoint(regions))
    ]


def name_states(solution: Solution, setting: Setting) -> list[Decision]:
    """An output is listed only if it leaves."""
    states = solution.lowered.states
    away = {states.nodes[number].name for number in solution.away} if states else set()
    nodes = state_nodes(
        solution.lowered.trace, setting.hardware, setting.update, setting.movable, {}
    )
    decisions = []
    for node in (node for node in nodes if node.kind != OUTPUT or node.name in away):
        action, can_leave = OFFLOAD if node.name in away else KEEP, True in node.allowed
        decisions.append(
            Decision(
                node=node.name,
                module=split_name(node.name)[0],
                action=action.word,
                size_bytes=node.nbytes,
                recompute_flops=0,
                reason=action.reason if can_leave else "the step writes to them",
                only=("keep", "offload") if can_leave else ("keep",),
            )
        )
    return decisions


def name_losses(trace: Trace, slices: Mapping[str, int]) -> list[Decision]:
    """`trace` has no loss sliced."""

    def reason(site: LossSite) -> str:
        if site.name in slices:
            return "its rows are independent, so it is rebuilt a slice at a time"
        return f"not sliced, since {site.refusal}" if site.refusal else KEEP.reason

    return [
        Decision(
            node=site.name,
            module=module_of(split_name(site.name)[0]),
            action="checkpoint" if site.name in slices else "keep",
            size_bytes=saved_bytes(trace, site),
            recompute_flops=math.prod(site.shape),
            reason=reason(site),
            slice_rows=slices.get(site.name),
            only=("keep",) if site.refusal else ("keep", "checkpoint"),
        )
        for site in trace.losses
        if site.in_forward and site.backward
    ]


def describe_layout(
    workload: Workload, decisions: Sequence[Decision], solution: Solution
) -> Layout:
    lowered, trace = solution.lowered, solution.lowered.trace
    order = fetch_order(lowered.problem, solution.outcome) if lowered.window else []
    update = lowered.states and lowered.states.update
    traced = {op_of(s.name) for s in storages_in(trace.graph) if s.made_by_step and s.name}
    return Layout(
        modules=describe_modules(workload.model),
        units=describe_units(workload.parallelism, workload.model),
        unneeded=tuple(traced - {op_of(decision.node) for decision in decisions}),
        writers=tuple(writing_scopes(ops_of(trace.graph)[: trace.forward_end])),
        unhooked=tuple(trace.unhooked),
        intercepted=tuple(trace.intercepted),
        roomy=tuple(roomy_modules(solution)[0]),
        compiled=tuple(trace.compiled),
        compiled_calls=trace.compiled_calls,
        losses={
            site.name: (site.shape[1], len(site.redone))
            for site in trace.losses
            if site.in_forward and not site.refusal
        },
        window_bytes=lowered.window,
        fetch_order=tuple(lowered.storages[node].name for node in order),
        drain_at=solution.outcome.drain_at,
        upcasts={s.name: s.upcast for s in trace.losses if s.upcast and s.name in trace.slices},
        steps_in_pieces=bool(update and update.in_pieces),
        fetches_states=bool(update and lowered.states and lowered.states.fetches),
        no_grad_apart=workload.no_grad_apart,
        drawing=tuple(trace.drawing),
        replaces_checkpointing=trace.replaces_checkpointing,
        buffer_bytes=buffer_bytes(workload.model),
        varying_bytes=int(np.max(sum(p for k, p in solution.by_kind().items() if k in _VARYING))),
        widths=trace.extent.widths,
        unfolded_bytes=trace.extent.unfolded_bytes,
        held_bytes=_held_after_forward(trace, solution),
        input_elements=count_elements((workload.args, workload.kwargs)),
    )


def _held_after_forward(trace: Trace, solution: Solution) -> int:
    """All that the runtime could find once the model has returned, which leaves out parameters."""
    tick = trace.forward_end
    planned = sum(stay.nbytes for stay in solution.outcome.stays if stay.start <= tick < stay.end)
    return planned + sum(
        storage.nbytes
        for storage in storages_in(trace.graph)
        if storage.kind not in ("parameters", "gradients", "communication")
        and (storage.born < tick or not storage.made_by_step)
        and tick <= freed_without_our_saves(storage)
    )


def solution_of(plan: PlanData, setting: Setting) -> Solution:
    """Simulate a saved plan, as it stands after any edits."""
    decisions = {decision.node: decision for decision in plan.activations}
    known = {op_of(name) for name in (*decisions, *plan.layout.unneeded)}
    slices = {}
    losses = [
        replace(s, upcast=s.upcast * (s.name in plan.layout.upcasts)) for s in setting.trace.losses
    ]
    setting = replace(setting, trace=replace(setting.trace, losses=losses))
    sent = {d.node for d in (*plan.states, *plan.outputs) if d.action == "offload"}
    if setting.update and not plan.layout.steps_in_pieces:
        setting = replace(setting, update=setting.update._replace(in_pieces=None))
    for site in setting.trace.losses:
        decision = decisions.pop(site.name, None)
        if decision and decision.action == "checkpoint":
            if site.refusal:
                raise PlannerError(f"{site.name} cannot be sliced, since {site.refusal}.")
            slices[site.name] = decision.slice_rows or default_rows(site.shape[0])
    lowered = replace(setting.lowered(slices), window=plan.layout.window_bytes)

    choices = []
    for node, storage, why in zip(
        lowered.problem.nodes, lowered.storages, lowered.why_kept, strict=True
    ):
        name = storage.name if storage.made_by_step else ""
        if name and op_of(name) not in known and not plan.assumptions.regions:
            raise _mismatch(f"The step makes {name}, which the plan does not know")
        decision = decisions.pop(name, None)
        choices.append(decision.choice if decision else KEPT)
        if decision and choices[-1].action not in node.allowed:
            cause = why or "it is not a mask, or there is nowhere to offload to"
            raise PlannerError(f"{name} cannot take the action {decision.action}: {cause}.")
    states = {n.name: at for at, n in enumerate(lowered.states.nodes if lowered.states else ())}
    if unknown := sorted(sent - states.keys()):
        raise _mismatch(f"The plan offloads {unknown[0]}, which this step cannot")
    if decisions:
        raise _mismatch(f"The plan decides {next(iter(decisions))}, which the step does not make")
    return evaluate(lowered, tuple(choices), tuple(sorted(states[name] for name in sent)))


def _mismatch(what: str) -> PlannerError:
    return PlannerError(f"{what}. The model, its mode or its input has changed: plan again.")
